import logging
import shutil
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from small_jobs import StopAt, cli, refusal, saved_steps, train, write_job

import singax
from singax.runs import orbax_io
from singax.runs.checkpoints import Checkpoint, Progress
from singax.runs.folder import RunFolder
from singax.runs.weights import choose_checkpoint


def weights(step):
    return np.random.default_rng(step).normal(size=2000)


def save(step, best=None):
    checkpoints = RunFolder("run").checkpoints
    checkpoints.save(Checkpoint(Progress(step, best), {"params/w": weights(step)}), keep=1)
    checkpoints.wait()


def data_file(folder):
    return max(folder.glob("arrays/d/*"), key=lambda path: path.stat().st_size)


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def lose_the_manifest(folder):
    (folder / "arrays/manifest.ocdbt").unlink()


def lose_the_list_of_arrays(folder):
    (folder / "arrays/_METADATA").unlink()


def truncate(folder):
    data_file(folder).write_bytes(data_file(folder).read_bytes()[:5000])


def flip_a_bit(folder):
    content = bytearray(data_file(folder).read_bytes())
    content[5000] ^= 1
    data_file(folder).write_bytes(content)


def after_each_write(monkeypatch, action):
    write = orbax_io.write_folder
    monkeypatch.setattr(orbax_io, "write_folder", lambda to, *args: (write(to, *args), action(to)))


@pytest.mark.parametrize(
    "damage", [empty, lose_the_manifest, lose_the_list_of_arrays, truncate, flip_a_bit]
)
def test_a_bad_write_is_an_error_that_costs_neither_the_last_nor_the_best(damage, monkeypatch):
    save(1, best=1)
    save(2, best=1)
    after_each_write(monkeypatch, damage)
    with pytest.raises(singax.RunError, match=r"failed verification: .* run/checkpoints/3 is"):
        save(3, best=3)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["1", "2"]
    np.testing.assert_equal(choose_checkpoint(RunFolder("run"))[0].arrays["params/w"], weights(1))


@pytest.mark.slow
def test_training_reports_a_bad_write_and_then_resumes(monkeypatch):
    train(write_job(), overrides={"train.keep_checkpoints": 1}, callbacks=[StopAt(5)])
    with monkeypatch.context() as patch:
        after_each_write(patch, lose_the_manifest)
        result = cli("train", "run")
    assert result.exit_code == 1 and "the earlier checkpoints are intact" in result.stderr
    assert singax.train("run", progress=False).summary.resumed_from == 5


def test_a_kill_before_verification_leaves_nothing_that_counts(monkeypatch):
    save(1)
    after_each_write(monkeypatch, lambda _: shutil.copytree("run", "killed"))
    save(2)
    assert saved_steps("killed") == [1] and len(list(Path("killed/checkpoints").iterdir())) == 2
    RunFolder("killed").checkpoints.clean_up(1)
    assert [path.name for path in Path("killed/checkpoints").iterdir()] == ["1"]


def test_arrays_of_any_type_and_size_come_back():
    arrays = {
        "moment": np.arange(6).reshape(3, 2).T.astype(jnp.bfloat16),
        "nothing": np.zeros((0, 3), np.float32),
        "zeros": np.zeros(2, np.uint32),
        "flag": np.array(True),
    }
    checkpoints = RunFolder("run").checkpoints
    checkpoints.save(Checkpoint(Progress(1), arrays), keep=1)
    checkpoints.wait()
    for name, found in checkpoints.load(1).arrays.items():
        np.testing.assert_array_equal(found, arrays.pop(name), strict=True)
    assert not arrays
    assert not any(thread.name.startswith("singax-check") for thread in threading.enumerate())


def test_a_read_that_outlasts_a_save_leaves_logging_as_it_was(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    saving, reading = orbax_io._quiet_orbax(), orbax_io._quiet_orbax()
    saving.__enter__()
    logging.basicConfig()  # as Orbax's first message does
    reading.__enter__()
    saving.__exit__(None, None, None)
    assert logging.getLogger("asyncio").disabled
    reading.__exit__(None, None, None)
    assert not logging.getLogger("asyncio").disabled and not logging.root.handlers


def test_a_checkpoint_that_cannot_be_pruned_does_not_end_the_run(caplog):
    save(1)
    Path("run/checkpoints/1.deleted").touch()  # a folder cannot be renamed onto a file
    save(2)
    assert saved_steps("run") == [1, 2] and "left for the next save" in caplog.text


@pytest.fixture
def overtake(monkeypatch):
    """Let training save and prune just as the reader comes to the arrays of a step."""
    read, saves = orbax_io.read_arrays, {}

    def overtaken(folder):
        if folder.name in saves:
            save(*saves.pop(folder.name))
        return read(folder)

    monkeypatch.setattr(orbax_io, "read_arrays", overtaken)
    return saves


@pytest.mark.parametrize(
    ("choice", "saves", "expected"),
    [
        ("last", {"2": (3, 1), "3": (4, 1)}, (4, "last")),
        ("best", {"1": (3, 3)}, (3, "best")),
        (None, {"1": (3, 3)}, (3, "best")),
    ],
)
def test_a_reader_that_training_overtakes_reads_a_newer_checkpoint(
    overtake, choice, saves, expected, caplog
):
    save(1, best=1)
    save(2, best=1)
    overtake.update(saves)
    checkpoint, label = choose_checkpoint(RunFolder("run"), choice)
    assert (checkpoint.progress.step, label) == expected and not caplog.text
    np.testing.assert_equal(checkpoint.arrays["params/w"], weights(expected[0]))


def test_a_chosen_step_that_is_pruned_meanwhile_is_not_called_damaged(overtake):
    save(1)
    overtake["1"] = (2,)
    assert refusal(choose_checkpoint, RunFolder("run"), 1).endswith("/1 has been deleted")
