"""docs/data.md is true."""

import re
import runpy
from pathlib import Path

import pytest
import yaml
from data.shorthand import write

from singax.data import SOURCES, TRANSFORMS, DataSection

MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text()


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("example", examples("yaml"), ids=len)
def test_the_sections_are_valid(example):
    DataSection.model_validate(yaml.safe_load(example)["data"])


def test_the_program_runs():
    (program,) = examples("python")
    runpy.run_path(write("example.py", program))


def test_every_type_and_option_is_named():
    for name, member in [*SOURCES.items(), *TRANSFORMS.items()]:
        if member.__module__.startswith("singax."):
            options = [key for key, field in member.model_fields.items() if not field.exclude]
            assert not [word for word in (name, *options) if f"`{word}`" not in MANUAL]
