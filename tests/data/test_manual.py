"""docs/data.md is true."""

import re
import runpy
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet
import pytest
import yaml
from data.shorthand import write
from PIL import Image

from singax.data import SOURCES, TRANSFORMS, DataSection, open_data

MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text()


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("example", examples("yaml"), ids=len)
def test_the_sections_are_valid(example):
    DataSection.model_validate(yaml.safe_load(example)["data"])


def test_the_sections_that_name_files_open_them():
    rows = [f"{i // 2},{i % 7},{'ab'[i % 2]}" for i in range(40)]
    for name in ("visits.csv", "north.csv"):
        write(name, "\n".join(["patient,age,outcome", *rows]))
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("north.csv"), "south.parquet")
    rows = [f"H{i},agent {i},{1000 + i % 3},{i % 5 or ''},{2000 + i},{9 * i}" for i in range(20)]
    write("houses.csv", "\n".join(["listing,agent,postcode,rooms,year,price", *rows]))
    for i in range(8):
        Path(folder := f"flowers/{'ab'[i % 2]}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + i, 20), (200, 10 * i, 0)).save(f"{folder}/{i}.png")
    write("pets.csv", "photo,age,breed\nflowers/a/0.png,1,a\nflowers/b/1.png,2,b")
    write("plays.txt", "to be or not to be " * 100)

    _, *sections = (yaml.safe_load(example)["data"] for example in examples("yaml"))
    opened = [open_data(DataSection.model_validate(section), seed=0) for section in sections]
    shapes = [data.schema.fields["x"].shape for data in opened]
    assert shapes == [(1,), (3 + 1 + 1,), (224, 224, 3), (1,), (35,)]
    assert list(opened[0].tests) == ["north", "south"]


def test_the_program_runs():
    (program,) = examples("python")
    runpy.run_path(write("example.py", program))


def test_every_type_and_option_is_named():
    for name, member in [*SOURCES.items(), *TRANSFORMS.items()]:
        if member.__module__.startswith("singax."):
            options = [key for key, field in member.model_fields.items() if not field.exclude]
            assert not [word for word in (name, *options) if f"`{word}`" not in MANUAL]
