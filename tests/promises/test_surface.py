"""What a program may rely on: surface.txt lists every public name, argument, flag and job key.

A line may be added and, once released, never changed or removed. SINGAX_EXTEND_SURFACE=1 adds the
new ones. imports.txt lists the imports that the manual has shown, which must keep working too.
"""

import dataclasses
import importlib
import inspect
import os
import re
import runpy
import shutil
import typing
from pathlib import Path

import pydantic
import pytest
import typer.main
from flax import nnx
from small_jobs import ROOT

import singax
from singax.base.registry import Registry
from singax.cli.app import app
from singax.data import DataSection
from singax.job.json_schema import json_schema
from singax.job.sections.cluster import ClusterSection
from singax.job.sections.net import Entry
from singax.job.sections.origin import Origin
from singax.job.sections.predict import PredictSection
from singax.job.sections.train import TrainSection

LISTED = Path(__file__).with_name("surface.txt")
MADE_BY_SINGAX = (
    "Job",
    "Net",
    "Run",
    "Traced",
    "Drawing",
    "Record",
    "Summary",
    "Training",
    "Choice",
)
REFERENCE = runpy.run_path(str(ROOT / "scripts/api-reference"))


def arguments(name, function):
    """Those that may be given by position keep their places."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        by_place = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if parameter.name not in ("self", "cls", *REFERENCE["internal_arguments"](function)):
            needed = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
            yield f"{name}({f'{place}: ' * by_place}{parameter.name}{'' if needed else '=...'})"


def python_names(name, thing):
    yield name
    if inspect.ismodule(thing):
        for member in REFERENCE["public_names"](thing):
            yield from python_names(f"{name}.{member}", getattr(thing, member))
    elif inspect.isfunction(thing):
        yield from arguments(name, thing)
    elif inspect.isclass(thing) and thing.__module__.startswith("singax"):
        if dataclasses.is_dataclass(thing):
            fields = (field.name for field in dataclasses.fields(thing))
            yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
        if issubclass(thing, pydantic.BaseModel) and hasattr(thing, "type_name"):
            return  # its fields are job keys, and its methods those of its base
        own = [key for key in vars(thing) if not key.startswith(("_", "model_"))]
        stable = REFERENCE["STABLE"].get(thing.__name__, " ".join([*own, "__call__"])).split()
        # A class that lists its stable members may have inherited them.
        ours = [base for base in thing.__mro__[::-1] if base.__module__.startswith("singax")]
        bases = ours if thing.__name__ in REFERENCE["STABLE"] else [thing]
        for key, member in {k: v for base in bases for k, v in vars(base).items()}.items():
            if key in stable or (key == "__init__" and thing.__name__ not in MADE_BY_SINGAX):
                yield from python_names(f"{name}.{key}", member)


def attributes():
    """Those that only an instance shows, each looked up on a real one."""
    shutil.copytree(LISTED.with_name("format-1"), ".", dirs_exist_ok=True)
    run = singax.load("run")
    instances = {
        "singax.Run": run,
        "singax.Net": run.net,
        "singax.InputError": singax.InputError("wrong"),
        "singax.nnx.Model": importlib.import_module("singax.nnx").Model(run, rngs=nnx.Rngs(0)),
        "singax.tensor.Tensor": singax.tensor.Tensor((1,)),
    }
    for name, instance in instances.items():
        listed = REFERENCE["ATTRIBUTES"][type(instance).__name__].split()
        yield from (f"{name}.{key}" for key in listed if hasattr(instance, key))
    if all(hasattr(parameter, "shape") for parameter in run.net.parameters.values()):
        yield "singax.Net.parameters[name].shape"


def flags():
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        for parameter in command.params:
            yield from (" ".join(filter(None, ["singax", name, word])) for word in parameter.opts)


def keys(path, kind):
    """Each key with its default, if that is a plain value, and each value that is a fixed word."""
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{path}: {word}" for word in typing.get_args(kind))
    elif typing.get_origin(kind):
        for inner in typing.get_args(kind):
            yield from keys(path, inner)
    elif inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel):
        for name, field in kind.model_fields.items():
            key, plain = (
                f"{path}.{field.alias or name}",
                isinstance(field.default, int | float | str),
            )
            yield f"{key} = {field.default}" if plain else key
            yield from keys(key, field.annotation)


def job_keys():
    yield from (f"job {section}" for section in json_schema()["properties"])
    sections = {"data": DataSection, "net": Entry, "train": TrainSection, "cluster": ClusterSection}
    for name, section in (sections | {"origin": Origin, "predict": PredictSection}).items():
        yield from keys(f"job {name}", section)
    for family, registry in Registry.families.items():
        for name, member in registry.items():
            yield from (f"{family} {name}", *keys(f"{family} {name}", member))


def test_the_public_surface_is_the_listed_one():
    found = {*python_names("singax", singax), *attributes(), *flags(), *job_keys()}
    found |= set(python_names("singax.nnx", importlib.import_module("singax.nnx")))
    listed = set(LISTED.read_text().splitlines())
    assert not listed - found, "programs that use these would break"
    if os.environ.get("SINGAX_EXTEND_SURFACE"):
        listed = found
        LISTED.write_text("".join(f"{line}\n" for line in sorted(listed)))
    assert not found - listed, "these are new: list them if they are meant to be public for good"


@pytest.mark.parametrize("line", LISTED.with_name("imports.txt").read_text().splitlines())
def test_an_import_that_the_manual_has_shown_still_works(line):
    module, names = re.fullmatch(r"from (\S+) import (.+)", line).groups()
    assert all(hasattr(importlib.import_module(module), name) for name in names.split(", "))


def test_the_manual_shows_no_import_that_is_not_listed():
    def pairs(text):
        found = re.findall(r"from (singax\S*) import ([\w, ]+\w)", text)
        return {(module, name) for module, names in found for name in names.split(", ")}

    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    shown = pairs("\n".join(page.read_text() for page in pages))
    assert shown and shown <= pairs(LISTED.with_name("imports.txt").read_text())
