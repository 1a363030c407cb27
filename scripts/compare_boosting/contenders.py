"""singax and its peers. Each trains on the same rows, and predicts the same others.

A prediction is a vector of values, or a frame with a column of probabilities for each class.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import catboost
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from compare_boosting.tables import Table

_MOST_CATEGORIES = 255  # of HistGradientBoosting


def with_singax(table: Table, train: pd.DataFrame, test: pd.DataFrame) -> Any:
    """Run init, train and predict as a user would. The job holds out rows of ``train`` itself."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train.to_csv(folder / "train.csv", index=False)
        test.drop(columns=table.label).to_csv(folder / "test.csv", index=False)
        task = _singax(folder, "init", ".", "--data", "train.csv", "--label", table.label)["task"]
        if (task == "classification") != table.classes:
            sys.exit(f"{table.name}: init took the task for {task}")
        _singax(folder, "train", "job.yaml", "--out", "run")
        _singax(folder, "predict", "run", "test.csv", "--output", "out.parquet")
        found = pd.read_parquet(folder / "out.parquet")
    if table.classes:
        return found.filter(regex="^p_").rename(columns=lambda name: name.removeprefix("p_"))
    return found[table.label].to_numpy()


def _singax(folder: Path, *arguments: str) -> Any:
    command = [sys.executable, "-m", "singax", *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def with_scikit_learn(table: Table, train: pd.DataFrame, test: pd.DataFrame) -> Any:
    """HistGradientBoosting with its defaults, which include its own handling of categories."""
    features = _features(table, pd.concat([train, test]))
    for name in features.select_dtypes(exclude="number"):
        column = features[name].astype("category")
        few = len(column.cat.categories) <= _MOST_CATEGORIES
        features[name] = column if few else column.cat.codes
    kind = HistGradientBoostingClassifier if table.classes else HistGradientBoostingRegressor
    return _fit_and_predict(kind(random_state=0), table, features, train[table.label])


def with_catboost(table: Table, train: pd.DataFrame, test: pd.DataFrame) -> Any:
    """CatBoost with its defaults, told which columns are categories."""
    features = _features(table, pd.concat([train, test]))
    categories = list(features.select_dtypes(exclude="number"))
    features[categories] = features[categories].fillna("").astype(str)
    kind = catboost.CatBoostClassifier if table.classes else catboost.CatBoostRegressor
    model = kind(cat_features=categories, verbose=False, allow_writing_files=False)
    return _fit_and_predict(model, table, features, train[table.label])


def _features(table: Table, frame: pd.DataFrame) -> pd.DataFrame:
    features = frame.drop(columns=[table.label, *table.ids, *table.dates])
    for name in table.dates:
        dates = pd.to_datetime(frame[name], utc=True, dayfirst="/" in frame[name].iloc[0])
        features[name] = (dates - dates.min()).dt.total_seconds()
        for part in ("weekday", "month", "hour"):
            features[f"{name} {part}"] = getattr(dates.dt, part)
    return features


def _fit_and_predict(model: Any, table: Table, features: pd.DataFrame, labels: pd.Series) -> Any:
    known, new = features[: len(labels)], features[len(labels) :]
    if not table.classes:
        return model.fit(known, labels).predict(new)
    model.fit(known, labels.astype(str))
    return pd.DataFrame(model.predict_proba(new), columns=model.classes_)


CONTENDERS = {"singax": with_singax, "HGB": with_scikit_learn, "CatBoost": with_catboost}
