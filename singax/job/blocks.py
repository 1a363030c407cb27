"""The ``blocks`` section of a job: reusable lists of layers with ``$name`` arguments."""

from dataclasses import dataclass
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.job.document import Table, from_python
from singax.job.variables.scope import Scope
from singax.layers import LAYERS

_INDEX = "repeat_index"
"""The name by which a block's layers read the number of their copy under ``repeat``."""


@dataclass(frozen=True)
class Block:
    """A reusable list of layers with arguments, which a net uses like a single layer.

    ``args`` maps each argument to its default, or to None if it is required. ``scope`` has the
    job's variables, which arguments of the same name hide.
    """

    args: Table
    layers: list[Any]
    scope: Scope

    def filled(self, given: Table, index: int) -> list[Any]:
        """The block's layers, with each ``$name`` replaced by its ``given`` value or its default."""
        for key in given:
            if key not in self.args:
                raise InputError(f'it has no argument "{key}"', hint=suggest(key, self.args))
        if missing := [key for key, value in {**self.args, **given}.items() if value is None]:
            raise InputError(f'the argument "{missing[0]}" is missing')
        scope = self._scope(given, index)
        return [scope.fill(layer, given.position) for layer in self.layers]

    def mentions(self) -> tuple[set[str], set[str]]:
        """The arguments that the block refers to, and the other names that it does."""
        scope = self._scope(Table(), 0)
        names = scope.mentions(self.layers, None)
        inner, outer = names & self.args.keys(), names - self.args.keys()
        for key, default in self.args.items():
            names, others = scope.mentions(default, self.args.at(key)), self.args.keys() - {key}
            inner |= names & others
            outer |= set(filter(self.scope.declares, names - others))
        return inner, outer - {_INDEX}

    def _scope(self, given: Table, index: int) -> Scope:
        copy = self.scope.within_block(from_python({_INDEX: index}), Table())
        return copy.within_block(self.args, given)


def read_blocks(
    section: Any, reserved: set[str], scope: Scope, problems: Problems
) -> dict[str, Block | None]:
    """Parse the ``blocks`` section into blocks by name, with None for an invalid one.

    ``reserved`` holds the keys that an argument may not be named after.
    """
    blocks: dict[str, Block | None] = dict.fromkeys(section)
    for name, definition in section.items():
        with problems.gather(section.at(name), f'block "{name}"'):
            blocks[name] = _checked(_block(definition, scope), reserved)
            if name in LAYERS:
                problems.add(f'block "{name}": a layer type has the same name', section.at(name))
    return blocks


def vars_in_blocks(section: Any, scope: Scope) -> set[str]:
    """The names, other than their own arguments, that the blocks of a ``blocks`` section refer to."""
    definitions = section.values() if isinstance(section, Table) else ()
    return {name for each in definitions for name in _block(each, scope).mentions()[1]}


def _block(definition: Any, scope: Scope) -> Block:
    if isinstance(definition, list):
        definition = {"layers": definition}
    if not isinstance(definition, dict):
        raise InputError("it should be a list of layers, or a mapping with args and layers")
    if unknown := definition.keys() - {"args", "layers"}:
        key = min(unknown)
        raise InputError(f'unknown key "{key}"', hint=suggest(key, ["args", "layers"]))
    args, layers = definition.get("args") or {}, definition.get("layers")
    if isinstance(args, list) and all(isinstance(name, str) for name in args):
        args = dict.fromkeys(args)
    if not isinstance(args, dict):
        raise InputError("args should be a list of names, or a mapping to their defaults")
    if not isinstance(layers, list) or not layers:
        raise InputError("layers should be a list of at least one layer")
    return Block(args if isinstance(args, Table) else from_python(args), layers, scope)


def _checked(block: Block, reserved: set[str]) -> Block:
    used, others = block.mentions()
    if clashing := block.args.keys() & reserved:
        name = min(clashing)
        raise InputError(f'an argument cannot be called "{name}", which every layer has as a key')
    if undeclared := [n for n in others if not (block.scope.declares(n) or n.startswith("data."))]:
        name, where = min(undeclared), "its args or the vars" if block.scope.names else "its args"
        hint = suggest(name, [*block.args, *block.scope.names, _INDEX])
        raise InputError(f"${name} is not among {where}", hint=hint)
    if unused := block.args.keys() - used:
        name = min(unused)
        raise InputError(
            f'the argument "{name}" is never used', hint=f"write ${name} where it goes"
        )
    return block
