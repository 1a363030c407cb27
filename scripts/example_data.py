"""Writes real, public data in the forms that users have: a text, two tables and image folders."""

import csv
import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_diabetes

from singax import InputError
from singax.data import SOURCES, DataSection, open_data

CLOTHES = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
]


def write_text(path: Path) -> None:
    """The language reference that ships with Python, without the paragraphs that it repeats."""
    paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.split("\n\n"))
    text = "\n\n".join(paragraphs)
    path.write_text(text, "utf-8")
    print(f"{path}: {len(text):,} characters; bigram perplexity {bigram_perplexity(text):.2f}")


def bigram_perplexity(text: str) -> float:
    """Of the last tenth, with counts from the rest and 0.1 added to each."""
    cut, size = len(text) * 9 // 10, len(set(text))
    pairs, firsts = Counter(pairwise(text[:cut])), Counter(text[: cut - 1])
    odds = [(pairs[a, b] + 0.1) / (firsts[a] + 0.1 * size) for a, b in pairwise(text[cut:])]
    return math.exp(-np.log(odds).mean())


def write_table(path: Path, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([headings, *([n, *row] for n, row in enumerate(rows, 1))])
    print(path)


def write_tables(folder: Path) -> None:
    cancer, diabetes = load_breast_cancer(), load_diabetes(scaled=False)
    write_table(
        folder / "breast-cancer.csv",
        ["case", *cancer.feature_names, "diagnosis"],
        ([*x, cancer.target_names[y]] for x, y in zip(cancer.data, cancer.target, strict=True)),
    )
    write_table(
        folder / "diabetes.csv",
        ["patient", *diabetes.feature_names, "progression"],
        np.column_stack([diabetes.data, diabetes.target]).tolist(),
    )


def write_images(folder: Path) -> None:
    """The first 2,000 images of each part of Fashion-MNIST."""
    for split in ("train", "test"):
        source = SOURCES.parse({"type": "fashion_mnist", "split": split})
        rows = open_data(DataSection(train=source), seed=0).train.take(np.arange(2000))
        for number, (x, y) in enumerate(zip(rows["x"], rows["y"], strict=True)):
            path = folder / split / CLOTHES[y] / f"{number:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.rint(255 * x[..., 0]).astype(np.uint8)).save(path)
    print(folder)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    root.mkdir(exist_ok=True)
    write_text(root / "python-reference.txt")
    write_tables(root)
    try:
        write_images(root / "clothes")
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)
