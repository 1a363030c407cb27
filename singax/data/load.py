"""Opening a job's data: read the sources, split them, fit the schema and check every row."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from singax.base.errors import InputError, Problems, suggest
from singax.base.files import display_path
from singax.base.position import Position
from singax.base.text_files import Encodings, or_unicode, read_text
from singax.data.baselines import summarise
from singax.data.columns import all_rows, random_rows
from singax.data.dataset import Dataset
from singax.data.encodings.base import Encoding
from singax.data.encodings.substitutions import warn_of_substitutions
from singax.data.holdout import Holdout
from singax.data.kinds.fields import TableField
from singax.data.kinds.scaling import spread_quantiles
from singax.data.precision import with_offsets
from singax.data.rows import Rows
from singax.data.schema import Schema
from singax.data.section import DataSection
from singax.data.sources.base import Source, read_rows, stated_encoding
from singax.data.sources.image_files import reading_suffixes
from singax.data.sources.synthetic import Declared
from singax.data.sources.text import with_word_rule
from singax.data.table import is_text
from singax.data.transforms import Transform, fit_transforms
from singax.data.transforms.normalization import Mean, Normalise, SingaNormalise
from singax.data.transforms.per_pixel import find_per_pixel
from singax.data.transforms.pipeline import with_per_pixel

NORMALISERS = (Mean, Normalise, SingaNormalise)
"""The transforms that keep a row's shape, and whose fitting runs the transforms before them."""

_QUANTILE_ROWS = 20_000


@dataclass(frozen=True)
class Data:
    """A job's opened data: a `Dataset` for each split, and the `Schema` that they share."""

    train: Dataset
    validation: Dataset | None
    tests: Mapping[str, Dataset]
    schema: Schema

    @property
    def fingerprints(self) -> dict[str, str]:
        """The content hash of each split by name, to detect data that changed before a resume."""
        named = {"train": self.train, "validation": self.validation, **self.tests}
        return {name: dataset.fingerprint for name, dataset in named.items() if dataset}


def open_data(
    section: DataSection,
    *,
    seed: int,
    schema: Schema | None = None,
    positions: Mapping[str, Position] = MappingProxyType({}),
) -> Data:
    """Open every split of a job's data, and fit the schema on the training rows.

    Args:
        seed: The seed for held-out splits and for pairs, unless the section has its own.
        schema: A schema that was fitted before, as on a resume. With it, nothing is fitted and
            the rows are not checked in advance.
        positions: The line of the job file for each split and for ``"transforms"``, shown in
            errors that have no position in a data file.

    Raises:
        InputError: With the problems of all the splits together.
    """
    return _open(section, seed, schema, positions, section.transforms)


def open_to_check(section: DataSection) -> Data:
    """Open data to find its mistakes and its schema, without a count of the cells that are filled in."""
    return _open(section, 0, None, {}, section.transforms, counted=False)


def open_for_shapes(section: DataSection, *, seed: int, positions: Mapping[str, Position]) -> Data:
    """Open data without its `NORMALISERS`, so that nothing runs on a device.

    The schema has the right shapes, and `with_statistics` completes it.
    """
    kept = tuple(each for each in section.transforms if not isinstance(each, NORMALISERS))
    return _open(section, seed, None, positions, kept)


def _open(
    section: DataSection,
    seed: int,
    schema: Schema | None,
    positions: Mapping[str, Position],
    transforms: tuple[Transform, ...],
    counted: bool = True,
) -> Data:
    problems = Problems()

    def gather(name: str) -> AbstractContextManager[None]:
        return problems.gather(positions.get(name, positions.get("test")), f"data.{name}")

    rows: dict[str, Rows] = {}
    for name, split in section.splits.items():
        if isinstance(split, Source):
            with gather(name), reading_suffixes(every=not schema or schema.every_suffix):
                rows |= _read_split(section, name, seed, positions, schema)
    encodings: Mapping[str, Encoding] = schema.encodings if schema else {}
    if not schema and "train" in rows:
        with gather("train"), rows["train"].locating_errors("x"):
            encodings = _without_split_keys(
                section.train.fit(rows["train"]), rows["train"], section
            )
        with suppress(InputError):  # Fitting the transforms reports their mistakes.
            encodings = encodings and with_offsets(encodings, rows["train"], section.transforms)
    datasets: dict[str, Dataset] = {}
    if encodings:
        for name in rows:
            with gather(name):
                datasets[name] = Dataset(rows[name], encodings)
                if schema is None and not isinstance(section.train, Declared):
                    datasets[name].verify()
    problems.check()
    if schema is None and counted:
        warn_of_substitutions({name: each.substitutions for name, each in datasets.items()})
    train = datasets.pop("train")
    if schema is None:
        with gather("transforms"):
            fitted = section.model_copy(update={"transforms": transforms})
            schema = _with_transforms(fitted, _schema_of(train, section), train)
        problems.check()
    assert schema is not None
    return Data(train, datasets.pop("validation", None), datasets, schema)


def with_statistics(section: DataSection, data: Data, positions: Mapping[str, Position]) -> Data:
    """Fit all the transforms of data that `open_for_shapes` opened."""
    problems = Problems()
    with problems.gather(positions.get("transforms"), "data.transforms"):
        schema = _with_transforms(section, without_transforms(data.schema), data.train)
    problems.check()
    return replace(data, schema=schema)


