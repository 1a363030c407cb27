"""Loading a model's weights into the arrays of its layers, with an account of every stored one."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import note
from singax.base.units import show_some
from singax.pretrained import sentence
from singax.pretrained.hub import Repository
from singax.pretrained.model import Model
from singax.pretrained.names import Row
from singax.pretrained.weights import Weights

_TABLE, _OUTPUT = "tokens.weight", "logits.weight"


def load_arrays(
    repository: Repository,
    model: Model,
    shapes: Mapping[str, tuple[int, ...]],
    fresh: Collection[str] = (),
    *,
    quiet: bool = False,
) -> dict[str, np.ndarray]:
    """Read the arrays of a model's layers as float32, by the names that `Model.entries` gives them.

    An array of the body, or of the model's own head, must be in the file. Those of another head
    are left out if it lacks them, and so is any name that is not in the model's table.

    Args:
        shapes: The shape of each array.
        fresh: Those among them that are not to be loaded.
        quiet: Do not report the arrays that are left untrained or unused.
    """
    file = _File(repository, model)
    found = {name: row for name in shapes if (row := model.row(name))}
    stored = {name: file.names(row) for name, (row, _) in found.items()}
    if _TABLE in stored and (copies := file.tied_copies()):
        stored[_TABLE] += copies
        if model.head.endswith("_lm"):
            file.check_tied(stored[_TABLE][0], copies[0])
    absent = [name for name in found if not stored[name] and name not in fresh]
    own = model.head != "base" and model.architecture in (model.family.architectures or ())
    if missing := [found[name][0].theirs for name in absent if own or found[name][1]]:
        hint = "the weights are incomplete, or config.json describes another model"
        raise InputError(f"the weights of {repository} lack {_some(missing)}", hint=hint)
    unused = file.unused({name for names in stored.values() for name in names})
    arrays = {
        name: file.read(found[name][0], names[0], shapes[name])
        for name, names in stored.items()
        if names and name not in fresh
    }
    if absent and not quiet:
        note(f"{repository} has no weights for {_some(absent)}, which start untrained")
    if unused and not quiet:
        note(f"{len(unused)} arrays of {repository} are for layers not in use: {_some(unused)}")
    return arrays


class _File:
    """A model's stored arrays, found with or without the prefix of its body."""

    def __init__(self, repository: Repository, model: Model) -> None:
        folders = sentence.dense_folders(model.files).values() if model.embeds_sentences else ()
        self._repository, self._model = repository, model
        self._weights = Weights(repository, folders)

    def _bare(self, name: str) -> str:
        return name.removeprefix(self._model.family.prefix)

    def names(self, row: Row) -> list[str]:
        """The names under which a row's array is stored. The first is the one to read."""
        spellings = filter(None, (row.untied, row.theirs, *row.aliases))
        known = (name for each in spellings for name in (each, self._bare(each)))
        return [name for name in dict.fromkeys(known) if name in self._weights.shapes]

    def tied_copies(self) -> list[str]:
        """The output layer's weight, where it is the table of tokens under another name."""
        family = self._model.family
        heads = [family.heads[kind] for kind in ("causal_lm", "masked_lm") if kind in family.heads]
        rows = [row for head in heads for row in head.names if row.ours == _OUTPUT]
        tied = getattr(family, "tie_word_embeddings", False)
        return [name for row in rows if tied for name in self.names(row)]

    def unused(self, used: Collection[str]) -> list[str]:
        """The stored weights outside ``used``. Refuses any that are inside the body."""
        family = self._model.family
        left = [name for name in self._weights.shapes if name not in used]
        left = [name for name in left if not re.fullmatch(family.buffers, self._bare(name))]
        known = (name for row in family.names for name in (row.theirs, *row.aliases))
        modules = {name.partition(".")[0] for name in known}
        if inside := [name for name in left if self._bare(name).partition(".")[0] in modules]:
            raise InputError(
                f"the weights of {self._repository} have {_some(inside)}, "
                "for which its config.json has no place",
                hint="config.json describes another model, such as one with fewer layers",
            )
        return left

    def check_tied(self, table: str, output: str) -> None:
        """Refuse a file whose output layer differs from the table that it is said to share."""
        if not np.array_equal(self._weights.read(table), self._weights.read(output), True):
            raise InputError(
                f'"{output}" differs from "{table}", and tie_word_embeddings says that they are one',
                self._weights.position(output),
                hint="to use both, set tie_word_embeddings to false in config.json",
            )

    def read(self, row: Row, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Read one of the layers' arrays from the stored array ``name``."""
        if self._bare(name) in map(self._bare, row.aliases):
            row = replace(row, part=(0, 1))
        expected = row.stored_shape(shape)
        at, found = self._weights.position(name), self._weights.shapes[name]
        stored = self._weights.read(name)
        if found != expected:
            cause = f'"{name}" is {list(found)}, and the layer needs {list(expected)}'
            hint = f"check config.json; to train {row.ours} anew, list it in init_from.fresh"
            raise InputError(cause, at, hint=hint)
        array = np.ascontiguousarray(row.load(stored), np.float32)
        if not np.isfinite(array).all():
            raise InputError(f'"{name}" holds values that are not finite numbers', at)
        return array


def _some(names: Iterable[str]) -> str:
    return show_some(list(dict.fromkeys(names)))
