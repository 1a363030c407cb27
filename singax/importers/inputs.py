"""Choosing an imported net's data: the file's own, the user's ``--data``, or placeholder zeros."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from singax.base.errors import InputError, Problems
from singax.base.files import display_path
from singax.base.position import Position
from singax.data import SOURCES, DataSection, Schema, Source
from singax.data.encodings.pixels import Pixels
from singax.data.load import preview_data
from singax.data.rows import Rows
from singax.data.sources.adapters import Joined
from singax.data.sources.synthetic import Declared
from singax.importers.builder import table
from singax.importers.request import ImportRequest, Shape
from singax.job.document import Table
from singax.job.fragment import override_data, read_fragment
from singax.job.validation import validate

_SETS = ("train", "validation", "test")


@dataclass(frozen=True)
class ImportedData:
    """What an imported file says about its data, before the user's options are applied.

    Attributes:
        section: Its data layers as a ``data`` section, whose fields have the names that the net
            reads. None if the file only declares its inputs.
        shapes: One example of each field, channel-first, or None where the file does not tell.
            Inputs come before labels.
        paths: The files and folders that the section needs, and the line that names each.
        pixels: The channel order in which the net takes images with values from 0 to 255, or None
            if its first field is not such pixels.
    """

    section: Table | None
    shapes: Mapping[str, Shape | None]
    paths: Mapping[Path, Position] = field(default_factory=dict)
    pixels: Literal["bgr", "rgb"] | None = "rgb"


def resolve_data(
    imported: ImportedData, request: ImportRequest, problems: Problems
) -> tuple[Table | None, dict[str, Shape] | None]:
    """Choose the ``data`` section of an imported job, and find the shapes that the net gets.

    Returns:
        The section, and the shape of one example of each field after its transforms. Both are None
        after a mistake, which goes to ``problems``.
    """
    with problems.gather(Position(display_path(request.file))):
        section = (
            _replacement_data(imported, request)
            if request.data
            else _original_data(imported, request)
        )
        _, schema = preview_section(section)
        found = schema.raw[schema.input_name].shape, schema.fields[schema.input_name].shape
        if request.input_shape and request.input_shape not in found:
            message = f"--input-shape is {list(request.input_shape)}, but the data's rows are"
            raise InputError(f"{message} {list(found[0])}", hint="leave the option out")
        return section, {name: spec.shape for name, spec in schema.fields.items()}
    return None, None


def converted_job_data(document: Table) -> ImportedData | None:
    """The data of a job that ``singax convert`` wrote, or None for any other job."""
    section = document.get("data")
    if "origin" not in document or not isinstance(section, Table):
        return None
    source = validate(SOURCES.parse, section.get("train"), "data.train", None, Problems())
    if source is None:
        return None
    stored: Any = "bgr" if source.type_name == "datums" else "rgb"
    return ImportedData(section, _field_shapes(source), pixels=getattr(source, "pixels", stored))


def _field_shapes(source: Source) -> dict[str, Shape | None]:
    """The fields of a data source, each with the shape of one example if that is declared."""
    if isinstance(source, Joined):
        return {
            name: shape for part in source.sources for name, shape in _field_shapes(part).items()
        }
    if isinstance(source, Declared):
        return dict(source.fields)
    return dict.fromkeys(getattr(source, "fields", None) or ("x", "y"))


def _parse_section(section: Table) -> DataSection:
    problems = Problems()
    parsed = validate(DataSection.model_validate, section, "data", section.position, problems)
    problems.check()
    assert parsed is not None
    return parsed


def _parse_key(key: str, written: Any, at: Position | None) -> Any:
    """Validate one key of a ``data`` section alone. The required ``train`` gets a dummy source."""
    return getattr(_parse_section(table(at, train="digits", **{key: written})), key)


def preview_section(section: Table) -> tuple[Rows, Schema]:
    """Open the training data of a ``data`` section just far enough to learn its schema."""
    problems = Problems()
    with problems.gather(section.at("train"), "data"):
        found = preview_data(_parse_section(section))
    problems.check()
    return found


def _missing_paths(value: Any) -> Iterator[Path]:
    """The paths within nested options that do not exist."""
    if isinstance(value, Path) and not os.path.exists(value):  # noqa: PTH110 (it never raises)
        yield value
    elif isinstance(value, BaseModel | Mapping | tuple):
        for item in value if isinstance(value, tuple) else dict(value).values():
            yield from _missing_paths(item)


def _original_data(imported: ImportedData, request: ImportRequest) -> Table:
    """The imported file's own data. Outside training, zeros stand in for missing files."""
    original = imported.section or Table(Position(display_path(request.file)))
    if "train" not in original:
        placeholder = _placeholder_data(original, imported.shapes, imported, request)
        return override_data(placeholder, request.data_overrides)
    original = override_data(original, request.data_overrides)
    section = _parse_section(original)
    if not (missing := list(dict.fromkeys(_missing_paths(section)))):
        return original
    if request.training:
        problems = Problems()
        for path in missing:
            hint = "paths start from the working folder, or from --root; --data gives other data"
            at = imported.paths.get(path, original.position)
            problems.add(f"{display_path(path)} does not exist", at, hint=hint)
        problems.check()
    shapes, absent = imported.shapes, ", ".join(map(display_path, missing))
    if not any(_missing_paths(section.train)):
        shapes = {
            name: spec.shape
            for name, spec in preview_section(original.pick(["train"]))[1].raw.items()
        }
    at = imported.paths.get(missing[0], original.position)
    result = _placeholder_data(original, shapes, imported, request, f"{absent} cannot be found", at)
    row = list(next(iter(result["train"]["fields"].values())))
    request.note(f"{absent} cannot be found, so zeros stand in for the data, in rows of {row}", at)
    kept = [
        written
        for written, transform in zip(
            original.get("transforms", ()), section.transforms, strict=True
        )
        if not any(_missing_paths(transform))
    ]
    result["transforms"] = kept
    if len(kept) < len(section.transforms):
        result["train"].pop("pixels", None)  # it is no longer known how images are prepared
    return result