def without_transforms(schema: Schema) -> Schema:
    """A schema as it was before its transforms were fitted."""
    kept = Schema.model_fields.keys() - {"statistics", "transformed", "per_pixel"}
    return Schema(**{name: getattr(schema, name) for name in kept})


def open_split(section: DataSection, name: str, *, seed: int, schema: Schema) -> Dataset:
    """Open one split by name. The training source is read only if the split is held out of it."""
    if name not in section.splits:
        raise InputError(f'the job has no "{name}" data', hint=suggest(name, section.splits))
    held_out = isinstance(section.splits[name], Holdout)
    with reading_suffixes(every=schema.every_suffix):
        rows = _read_split(section, "train" if held_out else name, seed, {}, schema)
    return Dataset(rows[name], schema.encodings)


def preview_data(section: DataSection) -> tuple[Rows, Schema]:
    """Read the training rows without checking them, and fit a schema that is quick to make.

    Only the schema's shapes are right: the transforms' statistics come from two rows.
    """
    rows = section.train.arrange(read_rows(section.train), 0)
    with rows.locating_errors("x"):
        schema = Schema.model_validate({"encodings": section.train.fit(rows)})
    return rows, _with_transforms(section, schema, _FirstRows(rows, schema.encodings))


def _with_transforms(section: DataSection, schema: Schema, train: Dataset) -> Schema:
    found = find_per_pixel(section.roles, section.transforms, schema, train)
    return fit_transforms(section.transforms, with_per_pixel((), schema, found), train)


class _FirstRows(Dataset):
    """A dataset cut to its first two rows."""

    def __len__(self) -> int:
        return min(len(self.rows), 2)


def _without_split_keys(
    encodings: Mapping[str, Encoding], rows: Rows, section: DataSection
) -> dict[str, Encoding]:
    """Leave out a field that a split groups or orders by, if the net could not receive it.

    Held-out groups have names that the training rows lack, and long IDs do not fit in int32.
    """
    kept = dict(encodings)
    holdouts = [split for split in section.splits.values() if isinstance(split, Holdout)]
    keys = {holdout.group or holdout.time for holdout in holdouts} - {"x", "y"}
    for name in filter(keys.__contains__, () if rows.keys else encodings):
        values = np.asarray(all_rows(rows.columns[name]))
        long = values.dtype.kind in "iu" and (values.astype(np.int32) != values).any()
        if long or is_text(values):
            del kept[name]
    return kept


def _schema_of(train: Dataset, section: DataSection) -> Schema:
    id_column = train.rows.ids[0] if train.rows.ids else None
    found = {"encodings": train.encodings, "id_column": id_column, "summaries": summarise(train)}
    encoding = section.class_names_encoding or or_unicode(stated_encoding(section.train))
    names = _read_class_names(section.class_names, encoding) if section.class_names else ()
    return Schema.model_validate(
        found
        | {"quantiles": _quantiles(train), "class_names": names}
        | {"exact_keys": True, "every_suffix": True}
    )


def _quantiles(train: Dataset) -> dict[str, list[list[float]]]:
    """The quantiles of a table's quantities, from a sample of its rows."""
    if not isinstance(train.encodings.get("x"), TableField):
        return {}
    rows = random_rows(len(train), _QUANTILE_ROWS)
    return {"x": spread_quantiles(train.take(rows, ["x"])["x"])}


def _read_class_names(path: Path, encoding: Encodings | None) -> tuple[str, ...]:
    text = read_text(path, encoding, "`data.class_names_encoding`")
    names = [line.strip() for line in text.rstrip().splitlines()]
    if "" in names or not names:
        at = Position(display_path(path), [*names, ""].index("") + 1)
        raise InputError("this line names no class", at, hint="line 1 is class 0, and so on")
    # ImageNet has two classes called "crane", and each needs a column of its own.
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def _read_split(
    section: DataSection,
    name: str,
    seed: int,
    positions: Mapping[str, Position],
    schema: Schema | None,
) -> dict[str, Rows]:
    """Read the source of split ``name``. The training source also gives the held-out splits."""
    source, seed = section.splits[name], section.seed_or(seed)
    assert isinstance(source, Source)
    source = with_word_rule(source, schema.vocabulary if schema else None)
    exact_keys = not schema or schema.exact_keys
    if name != "train":
        source = source.following(section.train)
        if (rows := source.arrange(read_rows(source), seed)).random_windows:
            raise InputError("`windows: random` is for the training data alone")
        return {name: rows}
    rest = read_rows(source)
    total, parts, problems = len(rest), {}, Problems()
    # Test rows go first: they are the latest in time, and must not depend on the validation split.
    for part, holdout in (("test", section.test), ("validation", section.validation)):
        if isinstance(holdout, Holdout):
            with problems.gather(positions.get(part, rest.origin), f"data.{part}"):
                parts[part], rest = holdout.divide(rest, total, seed, part, exact=exact_keys)
    problems.check()
    return {part: source.arrange(rows, seed) for part, rows in {"train": rest, **parts}.items()}
