"""The sizes that a job can take from its data, as ``$data.vocab`` or ``$data.classes``."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from singax.base.errors import InputError, suggest
from singax.data import Data, DataSection
from singax.data.encodings.base import PADDING, Field
from singax.data.encodings.features import standard_deviations
from singax.data.encodings.masks import VOID, Masks
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.kinds.category import MAX_ONE_HOT
from singax.data.kinds.fields import table_fields
from singax.data.schema import is_channels_first
from singax.data.sources.synthetic import Declared, Random
from singax.data.sources.text import Tokens
from singax.data.text.token_ids import TokenIds
from singax.job.variables.scope import UnreadableData


def _vocab(data: Data) -> int:
    """The size of the vocabulary, or for bare token ids the largest in any split plus one."""
    if vocabulary := data.schema.vocabulary:
        return vocabulary.size
    name, field = data.schema.input_name, _input(data)
    if field.classes:
        return len(field.classes)
    if field.dtype.kind != "i":
        raise InputError(f"{name} holds no tokens, so the data has no vocabulary")
    names = (name, "y") if _predicts_next_token(data) else (name,)
    return _count(max(int(values.max()) for each in names for values in _chunks(data, each)))


def _classes(data: Data) -> int:
    """The number of scores that a classifier needs: one for each class, or for each label."""
    schema, field = data.schema, _labels(data)
    encoding, summary = schema.encoding("y"), schema.summaries.get("y")
    if isinstance(encoding, Vocabulary | TokenIds) or _predicts_next_token(data):
        return _vocab(data)
    if field.classes:
        return len(field.classes)
    if isinstance(encoding, Masks):
        return max(_count(max(set(encoding.levels) - {VOID})), len(schema.class_names))
    vector = len(field.shape) == 1 and field.shape[0] > 1
    # A padded vector has a class for each token, even if there are only two classes.
    if vector and not field.padded and (field.role == "labels" or (summary and summary.is_one_hot)):
        return field.shape[0]
    labels = _class_numbers(data)
    if labels is None and vector and all(0 <= y.min() <= y.max() <= 1 for y in _chunks(data, "y")):
        return field.shape[0]  # soft labels
    if labels is None:
        hint = "for regression, the number of values to predict is $data.outputs"
        raise InputError("the labels are quantities, and not classes", hint=hint)
    if len(field.shape) > 1 and 1 < len(labels) < VOID / 2 and max(labels) == VOID:
        labels.remove(VOID)
    return max(_count(max(labels)), len(schema.class_names))


def _length(data: Data) -> int:
    """The number of tokens or time steps in a row."""
    shape = _input(data).shape
    if len(shape) not in (1, 2):
        raise InputError(f"a row is {list(shape)}, which is no sequence")
    return shape[0]


def _image_axis(axis: int) -> Callable[[Data], int]:
    def size(data: Data) -> int:
        shape = _input(data).shape
        if len(shape) != 3:
            raise InputError(f"a row is {list(shape)}, and an image is [height, width, channels]")
        first = is_channels_first(data.schema, data.schema.input_name)
        return (*shape[1:], shape[0])[axis] if first else shape[axis]

    return size


def _table_rows(name: str, kind: str) -> Callable[[Data], int]:
    def size(data: Data) -> int:
        if name not in (fields := table_fields(data.schema.encodings)):
            raise InputError(
                f'the data has no field "{name}"',
                detail=f"its fields are {', '.join(data.schema.fields)}",
                hint=f"a table has it if `columns` lists {kind}",
            )
        return fields[name].size

    return size


SIZES: dict[str, Callable[[Data], int]] = {
    "vocab": _vocab,
    "classes": _classes,
    "categories": _table_rows("categories", f"a category of more than {MAX_ONE_HOT} values"),
    "words": _table_rows("words", "a text"),
    "length": _length,
    "features": lambda data: math.prod(data.schema.fields.get("x", _input(data)).shape),
    "outputs": lambda data: math.prod(_labels(data).shape),
    "height": _image_axis(0),
    "width": _image_axis(1),
    "channels": _image_axis(2),
    "rows": lambda data: len(data.train),
}


def _size(name: str, data: Data, section: DataSection) -> int:
    """A size of opened data, corrected by what its sources know and their rows do not show."""
    source = section.train
    if isinstance(source, Random) and (
        stated := {"vocab": source.vocab, "classes": source.classes}.get(name)
    ):
        return stated
    size = SIZES[name](data)
    if name not in ("vocab", "classes"):
        return size
    if isinstance(source, Declared) and size == 1:
        raise InputError("the data is only declared, and has no values to count")
    files = [split for split in section.splits.values() if isinstance(split, Tokens)]
    return max([size, *map(_vocab_of_tail, files)])


def _vocab_of_tail(source: Tokens) -> int:
    """The largest id plus one among a file's last tokens, which may be too few for a row."""
    tokens = source.model_copy(update={"length": 1}).read().columns["y"]
    return int(tokens[np.arange(max(len(tokens) - source.length, 0), len(tokens))].max()) + 1


class DataSizes:
    """Gives a size of a job's data by name. It calls ``open_data`` when it is first asked."""

    def __init__(self, section: DataSection | None, open_data: Callable[[], Data]) -> None:
        self._section, self._open_data = section, open_data
        self._sizes: dict[str, int] = {}
        self._failure: InputError | None = None

    def __call__(self, name: str) -> int:
        if name not in SIZES:
            raise InputError(f'the data has no size "{name}"', hint=suggest(name, SIZES))
        if name not in self._sizes:
            data = self.data()
            assert self._section  # or opening it has failed
            self._sizes[name] = _size(name, data, self._section)
        return self._sizes[name]

    def data(self) -> Data:
        """The opened data. If it has mistakes, they are raised again without another try."""
        if self._failure is None:
            try:
                return self._open_data()
            except InputError as error:
                self._failure = UnreadableData.of(error.problems)
        raise self._failure


def _input(data: Data) -> Field:
    return data.schema.fields[data.schema.input_name]


def _labels(data: Data) -> Field:
    if "y" not in data.schema.fields:
        detail = f"its fields are {', '.join(data.schema.fields)}"
        raise InputError("the data has no labels, which are the field y", detail=detail)
    return data.schema.fields["y"]


def _predicts_next_token(data: Data) -> bool:
    """Whether y is the tokens of x moved on by one, as in a ``tokens`` file."""
    x, y = _input(data), data.schema.fields.get("y")
    if (
        y is None
        or x.dtype.kind != "i"
        or len(x.shape) != 1
        or (x.shape, x.dtype) != (y.shape, y.dtype)
    ):
        return False
    rows = data.train.take(np.arange(min(len(data.train), 64)))
    inputs, labels = rows[data.schema.input_name][:, 1:], rows["y"][:, :-1]
    return bool(((inputs == labels) | (labels == PADDING)).all())


def _class_numbers(data: Data) -> set[int] | None:
    """The distinct labels of all splits, or None if they are not whole numbers."""
    if standard_deviations(data.schema.encoding("y")):
        return None
    found: set[int] = set()
    for values in _chunks(data, "y"):
        if (values != np.rint(values)).any():
            return None
        found.update(map(int, np.unique(values)))
    return found


def _chunks(data: Data, field: str) -> Iterator[np.ndarray]:
    """A field's values in every split, since the held-out rows may have the largest."""
    for dataset in (data.train, data.validation, *data.tests.values()):
        if dataset is not None:
            yield from (values for _, values in dataset.chunks(field))


def _count(largest: int) -> int:
    if largest < 0:
        raise InputError("all the values are negative, where numbers from 0 are needed")
    return largest + 1
