"""Frozen weights are stored once for a run, apart from its checkpoints."""

import errno
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from small_jobs import JOB, StopAt, assert_same_run, blobs, refusal, train, write_job

import singax
from singax.runs import npz
from singax.runs.checkpoints import Checkpoint, Checkpoints, Progress
from singax.runs.folder import RunFolder
from singax.runs.frozen import FROZEN_FILE

FROZEN = {"a/0.weight": np.arange(6, dtype="f").reshape(2, 3), "file.bias": np.float32(7)[...]}


@pytest.fixture
def saved():
    Path("run").mkdir()
    checkpoints = Checkpoints(Path("run/checkpoints").absolute())
    checksum = checkpoints.frozen.write(FROZEN)
    checkpoints.save(Checkpoint(Progress(1), {"params/w": np.ones(2)}, checksum), keep=1)
    checkpoints.wait()
    return checkpoints


def test_any_changed_byte_of_the_file_is_found_or_harmless(saved):
    checkpoint, path = saved.load(1, frozen=False), Path("run", FROZEN_FILE)
    assert list(checkpoint.arrays) == ["params/w"]
    whole, messages = path.read_bytes(), []
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            params = saved.with_frozen(checkpoint).group("params")
        except singax.InputError as error:
            messages.append(str(error))
        else:
            np.testing.assert_equal(params, FROZEN | {"w": np.ones(2)})
    assert messages
    assert all(each.startswith("run/frozen.npz is damaged (") for each in messages)


def test_a_missing_or_foreign_file_is_refused_and_can_be_restored(saved):
    path = Path("run", FROZEN_FILE)
    path.unlink()
    assert refusal(saved.newest).startswith("run/frozen.npz is missing")
    npz.write_arrays(path, FROZEN | {"file.bias": np.zeros((), "f")})
    assert "does not hold this run's weights" in refusal(saved.newest)
    saved.frozen.write(FROZEN)
    assert saved.newest().group("params")["file.bias"] == 7


def test_a_write_that_goes_wrong_leaves_the_file_as_it_was(saved, monkeypatch):
    write = npz.write_arrays
    monkeypatch.setattr(npz, "write_arrays", lambda path, _: write(path, FROZEN))
    with pytest.raises(singax.RunError, match=r"failed verification: .*file.bias differs"):
        saved.frozen.write(FROZEN | {"file.bias": np.zeros((), "f")})

    def fill_disk(path, _):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(npz, "write_arrays", fill_disk)
    with pytest.raises(singax.RunError, match=r"cannot write run/frozen.npz: .*No space left"):
        saved.frozen.write(FROZEN)
    assert sorted(entry.name for entry in Path("run").iterdir()) == ["checkpoints", FROZEN_FILE]
    assert saved.newest().group("params")["file.bias"] == 7


@pytest.mark.slow
def test_a_copied_run_resumes_exactly_without_its_base_also_from_whole_checkpoints():
    base = {"fc1.weight": np.full((4, 8), 0.25, "f"), "fc1.bias": np.arange(8, dtype="f") / 9}
    np.savez("base.npz", **base)
    text = JOB.replace("units: 8}", "units: 8, lora: 2}")
    job = write_job(text.replace("train: {steps", "train: {init_from: base.npz, steps"))
    whole = train(job, "whole")
    train(job, "first", callbacks=[StopAt(6)])
    for name in ("copy", "older"):
        shutil.copytree("first", name)
    Path("base.npz").unlink()
    shutil.rmtree("first")
    older = RunFolder("older").checkpoints  # as formats 1 and 2 stored it
    older.save(replace(older.newest(), frozen=None), keep=1)
    older.wait()
    Path("older", FROZEN_FILE).unlink()
    written = Path("copy", FROZEN_FILE).stat().st_ino
    for name in ("copy", "older"):
        run = singax.train(name, progress=False)
        assert_same_run(name, "whole")
        np.testing.assert_equal(dict(np.load(f"{name}/{FROZEN_FILE}")), base)
        stored = RunFolder(name).checkpoints.newest(frozen=False).arrays
        assert not any(key.endswith(tuple(base)) for key in stored)
        np.testing.assert_equal(run.predict(blobs(3)["x"]), whole.predict(blobs(3)["x"]))
    assert Path("copy", FROZEN_FILE).stat().st_ino == written


@pytest.mark.slow
def test_saving_from_the_states_own_memory_stores_the_same(monkeypatch):
    job, often = write_job(), {"train.checkpoint_every": 2, "train.keep_checkpoints": 9}
    train(job, "copied", often)
    monkeypatch.setattr("singax.training.writer._MOST_BYTES_COPIED", 0)
    train(job, "in_place", often)
    for step in (2, 14):
        ours, theirs = (RunFolder(name).checkpoints.load(step) for name in ("in_place", "copied"))
        np.testing.assert_equal(dict(ours.arrays), dict(theirs.arrays))
