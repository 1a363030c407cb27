"""Opening a job's data: read, split, fit on the training rows, and check every set."""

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
    """Every set of a job, and the schema that they share."""

    train: Dataset
    validation: Dataset | None
    tests: Mapping[str, Dataset]
    schema: Schema

    @property
    def fingerprints(self) -> dict[str, str]:
        named = {"train": self.train, "validation": self.validation, **self.tests}
        return {name: dataset.fingerprint for name, dataset in named.items() if dataset}


def open_data(
    section: DataSection,
    *,
    seed: int,
    schema: Schema | None = None,
    positions: Mapping[str, Position] = MappingProxyType({}),
) -> Data:
    """Open every set, and report all that is wrong with them at once.

    Given a ``schema``, as on a resume, nothing is fitted and no set is read through. ``positions``
    has the job's lines by the name of a set, or "transforms", for errors with no better place.
    """
    problems = Problems()

    def gather(name: str) -> AbstractContextManager[None]:
        return problems.gather(positions.get(name, positions.get("test")), f"data.{name}")

    rows: dict[str, Rows] = {}
    for name, split in section.splits.items():
        if isinstance(split, Source):
            with gather(name):
                rows |= _read(section, name, seed, positions)
    encodings: Mapping[str, Encoding] = schema.encodings if schema else {}
    if not schema and "train" in rows:
        with gather("train"), rows["train"].blaming("x"):
            encodings = section.train.fit(rows["train"])
    datasets: dict[str, Dataset] = {}
    for name in rows if encodings else ():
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
    """Open one set alone. The training data is read only if the set is a part of it."""
    if name not in section.splits:
        raise InputError(f'the job has no "{name}" data', hint=suggest(name, section.splits))
    held_out = isinstance(section.splits[name], Holdout)
    return Dataset(_read(section, "train" if held_out else name, seed, {})[name], schema.encodings)


def preview_data(section: DataSection) -> tuple[Rows, Schema]:
    """The training rows, unchecked, and a schema that is right in its shapes alone."""
    rows = section.train.arrange(read_rows(section.train), 0)
    with rows.blaming("x"):
        schema = Schema.model_validate({"encodings": section.train.fit(rows)})
    return rows, fit_transforms(section.transforms, schema, _FirstRows(rows, schema.encodings))


class _FirstRows(Dataset):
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


def _read(
    section: DataSection, name: str, seed: int, positions: Mapping[str, Position]
) -> dict[str, Rows]:
    """The rows of the source ``name``; of the training source, each part that it is split into."""
    source = section.splits[name]
    assert isinstance(source, Source)
    if name != "train":
        source = source.following(section.train)
        return {name: source.arrange(read_rows(source), seed)}
    rest = read_rows(source)
    total, parts, problems = len(rest), {}, Problems()
    # The test rows go first: they are the latest in time, and do not depend on the validation's.
    for part, holdout in (("test", section.test), ("validation", section.validation)):
        if isinstance(holdout, Holdout):
            with problems.gather(positions.get(part, rest.origin), f"data.{part}"):
                held = holdout.choose(rest, total, seed, part)
                parts[part] = rest.where(held)
                rest = rest.where(~held)
    problems.check()
    return {part: source.arrange(rows, seed) for part, rows in {"train": rest, **parts}.items()}
