"""Run folders at a URL. The store is fsspec's in-memory file system, under the name of S3."""

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from small_jobs import JOB, StopAt, assert_same_run, blobs, cli_json, refusal, train, write_job

import singax
from singax.runs.checkpoints import Checkpoint, Progress
from singax.runs.folder import RunFolder

URL = "s3://bucket/runs/one"


class Bucket(MemoryFileSystem):
    cachable = False
    refuses = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("s3://"))

    def _open(self, path, mode="rb", **options):
        if "w" in mode and self.refuses and self.refuses in path:
            raise ConnectionError("the connection was reset")
        return super()._open(path, mode, **options)

    def cp_file(self, source, target, **options):
        if self.isdir(source):  # S3 has no object for a folder
            raise FileNotFoundError("The specified key does not exist.")
        super().cp_file(source, target, **options)


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    bucket = Bucket()
    bucket.store, bucket.pseudo_dirs = {}, [""]
    monkeypatch.setattr(MemoryFileSystem, "store", bucket.store)
    monkeypatch.setattr(fsspec, "filesystem", lambda scheme: bucket)
    return bucket


def download(bucket, folder):
    fsspec.get_mapper(folder).update(
        {k.removeprefix("/bucket/runs/one/"): bucket.cat(k) for k in bucket.find(URL)}
    )
    return folder


def save(step, url=URL):
    folder = RunFolder(url)
    with folder.locked():
        folder.take_over()
        folder.checkpoints.save(Checkpoint(Progress(step), {"x": np.arange(step + 999)}), keep=1)
        folder.checkpoints.wait()


@pytest.mark.parametrize(("name", "kept"), [("/d/", 9), ("manifest", None), ("notes/metadata", 0)])
def test_an_object_that_does_not_arrive_whole_costs_no_older_checkpoint(bucket, name, kept):
    def lossy(method):
        def spoil_first(path, *args):
            for key in [key for key in bucket.store if "/2/" in key and name in key]:
                bucket.rm_file(key) if kept is None else bucket.store[key].truncate(kept)
            return method(path, *args)

        return spoil_first

    save(1)
    bucket.size, bucket.cat_file = lossy(bucket.size), lossy(bucket.cat_file)
    with pytest.raises(singax.RunError, match=r"failed verification: .* did not arrive whole"):
        save(2)
    assert RunFolder(URL).checkpoints.steps() == [1]
    assert RunFolder(URL).checkpoints.newest().progress.step == 1


@pytest.mark.parametrize("request_", ["get", "exists"])
def test_a_checkpoint_that_is_pruned_between_two_requests_gives_way_to_the_next(bucket, request_):
    method = getattr(bucket, request_)

    def overtaken(path, *args, **options):
        if "checkpoints/1" in path:
            delattr(bucket, request_)
            save(2)
        return method(path, *args, **options)

    save(1)
    setattr(bucket, request_, overtaken)
    assert RunFolder(URL).checkpoints.newest().progress.step == 2


def test_any_name_in_a_url_saves_prunes_and_opens():
    url = "s3://bucket/a*b/** {c,d}/[v1] 'ü' 100%/x?y#z\\"
    save(1, url)
    save(2, url)
    checkpoints = RunFolder(url).checkpoints
    assert checkpoints.steps() == [2] and len(checkpoints.newest().arrays["x"]) == 1001


def test_a_run_at_a_url_stops_resumes_and_predicts_like_a_local_one(bucket):
    job, often = write_job(), {"train.checkpoint_every": 2, "train.keep_checkpoints": 2}
    train(job, URL, often, [StopAt(7)])
    result = cli_json("train", URL)
    assert (result["run"], result["resumed_from"], result["step"]) == (URL, 7, 15)
    assert RunFolder(URL).checkpoints.steps() == [15, 14]
    local = train(job, "local", often)
    assert_same_run(download(bucket, "copy"), "local")
    np.testing.assert_equal(singax.load(URL).predict(blobs(3)), local.predict(blobs(3)))
    assert cli_json("eval", URL)["metrics"]["test"] == local.summary.metrics["test"]


