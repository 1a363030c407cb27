import json
from pathlib import Path

import numpy as np
import pytest
from small_jobs import refusal, train, write_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import singax
from singax.runs.checkpoints import Checkpoint, Checkpoints, Progress
from singax.runs.folder import RunFolder
from singax.runs.logs import Logs, Record


def test_tensorboard_reads_the_events_and_forgets_the_steps_that_a_resume_repeats():
    for resumed, steps, loss in [(None, [1, 200, 70_000], 1.0), (1, [200, 300], 0.5)]:
        logs = Logs(Path(), resumed)
        for step in steps:
            logs.write(Record(step, "train", {"löss" * 40: loss}, {"data_wait_seconds": 0.25}))
        logs.close()
    events = EventAccumulator("tensorboard").Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/" + "löss" * 40)] == [
        (1, 1),
        (200, 0.5),
        (300, 0.5),
    ]
    assert events.Scalars("train/data_wait_seconds")[0].value == 0.25


def test_the_log_is_strict_json_and_is_written_as_the_run_goes():
    logs = Logs(Path(), None)
    logs.write(Record(1, "test", {"loss": float("nan")}))
    assert (
        Path("metrics.jsonl").read_text()
        == '{"step": 1, "phase": "test", "metrics": {"loss": null}}\n'
    )
    logs.close()


def test_any_name_survives_a_checkpoint(tmp_path):
    names = ["params/../a b/ü.weight", "params/a.b", "params/a/b", "step"]
    arrays = {
        name: np.float32(number) + np.zeros((2,) * (3 - number), "f")
        for number, name in enumerate(names)
    }
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    checkpoints.save(
        Checkpoint(Progress(step=4), {k: np.asarray(v) for k, v in arrays.items()}), keep=1
    )
    checkpoints.wait()
    np.testing.assert_equal(dict(checkpoints.load(4).arrays), arrays)


def test_new_folders_are_numbered_after_the_highest():
    Path("runs/007-old").mkdir(parents=True)
    names = [RunFolder.numbered(name).path.name for name in ("lenet", "../x y")]
    assert names == ["008-lenet", "009-___x_y"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [(json.dumps({"format": 99}), "upgrade singax"), ("{", "damaged"), ("[]", "damaged")],
)
def test_a_manifest_that_cannot_be_read_is_refused(content, expected):
    Path("run.json").write_text(content)
    assert expected in refusal(singax.load, ".")


def test_a_run_still_opens_after_every_format_version_is_raised(monkeypatch):
    step = train(write_job()).step
    for module in ("runs.folder", "runs.checkpoints", "data.schema"):
        monkeypatch.setattr(f"singax.{module}.FORMAT", 9)
    assert singax.load("run").step == step
