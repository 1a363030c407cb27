import csv
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from small_jobs import blobs, cli, cli_json, write

import singax


def test_a_spreadsheet_becomes_a_model_that_beats_the_baseline_and_answers_in_words():
    rows, names = blobs(120), ["rosé", "no", "=dry"]
    lines = [
        f"w{i};" + ";".join(f"{v:.2f}".replace(".", ",") for v in x) + f";{names[y]}"
        for i, (x, y) in enumerate(zip(*rows.values(), strict=True))
    ]
    Path("wine #1.csv").write_bytes(
        "\r\n".join(['ID;a;b;c;"d\nd";kind: x', *lines]).encode("cp1252")
    )
    assert cli("init", "job", "--data", "wine #1.csv", "--label", "kind: x").exit_code == 0
    assert "#   - There are 3 classes" in Path("job/job.yaml").read_text()
    cli_json("train", "job", "--out", "run")
    found = cli_json("eval", "run")
    assert found["metrics"]["test"]["accuracy"] > found["baselines"]["test"]["accuracy"] + 0.2
    cli_json("predict", "run", "wine #1.csv", "--output", "p.csv")
    predicted = list(csv.DictReader(Path("p.csv").read_text("utf-8-sig").splitlines()))
    assert predicted[7]["ID"] == "w7" and {row["class"] for row in predicted} == {
        "rosé",
        "no",
        "'=dry",
    }


def images():
    for number in range(24):
        (path := Path(f"data/{'ab'[number % 2]}/{number}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (20 + number, 30)).save(path)
    return "data"


def archive(**fields):
    np.savez("data.npz", **fields)
    return "data.npz"


@pytest.mark.parametrize(
    ("make", "types"),
    [
        (images, {"conv", "softmax_loss"}),
        (lambda: write("data.txt", "to be or not to be\n" * 200), {"lstm", "perplexity"}),
        (lambda: archive(x=blobs(30)["x"], y=blobs(30)["x"][:, 0]), {"mse_loss", "r2"}),
        (lambda: archive(x=np.ones((30, 3, 5), "f")), {"flatten", "mse_loss"}),
    ],
)
def test_the_job_for_each_kind_of_data_passes_check(make, types):
    assert cli("init", "job", "--data", make()).exit_code == 0
    assert types <= {layer["type"] for layer in cli_json("check", "job")["layers"]}


def test_init_shows_its_guesses_and_a_command_that_can_be_pasted():
    shown = cli("init", "my job", "--data", images()).stdout
    assert '  - There are 2 classes: "a", "b".' in shown
    assert shown.endswith("next: singax train 'my job/job.yaml'\n")


def test_a_file_whose_name_is_not_utf8_gets_a_job_that_loads():
    data = write(os.fsdecode(b"caf\xe9s.csv"), "a,y\n" + "1.5,p\n2.5,q\n" * 20)
    cli_json("init", "job", "--data", data, "--label", "y")
    job = singax.load_job("job/job.yaml")
    assert job.name == "caf s" and job.data.train.path.samefile(data)


@pytest.mark.parametrize("make", [images, lambda: write("data.CSV", "a,y\n1,2\n")])
def test_data_given_where_a_fragment_belongs_is_told_how_to_get_one(make):
    cli("init", "job")
    refused = cli("check", "job", "--data", make())
    assert refused.exit_code == 2 and "singax init DIR --data data" in refused.stderr
