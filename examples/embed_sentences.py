"""Embeds a UTF-8 file of sentences, one a line, as the rows of a NumPy file. Blank lines are skipped.

    python examples/embed_sentences.py sentences.txt embeddings.npy

Needs `sentence-transformers`. The one line that knows of gapless is `gl.accelerate`.
"""

import argparse
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import gapless as gl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()

    lines = arguments.sentences.read_text(encoding="utf-8-sig").split("\n")
    model = gl.accelerate(SentenceTransformer(arguments.model))
    embeddings = model.encode([line.strip() for line in lines if line.strip()], batch_size=128, show_progress_bar=True)
    np.save(arguments.out, embeddings)
    print(f"wrote {len(embeddings)} embeddings to {arguments.out}")


if __name__ == "__main__":
    main()
