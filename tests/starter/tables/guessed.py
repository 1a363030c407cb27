"""Writes a table from its columns, and has ``init`` guess about it."""

import csv
from pathlib import Path

import numpy as np

from singax.starter.config import Choices
from singax.starter.infer_config import infer_config

ROWS = 300


def rng(seed=0):
    return np.random.default_rng(seed)


def save(columns, name="t.csv"):
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return Path(name)


def guess(columns, *labels, **choices):
    return infer_config(save(columns), Choices(labels, **choices))


def taken_for(config):
    """Each column's entry under ``columns``, or else its role."""
    return {column.name: column.entry or column.role for column in config.columns}


def noise(rows=ROWS, seed=1):
    return rng(seed).normal(size=rows).round(3)