def test_brackets_in_a_runs_name_are_no_wildcard(bucket):
    neighbour = "s3://bucket/lr1/checkpoints/1/notes/metadata"
    bucket.pipe(neighbour, b"another run's")
    pruning = {"train.steps": 2, "train.checkpoint_every": 1, "train.keep_checkpoints": 1}
    train(write_job(), "s3://bucket/lr[1]", pruning)
    assert bucket.exists(neighbour) and not bucket.find("s3://bucket/lr[1]/checkpoints/1")


@pytest.mark.slow
def test_an_upload_that_breaks_off_is_no_checkpoint(bucket):
    job, often = write_job(), {"train.checkpoint_every": 5}
    bucket.refuses = "checkpoints/10/notes"
    with pytest.raises(singax.RunError, match=f"cannot reach {URL}: the connection was reset"):
        train(job, URL, often)
    assert bucket.find(f"{URL}/checkpoints/10")
    bucket.refuses = None
    assert train(job, URL, often).summary.resumed_from == 5
    assert_same_run(download(bucket, "copy"), train(job, "local", often).path)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_set_aside(bucket, caplog):
    job, often = write_job(), {"train.checkpoint_every": 5}
    train(job, URL, often, [StopAt(10)])
    bucket.pipe(f"{URL}/checkpoints/10/notes/metadata", b"{")
    assert train(job, URL, often).summary.resumed_from == 5
    assert f"{URL}/checkpoints/10 is damaged" in caplog.text
    assert bucket.exists(f"{URL}/checkpoints/damaged-10-1/notes/metadata")


def test_the_earlier_of_two_writers_stops_before_it_writes_again(bucket):
    class Rival(singax.Callback):
        def on_step(self, training):
            bucket.pipe(f"{URL}/.lock", b"another process")

    with pytest.raises(singax.RunError, match="another process has begun to train"):
        train(write_job(), URL, callbacks=[Rival()])
    assert not RunFolder(URL).checkpoints.steps()


def test_what_is_no_run_folder_is_refused(bucket):
    bucket.pipe(f"{URL}/thesis.tex", b"years of work")
    assert f"{URL} is not empty" in refusal(train, write_job(), URL)
    assert "s3://bucket/none is not a run folder" in refusal(singax.load, "s3://bucket/none")
    assert "a gs:// or s3:// URL" in refusal(train, write_job(), "ftp://host/run")


def test_a_refused_command_leaves_the_writer_alone():
    job = write_job()

    class Intruder(singax.Callback):
        def on_record(self, training, record):
            if record.step == 8:
                assert "the job differs" in refusal(train, job, URL, {"updater.lr": 5})

    assert train(job, URL, {"train.checkpoint_every": 2}, [Intruder()]).step == 15


def test_a_checkpoint_does_not_count_until_the_store_has_the_chosen_kernels(bucket):
    class Outage(StopAt):
        def on_start(self, training):
            bucket.refuses = "run.json"

    with pytest.raises(singax.RunError, match="connection was reset"):
        train(write_job(), URL, callbacks=[Outage(3)])
    assert not RunFolder(URL).manifest().kernels and not RunFolder(URL).checkpoints.steps()


def test_logs_that_cannot_be_sent_cost_no_checkpoint(bucket, caplog):
    class Outage(StopAt):
        def on_start(self, training):
            bucket.refuses = "metrics.jsonl"

    assert train(write_job(), URL, callbacks=[Outage(7)]).step == 7
    assert "the logs there are behind" in caplog.text


@pytest.mark.slow
def test_frozen_weights_are_uploaded_once_and_their_loss_is_reported(bucket):
    uploads, put_file = [], bucket.put_file
    bucket.put_file = lambda path, url: (uploads.append(url), put_file(path, url))
    job = write_job(JOB.replace("units: 8}", "units: 8, frozen: true}"))
    train(job, URL, ["train.checkpoint_every=3"], [StopAt(7)])
    assert singax.train(URL, progress=False).params["fc1.weight"].shape == (4, 8)
    assert uploads.count(f"{URL}/frozen.npz") == 1
    bucket.rm_file(f"{URL}/frozen.npz")
    assert refusal(singax.load, URL).startswith(f"{URL}/frozen.npz is missing")
