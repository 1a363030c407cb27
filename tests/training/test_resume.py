import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from small_jobs import (
    StopAt,
    assert_close,
    assert_same_run,
    blobs,
    records,
    refusal,
    saved_steps,
    train,
    write_job,
)

import singax
from singax.runs.folder import RunFolder
from singax.runs.logs import Logs
from singax.training import resume


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("straight")
    return train(write_job(folder=folder), folder / "run").path


@pytest.fixture(scope="module")
def stopped_at_13(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    train(write_job(folder=folder), folder / "run", {"train.checkpoint_every": 5}, [StopAt(13)])
    return folder / "run"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.optimized
def test_a_run_stopped_twice_ends_with_the_bits_of_an_unbroken_one(straight):
    path = write_job()
    for stop, resumed_from in [(5, None), (7, 5), (99, 7), (99, 15)]:
        assert train(path, callbacks=[StopAt(stop)]).summary.resumed_from == resumed_from
    assert_same_run("run", straight)


def test_the_folder_alone_resumes_after_the_job_file_is_gone(straight):
    train(write_job(), callbacks=[StopAt(6)])
    Path("job.yaml").unlink()
    singax.train("run", progress=False)
    assert_same_run("run", straight)


def cut_files(folder):
    for path in contents(folder):
        path.write_bytes(path.read_bytes()[:20])


def flip_a_weight(folder):
    """The files stay whole to Orbax, so that only our checksum can tell."""
    stored, other = RunFolder("run").checkpoints.newest(), RunFolder("other").checkpoints
    flipped = {**stored.arrays, "params/fc1.weight": -stored.arrays["params/fc1.weight"]}
    other.save(type(stored)(stored.progress, flipped), 1)
    other.wait()
    shutil.rmtree(folder / "arrays")
    shutil.copytree(other.path / folder.name / "arrays", folder / "arrays")


@pytest.mark.parametrize(
    "damage", [cut_files, flip_a_weight, lambda f: shutil.rmtree(f / "arrays")]
)
def test_a_damaged_checkpoint_falls_back_says_so_and_is_kept(
    straight, stopped_at_13, damage, caplog
):
    path, often = write_job(), {"train.checkpoint_every": 5}
    shutil.copytree(stopped_at_13, "run")
    damage(Path("run/checkpoints/13"))
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"step": 1')
    assert train(path, overrides=often).summary.resumed_from == 10
    assert "checkpoints/13 is damaged" in caplog.text and "falling back to step 10" in caplog.text
    assert Path("run/checkpoints/damaged-13-1").exists()
    assert_same_run("run", straight)


def test_when_every_checkpoint_is_damaged_nothing_is_touched(stopped_at_13):
    shutil.copytree(stopped_at_13, "run")
    cut_files("run/checkpoints")
    before = contents("run")
    assert "no checkpoint in run/checkpoints can be read" in refusal(train, write_job())
    assert contents("run") == before


def test_a_resume_may_change_length_intervals_cluster_and_paths(straight):
    train(write_job(folder="old"), overrides={"train.steps": 6})
    Path("old").rename("new")
    changes = {"train.display_every": 5, "train.test_every": 4, "cluster.mesh.data": 2}
    run = train("new/job.yaml", overrides=changes)
    assert_close(run.params, singax.load(straight).params)
    assert [record["step"] for record in records("run", "test")] == [6, 8, 12, 15]
    assert "new/train.npz" in Path("run/job.yaml").read_text()
    assert "old/train.npz" in Path("run/job.1.yaml").read_text()


@pytest.mark.slow
def test_a_new_length_says_what_it_does_to_the_schedule(caplog):
    path = write_job()
    train(path, overrides={"updater.schedule": "cosine", "train.steps": 5})
    with caplog.at_level(logging.WARNING):
        train(path, overrides={"updater.schedule": "cosine", "train.steps": 10})
    assert "from 5 to 10 steps; the cosine schedule now spans the new length" in caplog.text
    assert "0.05 instead of 0" in caplog.text


@pytest.mark.parametrize(
    ("override", "difference"),
    [
        ("updater.lr=0.2", "updater.lr: 0.1 -> 0.2"),
        ("net.fc1.units=9", "net.fc1.units: 8 -> 9"),
        ("net.tanh.type=relu", "net.tanh.type: tanh -> not set"),
        ("net.fc1.params.bias.lr_mult=2", "net.fc1.params.bias.lr_mult: not set -> 2.0"),
        ("train.seed=1", "train.seed: 0 -> 1"),
        ("train.batch_size=5", "train.batch_size: 2 -> 5"),
        ("data.validation=0.3", "data.validation.fraction: not set -> 0.3"),
        ("data.train.path=other.npz", "its train data has changed"),
        ("train.steps=9", "it is at step 15, past the job's 9 steps"),
    ],
)
def test_any_other_change_is_refused_and_nothing_is_overwritten(straight, override, difference):
    np.savez("other.npz", **blobs(10, seed=5))
    before = contents(straight)
    message = refusal(train, write_job(), straight, [override])
    assert difference in message and "to start afresh" in message
    assert contents(straight) == before


def test_a_folder_that_holds_something_else_is_left_alone():
    write_job(folder="mine")
    before = contents("mine")
    assert "not a run folder" in refusal(train, "mine/job.yaml", "mine")
    assert "cannot use" in refusal(train, "mine/job.yaml", "mine/train.npz")
    assert contents("mine") == before


def test_a_job_with_a_mistake_leaves_no_folder():
    refusal(train, write_job(), None, ["net.logits.units=2"])
    refusal(train, write_job(), "run", ["net.logits.units=2"])
    assert not Path("runs").exists() and not Path("run").exists()


def test_a_run_records_its_kernels_and_a_resume_repeats_them():
    path = write_job()
    train(path, callbacks=[StopAt(3)])
    folder = RunFolder("run")
    manifest = folder.manifest()
    assert manifest.kernels
    from singax.kernels import Kernels

    pinned = []
    with pytest.MonkeyPatch.context() as patch:
        init = Kernels.__init__
        patch.setattr(
            Kernels, "__init__", lambda *a, **k: pinned.append(k.get("pinned")) or init(*a, **k)
        )
        train(path)
    assert manifest.kernels in pinned


def test_kernels_are_stored_before_any_result_that_they_computed(monkeypatch):
    write, stored = Logs.write, []

    def watched(self, record):
        write(self, record)
        stored.append(RunFolder("run").manifest().kernels)  # what a kill at this moment leaves

    monkeypatch.setattr(Logs, "write", watched)
    train(write_job(), overrides={"train.eval_batch_size": 7})
    assert stored[-2] != stored[-1] == RunFolder("run").manifest().kernels


def test_a_run_that_began_while_the_data_was_opened_is_resumed_with_its_kernels(monkeypatch):
    path, prepare, pinned = write_job(), resume.prepare, []
    train(path, "other", callbacks=[StopAt(3)])

    def overtaken(job, **options):
        shutil.copytree("other", "run", dirs_exist_ok=True)
        pinned.append(options.get("pinned"))
        return prepare(job, **options)

    monkeypatch.setattr(resume, "prepare", overtaken)
    assert train(path, callbacks=[StopAt(4)]).summary.resumed_from == 3
    assert pinned[-1] and pinned[-1] == RunFolder("other").manifest().kernels


@pytest.mark.slow
def test_a_full_disk_is_a_clear_failure_that_keeps_the_earlier_checkpoints(straight, monkeypatch):
    import orbax.checkpoint as ocp

    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    train(write_job(), callbacks=[StopAt(5)])
    with monkeypatch.context() as patch, pytest.raises(singax.RunError, match="No space left"):
        patch.setattr(ocp.Checkpointer, "save", full)
        train("job.yaml")
    assert saved_steps("run") == [5]
    train("job.yaml")
    assert_same_run("run", straight)


def test_the_stored_job_may_be_edited_only_as_far_as_a_resume_allows(straight):
    train(write_job(), overrides={"train.steps": 4})
    stored = Path("run/job.yaml")
    longer = stored.read_text().replace("steps: 4", "steps: 15")
    stored.write_text(longer.replace("lr: 0.1", "lr: 0.7"))
    assert "updater.lr: 0.1 -> 0.7" in refusal(singax.train, "run")
    assert "updater.lr: 0.1 -> 0.7" in refusal(singax.load, "run")
    stored.write_text(longer)
    assert_close(singax.train("run", progress=False).params, singax.load(straight).params, 0)


@pytest.mark.slow
def test_ending_between_validations_does_not_steer_a_run_that_is_made_longer():
    path, schedule = write_job(rows=30), {"type": "plateau", "patience": 1}
    changes = {
        "data.validation": 0.3,
        "train.validate_every": 8,
        "updater.lr": 1.5,
        "updater.schedule": schedule,
    }
    for steps in (9, 10, 11, 15):
        pieces = train(path, "pieces", changes | {"train.steps": steps})
    train(path, "whole", changes)
    last = [singax.load(folder, checkpoint="last").params for folder in (pieces.path, "whole")]
    assert_close(*last, 0)


def test_a_failure_in_the_last_test_costs_no_training(straight, monkeypatch):
    def exhausted(*args):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(singax.RunError, match="out of memory"):
        patch.setattr("singax.training.evaluation.Evaluator.metrics", exhausted)
        train(write_job())
    assert train("job.yaml").summary.resumed_from == 15
    assert_same_run("run", straight)


def test_a_run_without_results_may_start_again_with_another_job():
    with pytest.raises(singax.RunError):
        train(write_job(), overrides={"updater.lr": 1e38})
    assert train("job.yaml").step == 15 and "1.0e+38" in Path("run/job.1.yaml").read_text()


def test_the_first_weights_may_move_and_not_change():
    for name, value in (("a", 0), ("same", 0), ("other", 1)):
        np.savez(name, **{"fc1.bias": np.full(8, value)})
    train(write_job(), overrides=["train.init_from=a.npz"], callbacks=[StopAt(3)])
    assert "other weights" in refusal(train, "job.yaml", "run", ["train.init_from=other.npz"])
    assert train("job.yaml", "run", ["train.init_from=same.npz"]).step == 15


@pytest.mark.slow
def test_an_optimizers_random_key_is_saved_and_resumed():
    changes = {"updater": {"type": "optax", "name": "noisy_sgd", "options": {"key": 0}}}
    train(write_job(), "straight", changes)
    train("job.yaml", "run", changes, [StopAt(3)])
    train("job.yaml", "run", changes)
    assert_same_run("run", "straight")


@pytest.mark.optimized
@pytest.mark.slow
def test_steps_that_share_a_dispatch_resume_bit_for_bit_wherever_they_are_cut():
    path = write_job(rows=130)
    wide = {
        "net.fc1.units": 16_000,
        "train.batch_size": 64,
        "train.display_every": 20,
        "train.steps": 40,
    }
    train(path, "straight", wide)
    assert train(path, "run", wide | {"train.checkpoint_every": 7}, [StopAt(1)]).step == 7
    train(path, "run", wide)
    assert_same_run("run", "straight")