def _placeholder_data(
    original: Table,
    known: Mapping[str, Shape | None],
    imported: ImportedData,
    request: ImportRequest,
    cause: str = "it declares none",
    at: Position | None = None,
) -> Table:
    """A ``data`` section of zeros with the ``known`` shapes, for a net that has no data.

    ``cause`` and ``at`` explain, in the error for an unknown shape, why there is no data.
    """
    if not known:
        raise InputError("the net has no input or data layer", original.position)
    name, shape = next(iter(known.items()))
    shapes = {**known, name: request.input_shape or shape}
    if unknown := [name for name, shape in shapes.items() if shape is None]:
        remedies = "--root DIR if its paths start elsewhere, or --data FRAGMENT for other data"
        if unknown == [name]:
            remedies = f"--input-shape CHANNELS,HEIGHT,WIDTH, {remedies}"
        message = f'the file gives no shape for "{unknown[0]}", and {cause}'
        raise InputError(message, at or original.position, hint=f"give {remedies}")
    first = shapes[name] or ()
    pixels = imported.pixels if len(first) == 3 and first[0] in (1, 3) else None
    source = table(original.position, type="declared", fields=shapes, pixels=pixels)
    result = original.pick(original)
    result.update({key: source for key in _SETS if key in original or key == "train"})
    return result


def _replacement_data(imported: ImportedData, request: ImportRequest) -> Table:
    """The ``--data`` fragment's section, adapted to the imported net's names and layout.

    Plain pixels also get the imported file's own preprocessing, unless the fragment has transforms.
    """
    assert request.data
    given = override_data(read_fragment(request.data)["data"], request.data_overrides)
    given = _with_image_size(
        given, request.input_shape or next(iter(imported.shapes.values()), None), request
    )
    rows, schema = preview_section(given.pick(["train"]))
    result, fields = given.pick(given), _field_names(list(imported.shapes), schema, given)
    options: dict[str, Any] = {}
    prepared = False
    if fields[name := next(iter(fields))] == "x":
        images = schema.encodings["x"]
        options = _layout_options(
            images.shape, request.input_shape or imported.shapes[name], request
        )
        stored = getattr(rows.columns["x"][np.arange(1)], "dtype", None)
        plain = isinstance(images, Pixels) or (stored == np.uint8 and len(images.shape) > 1)
        prepared = bool(plain and imported.pixels and "transforms" not in given)
        if prepared:
            result["transforms"] = _original_transforms(imported, request)
            if (
                "channels" not in options
            ):  # channel-first bytes already have the net's channel order
                options["pixels"] = imported.pixels
    if not prepared and (imported.section or Table()).get("transforms"):
        request.note("the data is used as the fragment gives it, without the file's preparation")
    if options or "x" in fields.values() or any(k != v for k, v in fields.items()):
        for key in given.keys() & _SETS:
            result[key] = _with_adapter(given[key], {"fields": fields, **options}, given.at(key))
    return result


