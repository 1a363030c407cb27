"""What each version of the formats stored must open for ever. The folders here are never rewritten.

format-1 holds a run that was stopped at step 6 of 12, its data, its exported weights and the
model converted from them, a sweep of two trials that has not begun, and in
expected.npz what it then predicted and what the weights were at the end.

format-1-data holds runs, stopped at step 3 of 6, whose data a new run would read otherwise: words
with vowel signs, 16-bit images beside a .tga file, and groups with 19-digit IDs.

format-2 and format-2-data hold the same, less the sweep, whose format is still 1. The latter adds
the encodings that format 2 brought.

format-3 holds such runs with tokenizers, frozen weights, LoRA and a second updater. Three are of
pretrained models whose folders are gone, and two of those models are there converted.

format-4 holds such runs with each kind of column and label, calibration and thresholded masks, and
a finished sweep over seeds.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from small_jobs import assert_close, cli, cli_json, last_weights, records, slow, train

import singax

pytestmark = pytest.mark.optimized


@pytest.fixture(params=["format-1", slow("format-2")])
def expected(request):
    shutil.copytree(Path(__file__).with_name(request.param), ".", dirs_exist_ok=True)
    return dict(np.load("expected.npz"))


def test_it_opens_and_predicts(expected):
    run = singax.load("run", checkpoint="last")
    assert run.step == 6
    np.testing.assert_allclose(run.predict("flowers.csv")["logits"], expected["logits"], atol=1e-5)
    assert set(run.predict_table("flowers.csv")["class"]) <= {"daisy", "iris", "rose"}


def test_it_resumes_to_the_same_end(expected):
    result = cli_json("train", "run", "--set", "data.train.path=flowers.csv")
    assert (result["resumed_from"], result["step"]) == (6, 12)
    assert_close(last_weights("run") | {"logits": expected["logits"]}, expected, 1e-4)
    assert [record["step"] for record in records("run", "train")] == [4, 8, 12]


def test_its_export_starts_a_run(expected):
    still = {"train.init_from": "weights.safetensors", "updater.lr": 0, "train.steps": 1}
    run = train("job.yaml", "again", still)
    assert_close(run.params, singax.load("run", checkpoint="last").params)


def test_it_is_listed_and_reported(expected):
    assert [(run["state"], run["step"]) for run in cli_json("runs", "run")["runs"]] == [
        ("stopped", 6)
    ]
    cli_json("report", "run", "--output", "report.html")
    assert "flowers" in Path("report.html").read_text()


def test_its_converted_model_predicts(expected):
    found = singax.load("converted").predict("flowers.csv")["logits"]
    np.testing.assert_allclose(found, expected["logits"], atol=1e-5)


@pytest.mark.parametrize("expected", ["format-1"], indirect=True)
def test_its_sweep_is_recognised_as_the_same(expected):
    words = (
        "sweep",
        "job.yaml",
        "--vary",
        "updater.lr=0.1,0.01",
        "--out",
        "sweep",
        "--slurm",
        "--dry-run",
    )
    assert "--array=1-2" in cli_json(*words)["script"]
    assert "updater.momentum: 0.9 -> 0.5" in cli(*words, "--set", "updater.momentum=0.5").stderr


@pytest.mark.parametrize(
    ("folder", "data"),
    [
        ("format-1-data/words", "data.txt"),
        slow("format-1-data/images", "data/a"),
        slow("format-1-data/groups", "data.csv"),
        slow("format-2-data/words", "data.txt"),
        slow("format-2-data/images", "data/a"),
        slow("format-2-data/groups", "data.csv"),
        slow("format-2-data/labels", "data.csv"),
        slow("format-2-data/masks", "data/images"),
        slow("format-2-data/large", "data.npz"),
        slow("format-3/pairs", "data.csv"),
        slow("format-3/chats", "new.txt"),
        slow("format-3/windows", "data.txt"),
        slow("format-3/photos", "data/a"),
        slow("format-4/columns", "data.csv"),
        slow("format-4/amounts", "data.csv"),
        slow("format-4/answer", "data.csv"),
        slow("format-4/answers", "data.csv"),
        slow("format-4/photos", "data.csv"),
        slow("format-4/masks", "data/images"),
    ],
)
def test_a_run_keeps_the_rules_by_which_it_read_its_data(folder, data):
    shutil.copytree(Path(__file__).parent / folder, ".", dirs_exist_ok=True)
    expected = dict(np.load("expected.npz"))
    logits = singax.load("run", checkpoint="last").predict(data)["logits"]
    assert cli_json("train", "job.yaml", "--out", "run")["resumed_from"] == 3
    assert_close(last_weights("run") | {"logits": logits}, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "data"), [("chats", "new.txt"), ("photos", "data/a")])
def test_a_converted_pretrained_model_predicts_from_raw_input(name, data):
    shutil.copytree(Path(__file__).parent / "format-3" / name, ".", dirs_exist_ok=True)
    assert_close(singax.load("converted").predict(data), dict(np.load("converted.npz")), 1e-4)


@pytest.mark.slow
def test_a_finished_sweep_over_seeds_gives_its_results_without_training_again():
    shutil.copytree(Path(__file__).parent / "format-4/amounts", ".", dirs_exist_ok=True)
    kept = {path: path.read_bytes() for path in Path("sweep").rglob("metrics.jsonl")}
    results = Path("sweep/results.json").read_text()
    cli_json("sweep", "job.yaml", "--seeds", "2", "--out", "sweep")
    assert len(kept) == 2 and kept == {path: path.read_bytes() for path in kept}
    assert json.loads(results).items() <= json.loads(Path("sweep/results.json").read_text()).items()
