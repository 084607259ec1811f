"""Fine-tunes a sentiment classifier on reviews, with no padding anywhere.

    python examples/fine_tune_sentiment.py reviews.tsv out/

The file has a header line, then a label (0 or 1), a tab and the text on each line. Needs `transformers`.
Under `torchrun` the same program trains on several processes.
"""

import argparse
import os
import re
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.progress import track
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gapless as gl


def read_cell(cell: str) -> str:
    """Spreadsheets and pandas quote a cell, and double the quotes in it. Corpora don't, so other quotes are text."""
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return (quoted[1].replace('""', '"') if quoted else cell).strip()


def read_reviews(path: Path) -> list[tuple[int, str]]:
    reviews = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), start=1):
        label, *text = map(read_cell, line.strip().split("\t"))
        if label in ("0", "1") and len(text) == 1 and text[0]:
            reviews.append((int(label), text[0]))
        elif line.strip() and number > 1:  # the first may be a header
            raise SystemExit(f"{path}, line {number}: expected 0 or 1, a tab and the text.")
    if not reviews:
        raise SystemExit(f"{path} holds no review.")
    return reviews


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("out", type=Path, help="the folder to save the model in")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=4096, help="in one batch")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(0)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=2)
    examples = [(tokenizer(text, truncation=True).input_ids, label) for label, text in read_reviews(arguments.reviews)]
    held_out, training = examples[::10], [example for n, example in enumerate(examples) if n % 10]
    sampler = gl.TokenBatchSampler([len(ids) for ids, _ in training], arguments.max_tokens)
    loader = DataLoader(training, batch_sampler=sampler, collate_fn=gl.collate)
    parallel = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5)

    parallel.train()
    for epoch in range(arguments.epochs):
        sampler.set_epoch(epoch)
        for ids, labels in track(loader, f"epoch {epoch + 1}"):
            # Ranks hold different numbers of reviews, and DDP averages over ranks: divide by the mean count.
            count = torch.tensor(float(len(labels)))
            if dist.is_initialized():
                dist.all_reduce(count)
                count /= dist.get_world_size()
            optimiser.zero_grad()
            (F.cross_entropy(parallel(input_ids=ids).logits, labels, reduction="sum") / count).backward()
            optimiser.step()

    if not dist.is_initialized() or dist.get_rank() == 0:
        model.eval()
        with torch.no_grad():
            batches = DataLoader(held_out, batch_size=16, collate_fn=gl.collate)
            right = sum(int((model(input_ids=ids).logits.argmax(1) == labels).sum()) for ids, labels in batches)
        print(f"accuracy on {len(held_out)} held-out reviews: {right / len(held_out):.1%}")
        model.save_pretrained(arguments.out)
        tokenizer.save_pretrained(arguments.out)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
