"""Opening a job's data: read the sources, split them, fit the schema and check every row."""

from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from singax.base.errors import InputError, Problems, suggest
from singax.base.files import decode_text, display_path, reading
from singax.base.position import Position
from singax.data.baselines import summarise
from singax.data.dataset import Dataset
from singax.data.encodings.base import Encoding
from singax.data.holdout import Holdout
from singax.data.rows import Rows
from singax.data.schema import Schema
from singax.data.section import DataSection
from singax.data.sources.base import Source, read_rows
from singax.data.sources.synthetic import Declared
from singax.data.transforms import fit_transforms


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
        seed: The seed for held-out splits and for pairs.
        schema: A schema that was fitted before, as on a resume. With it, nothing is fitted and
            the rows are not checked in advance.
        positions: The line of the job file for each split and for ``"transforms"``, shown in
            errors that have no position in a data file.

    Raises:
        InputError: With the problems of all the splits together.
    """
    problems = Problems()

    def gather(name: str) -> AbstractContextManager[None]:
        return problems.gather(positions.get(name, positions.get("test")), f"data.{name}")

    rows: dict[str, Rows] = {}
    for name, split in section.splits.items():
        if isinstance(split, Source):
            with gather(name):
                rows |= _read_split(section, name, seed, positions)
    encodings: Mapping[str, Encoding] = schema.encodings if schema else {}
    if not schema and "train" in rows:
        with gather("train"), rows["train"].locating_errors("x"):
            encodings = section.train.fit(rows["train"])
    datasets: dict[str, Dataset] = {}
    if encodings:
        for name in rows:
            with gather(name):
                datasets[name] = Dataset(rows[name], encodings)
                if schema is None and not isinstance(section.train, Declared):
                    datasets[name].verify()
    problems.check()
    train = datasets.pop("train")
    if schema is None:
        with gather("transforms"):
            schema = fit_transforms(section.transforms, _schema_of(train, section), train)
        problems.check()
    assert schema is not None
    return Data(train, datasets.pop("validation", None), datasets, schema)


def open_split(section: DataSection, name: str, *, seed: int, schema: Schema) -> Dataset:
    """Open one split by name. The training source is read only if the split is held out of it."""
    if name not in section.splits:
        raise InputError(f'the job has no "{name}" data', hint=suggest(name, section.splits))
    held_out = isinstance(section.splits[name], Holdout)
    return Dataset(
        _read_split(section, "train" if held_out else name, seed, {})[name], schema.encodings
    )


def preview_data(section: DataSection) -> tuple[Rows, Schema]:
    """Read the training rows without checking them, and fit a schema that is quick to make.

    Only the schema's shapes are right: the transforms' statistics come from two rows.
    """
    rows = section.train.arrange(read_rows(section.train), 0)
    with rows.locating_errors("x"):
        schema = Schema.model_validate({"encodings": section.train.fit(rows)})
    return rows, fit_transforms(section.transforms, schema, _FirstRows(rows, schema.encodings))


class _FirstRows(Dataset):
    """A dataset cut to its first two rows."""

    def __len__(self) -> int:
        return min(len(self.rows), 2)


def _schema_of(train: Dataset, section: DataSection) -> Schema:
    id_column = train.rows.ids[0] if train.rows.ids else None
    found = {"encodings": train.encodings, "id_column": id_column, "summaries": summarise(train)}
    names = _read_class_names(section.class_names) if section.class_names else ()
    return Schema.model_validate(found | {"class_names": names})


def _read_class_names(path: Path) -> tuple[str, ...]:
    with reading(path):
        names = [
            line.strip() for line in decode_text(path.read_bytes(), path).rstrip().splitlines()
        ]
    if "" in names or not names:
        at = Position(display_path(path), [*names, ""].index("") + 1)
        raise InputError("this line names no class", at, hint="line 1 is class 0, and so on")
    # ImageNet has two classes called "crane", and each needs a column of its own.
    counts = Counter(names)
    return tuple(name if counts[name] == 1 else f"{name} ({i})" for i, name in enumerate(names))


def _read_split(
    section: DataSection, name: str, seed: int, positions: Mapping[str, Position]
) -> dict[str, Rows]:
    """Read the source of split ``name``. The training source also gives the held-out splits."""
    source = section.splits[name]
    assert isinstance(source, Source)
    if name != "train":
        source = source.following(section.train)
        return {name: source.arrange(read_rows(source), seed)}
    rest = read_rows(source)
    total, parts, problems = len(rest), {}, Problems()
    # Test rows go first: they are the latest in time, and must not depend on the validation split.
    for part, holdout in (("test", section.test), ("validation", section.validation)):
        if isinstance(holdout, Holdout):
            with problems.gather(positions.get(part, rest.origin), f"data.{part}"):
                held = holdout.choose(rest, total, seed, part)
                parts[part] = rest.where(held)
                rest = rest.where(~held)
    problems.check()
    return {part: source.arrange(rows, seed) for part, rows in {"train": rest, **parts}.items()}
