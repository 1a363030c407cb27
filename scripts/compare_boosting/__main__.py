"""Print, as Markdown, the test error of init's unedited job beside default gradient boosting.

A quarter of each table is the test set, which is used for the final score only. The error is RMSE
or log loss. HGB is scikit-learn's HistGradientBoosting.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

from compare_boosting.contenders import CONTENDERS
from compare_boosting.tables import TUNED_ON, UNSEEN, Table

MOST_ROWS = 20_000
TEST_SHARE = 0.25
PEERS = ("HGB", "CatBoost")


def split(table: Table, frame: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    """The training rows and the test rows, each in the table's own order."""
    frame = frame.sample(min(len(frame), MOST_ROWS), random_state=seed)
    strata = frame[table.label] if table.classes else None
    parts = train_test_split(frame, test_size=TEST_SHARE, stratify=strata, random_state=seed)
    return [part.sort_index() for part in parts]


def error(table: Table, labels: pd.Series, predicted: Any) -> float:
    if not table.classes:
        return root_mean_squared_error(labels, predicted)
    classes = sorted(predicted.columns)
    return log_loss(labels.astype(str), predicted[classes].to_numpy(np.float32), labels=classes)


def compare(table: Table, folder: Path, seed: int) -> dict[str, float]:
    """Print a table's row, and return singax's error as a multiple of each peer's."""
    train, test = split(table, table.load(folder), seed)
    errors, seconds = {}, {}
    for name, contender in CONTENDERS.items():
        start = time.perf_counter()
        errors[name] = error(table, test[table.label], contender(table, train, test))
        seconds[name] = time.perf_counter() - start
    ratios = {peer: errors["singax"] / errors[peer] for peer in PEERS}
    measure = "log loss" if table.classes else "RMSE"
    times = " / ".join(f"{each:.0f}" for each in seconds.values())
    shown = (f"{ratio:.2f}" for ratio in ratios.values())
    print_row(table.name, f"{len(train):,}", f"{measure} {errors['singax']:.5g}", *shown, times)
    return ratios


def print_means(title: str, rows: list[dict[str, float]]) -> None:
    if rows:
        means = (statistics.geometric_mean(row[peer] for row in rows) for peer in PEERS)
        print_row(f"**{title} ({len(rows)})**", "", "", *(f"**{m:.3f}**" for m in means), "")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    known = {table.name: table for table in (*TUNED_ON, *UNSEEN)}
    files = ", ".join(table.source for table in known.values() if table.is_file)
    parser = argparse.ArgumentParser("scripts/compare-boosting", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of: {', '.join(known)}")
    parser.add_argument("--folder", type=Path, default=Path(), help=f"where to look for {files}")
    parser.add_argument("--seed", type=int, default=1, help="the seed of the split")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(known):
        parser.error(f"there is no table {min(unknown)}")
    heads = ["table", "rows", "singax", *(f"/ {peer}" for peer in PEERS)]
    print_row(*heads, f"seconds: {' / '.join(CONTENDERS)}")
    print("|---" * (len(heads) + 1) + "|")
    everything = []
    for title, tables in (("tuned on", TUNED_ON), ("unseen", UNSEEN)):
        rows = []
        for table in (t for t in tables if t.name in (options.tables or known)):
            if table.is_file and not (options.folder / table.source).exists():
                print(f"skipped: {table.source} is not in --folder", file=sys.stderr)
            else:
                rows.append(compare(table, options.folder, options.seed))
        print_means(f"geometric mean, {title}", rows)
        everything += rows
    print_means("geometric mean, all", everything)


main()
