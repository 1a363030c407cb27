import json

import jsonschema
import pytest
import yaml
from small_jobs import JOB, ROOT, cli, slow

from singax.base.errors import Problems
from singax.base.options import guess_type
from singax.job.document import read_document


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(cli("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def example(path):
    """jsonschema tries each layer against every type, so the default tier takes only one job."""
    return path if path.stem == "digits" else slow(path)


@pytest.mark.parametrize(
    "path", [example(path) for path in sorted(ROOT.glob("configs/*.yaml"))], ids=lambda p: p.stem
)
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
    ],
)
def test_the_schema_catches_mistakes(validator, right, wrong):
    assert validator.is_valid(yaml.safe_load(JOB))
    assert not validator.is_valid(yaml.safe_load(JOB.replace(right, wrong)))


def test_keys_carry_their_docstrings(validator):
    keys = validator.schema["properties"]["train"]["properties"]
    assert keys["batch_size"]["description"].startswith("Rows per update")
