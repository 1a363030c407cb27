import json

import jsonschema
import pytest
import yaml
from small_jobs import JOB, ROOT, cli

from singax.base.errors import Problems
from singax.base.options import guess_type
from singax.job.document import read_document


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(json.loads(cli("schema").stdout))


@pytest.mark.slow
def test_the_schema_is_a_valid_json_schema(validator):
    validator.check_schema(validator.schema)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_every_example_fits_the_schema(validator, path):
    validator.validate(guess_type(read_document(path, Problems())))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("units: 8", "unist: 8"),
        ("rate: 0.25", "rate: 2"),
        ("lr: 0.1", "lr: a"),
        ("path: train", "pth: train"),
        ("steps: 15", "step: 15"),
        ("units: 8", "units: width"),
        ("updater:", "params: [{ndim: one}]\nupdater:"),
    ],
)
def test_the_schema_catches_mistakes(validator, right, wrong):
    assert validator.is_valid(yaml.safe_load(JOB))
    assert not validator.is_valid(yaml.safe_load(JOB.replace(right, wrong)))


def test_any_value_may_be_a_variable(validator):
    job = {
        "vars": {"n": 1},
        "data": {"train": {"type": "random", "shape": ["$n", 2]}, "validation": "${n / 10}"},
        "net": [
            "$kind",
            {"type": "dense", "units": "$data.classes", "repeat": "$n", "bias": "$on"},
        ],
        "params": [{"ndim": "$n", "updater": {"type": "muon", "lr": "${1 / n}"}}],
        "updater": {"type": "adam", "schedule": {"type": "cosine", "warmup": "${n}%"}},
        "train": {"steps": "${1000 * n}", "precision": "$precision"},
        "cluster": {"mesh": {"data": "$n"}},
    }
    validator.validate(job)
    validator.validate(dict.fromkeys(job, "$section") | {"vars": {}})


def test_keys_carry_their_docstrings(validator):
    keys = validator.schema["properties"]["train"]["properties"]
    assert keys["batch_size"]["description"].startswith("Rows per update")
