"""Small jobs, and the means to run them and read what they leave."""

import json
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import singax
from singax.cli.app import app
from singax.runs.folder import RunFolder

ROOT = Path(__file__).parent.parent
SINGAX = [sys.executable, "-m", "singax"]

JOB = """\
data:
  train: {type: npz, path: train.npz}
  test: {type: npz, path: test.npz}
net:
  - {name: fc1, type: dense, units: 8}
  - {type: tanh}
  - {type: dropout, rate: 0.25}
  - {name: logits, type: dense, units: 3}
  - {name: loss, type: softmax_loss, from: [logits, y]}
  - {name: accuracy, type: accuracy, from: [logits, y]}
updater: {type: sgd, lr: 0.1, momentum: 0.9}
train: {steps: 15, batch_size: 2, display_every: 4}
"""


def slow(*values):
    """One case of a parametrized test that is left for `scripts/test --all`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def blobs(rows, seed=0):
    """Three classes that overlap a little."""
    y = np.arange(rows) % 3
    x = np.random.default_rng(seed).normal(size=(rows, 4)) + 2 * np.eye(4)[y]
    return {"x": x.astype(np.float32), "y": y}


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def write_job(text=JOB, rows=10, folder="."):
    path = write(Path(folder) / "job.yaml", text)
    np.savez(path.with_name("train.npz"), **blobs(rows))
    np.savez(path.with_name("test.npz"), **blobs(7, seed=1))
    return path


def arrays(**fields):
    return singax.data.Arrays(fields=fields)


def train(job, out="run", overrides=(), callbacks=()):
    return singax.train(singax.load_job(job, overrides), out, callbacks=callbacks, progress=False)


def refusal(function, *args, **kwargs):
    with pytest.raises(singax.InputError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def records(folder, phase=None):
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if phase in (None, line["phase"])]


def saved_steps(folder):
    return sorted(RunFolder(folder).checkpoints.steps())


def assert_same_run(folder, other):
    """The same bits in the whole last checkpoint, and the same lines in the log."""
    ours, theirs = (RunFolder(path).checkpoints.newest() for path in (folder, other))
    assert ours.progress == theirs.progress
    np.testing.assert_equal(dict(ours.arrays), dict(theirs.arrays))
    logs = [[(r["step"], r["phase"], r["metrics"]) for r in records(p)] for p in (folder, other)]
    assert logs[0] == logs[1]


def assert_close(ours, theirs, tolerance=1e-5):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(
            ours[name], theirs[name], tolerance, tolerance, equal_nan=False, err_msg=name
        )


class StopAt(singax.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, training):
        if training.step >= self.step:
            training.stop()


def cli(*words):
    """The command line, in this process."""
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def cli_json(*words):
    result = cli(*words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def process(*words, **options):
    return subprocess.run([*SINGAX, *words], capture_output=True, text=True, timeout=240, **options)


def smooth_job(*, norm=True, **cluster):
    """Convs, dense layers, dropout and augmentation, with no kink at which rounding could flip."""
    images = {"type": "random", "shape": [8, 8, 4], "classes": 3}
    return {
        "data": {
            "train": {**images, "rows": 48},
            "test": {**images, "rows": 13, "seed": 1},
            "transforms": ["mirror"],
        },
        "net": [
            {"name": "conv", "type": "conv", "filters": 8, "kernel": 3, "padding": 1},
            *["batch_norm"] * norm,
            "tanh",
            {
                "name": "grouped",
                "type": "conv",
                "filters": 8,
                "kernel": 3,
                "stride": 2,
                "groups": 2,
            },
            "flatten",
            {"name": "wide", "type": "dense", "units": 16, "partition": "model", "stage": 1},
            "tanh",
            "dropout",
            {"name": "logits", "type": "dense", "units": 3},
            {"name": "loss", "type": "softmax_loss"},
            {"name": "accuracy", "type": "accuracy", "from": ["logits", "y"]},
        ],
        "updater": {"type": "sgd", "lr": 0.05, "momentum": 0.9, "clip_norm": 1},
        "train": {"steps": 20, "batch_size": 16, "display_every": 10},
        "cluster": {"device": "cpu", **cluster},
    }


def last_weights(folder):
    params, state = RunFolder(folder).checkpoints.newest().weights()
    return params | state


def copy_examples():
    """Copy configs/ here, with stand-ins for the text and the model that shape some jobs."""
    shutil.copytree(ROOT / "configs", "configs")
    write("data/python-reference.txt", "def f(x): return x\n" * 100)
    write("configs/timm/resnet18.a1_in1k/config.json", '{"architecture": "resnet18"}')


def example_shapes(job):
    """The rows of a job in configs/, whose data may not be on this machine."""
    return {
        "digits": {"x": (8, 8, 1), "y": ()},
        "text": {"x": (64,), "y": (64,)},
        "csv": {"x": (11,), "y": ()},
        "images": {"x": (64, 64, 3), "y": ()},
        "random": None,
    }.get(job.data.train.type_name, {"x": (28, 28, 1), "x2": (28, 28, 1), "y": ()})