def _with_image_size(given: Table, wanted: Shape | None, request: ImportRequest) -> Table:
    """Make a source of image files read at the net's input size, unless it gives its own."""
    source = given.get("train")
    files = isinstance(source, Table) and source.get("type") in ("images", "image_list", "tar")
    is_image = wanted and len(wanted) == 3 and wanted[0] in (1, 3)
    if not (files and wanted and is_image) or "transforms" in given:
        return given
    defaults = {"size": list(wanted[1:]), "channels": wanted[0]}
    if unset := {key: value for key, value in defaults.items() if key not in given["train"]}:
        settings = " and ".join(f"{key} {value}" for key, value in unset.items())
        request.note(f"the images are read with {settings}, to fit the net", given.at("train"))
        given = given.pick(given)
        given["train"] = given["train"].pick(given["train"])
        given["train"].update(unset)
    return given


def _layout_options(row: Shape, wanted: Shape | None, request: ImportRequest) -> dict[str, Any]:
    """The options of the ``adapted`` source that turn an example of x into the net's input.

    An example may be larger than the net's input, which is then cropped from it.
    """
    if wanted == (*row[-1:], *row[:-1]):
        return {}
    fits = wanted is not None and math.prod(wanted) == math.prod(row)
    looks_channel_first = len(row) == 3 and row[0] in (1, 3) and row[2] > 4
    if (len(row) == 3 and row == wanted) or (looks_channel_first and not fits):
        request.note(f"x has rows of {list(row)}, which are taken to be channel-first already")
        return {"channels": "first"}
    if fits:
        return {"shape": wanted}
    return {"shape": (1, *row)} if len(row) == 2 and (wanted is None or len(wanted) == 3) else {}


def _field_names(wanted: list[str], schema: Schema, given: Table) -> dict[str, str]:
    """Match each input of the net to a field of the data: by name, or else x, x2 and y in order."""
    spare = [name for name in ("x", "x2", "y") if name in schema.encodings and name not in wanted]
    fields = {name: name for name in wanted if name in schema.encodings}
    for place, name in enumerate(wanted):
        if place == 0:
            choices = ["x"]
        elif place == len(wanted) - 1:
            choices = ["y"]
        else:
            choices = ["x2", "y"]
        if name not in fields and (found := next((c for c in choices if c in spare), None)):
            fields[name] = spare.pop(spare.index(found))
    if not wanted or len(fields) < len(wanted):
        raise InputError(
            f"the net reads {', '.join(wanted)}, and this data has {', '.join(schema.encodings)}",
            given.at("train"),
            hint="name the fields as the net does; x and y stand for its first and its last",
        )
    # A loss that is added to a deploy net needs labels, which that net does not name.
    label = next((name for name in ("label", "y") if name in schema.encodings), None)
    extra = {"label": label} if label and len(wanted) == 1 else {}
    return {name: fields[name] for name in wanted} | extra


def _original_transforms(imported: ImportedData, request: ImportRequest) -> list[Any]:
    """The imported file's transforms, refitted on the new data if their files are missing."""
    if not (written := (imported.section or Table()).get("transforms")):
        return []
    result = []
    for entry, transform in zip(written, _parse_key("transforms", written, None), strict=True):
        if missing := next(_missing_paths(transform), None):
            message = f"{display_path(missing)} does not exist, so it is computed from the new data"
            request.note(message, imported.paths.get(missing))
            mean = transform.type_name == "mean"
            entry = table(None, type="mean", image=True) if mean else table(None, type="normalise")
        result.append(entry)
    request.note("the new images run from 0 to 255, and are prepared as the file says")
    return result


def _with_adapter(written: Any, options: Mapping[str, Any], at: Position | None) -> Any:
    """Wrap a source, or each of several named ones, in ``adapted``. A fraction stays as it is."""
    parsed = _parse_key("test", written, at)
    if isinstance(parsed, Mapping):
        return table(
            at, **{k: _with_adapter(v, options, written.at(k)) for k, v in written.items()}
        )
    is_source = hasattr(parsed, "type_name")
    return table(at, type="adapted", source=written, **options) if is_source else written
