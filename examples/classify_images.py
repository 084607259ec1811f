"""Classifies a folder of images, each at its own size: none is cropped, stretched or padded.

    python examples/classify_images.py photos/

Needs `transformers` and `pillow`.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import gapless as gl

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])  # ImageNet's


def read_images(folder: Path, largest: int) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(folder.iterdir()):
        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file).convert("RGB")
        except OSError as error:
            print(f"skipped {path.name}: {error}", file=sys.stderr)
            continue
        image.thumbnail((largest, largest))
        yield path.name, ((torch.from_numpy(np.array(image)) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--largest", type=int, default=512, help="larger images are scaled down to this many pixels")
    arguments = parser.parse_args()

    model = AutoModelForImageClassification.from_pretrained(arguments.model).eval()
    images = read_images(arguments.folder, arguments.largest)
    while batch := dict(islice(images, 8)):
        with torch.no_grad():
            best = model(gl.pack(batch.values(), ragged_dims=(1, 2))).logits.softmax(1).max(1)
        for name, chance, label in zip(batch, best.values.tolist(), best.indices.tolist(), strict=True):
            print(f"{name}\t{model.config.id2label[label]}\t{chance:.0%}")


if __name__ == "__main__":
    main()
