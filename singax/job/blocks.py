"""The ``blocks`` section of a job: reusable lists of layers with ``$name`` arguments."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.job.document import Table
from singax.layers import LAYERS

_ARGUMENT = re.compile(r"\$(\w+)")


@dataclass(frozen=True)
class Block:
    """A reusable list of layers with arguments, which a net uses like a single layer.

    ``args`` maps each argument to its default, or to None if it is required.
    """

    args: Mapping[str, Any]
    layers: list[Any]

    def filled(self, given: Table) -> list[Any]:
        """The block's layers, with each ``$name`` replaced by its ``given`` value or its default."""
        for key in given:
            if key not in self.args:
                raise InputError(f'it has no argument "{key}"', hint=suggest(key, self.args))
        values = {**self.args, **given}
        if missing := [key for key, value in values.items() if value is None]:
            raise InputError(f'the argument "{missing[0]}" is missing')
        return [_substituted(layer, values, given) for layer in self.layers]


def read_blocks(section: Any, reserved: set[str], problems: Problems) -> dict[str, Block | None]:
    """Parse the ``blocks`` section into blocks by name, with None for an invalid one.

    ``reserved`` holds the keys that an argument may not be named after.
    """
    blocks: dict[str, Block | None] = dict.fromkeys(section)
    for name, definition in section.items():
        with problems.gather(section.at(name), f'block "{name}"'):
            blocks[name] = _block(definition, reserved)
            if name in LAYERS:
                problems.add(f'block "{name}": a layer type has the same name', section.at(name))
    return blocks


def _block(definition: Any, reserved: set[str]) -> Block:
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
    used = _arguments_in(layers)
    if clashing := args.keys() & reserved:
        name = min(clashing)
        raise InputError(f'an argument cannot be called "{name}", which every layer has as a key')
    if undeclared := used - args.keys():
        name = min(undeclared)
        raise InputError(f"${name} is not among its args", hint=suggest(name, args))
    if unused := args.keys() - used:
        name = min(unused)
        raise InputError(
            f'the argument "{name}" is never used', hint=f"write ${name} where it goes"
        )
    return Block(args, layers)


def _argument(value: Any) -> str | None:
    match = _ARGUMENT.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None


def _arguments_in(value: Any) -> set[str]:
    if isinstance(value, dict | list):
        return set().union(
            *map(_arguments_in, value.values() if isinstance(value, dict) else value)
        )
    return set(filter(None, [_argument(value)]))


def _substituted(value: Any, values: Mapping[str, Any], given: Table) -> Any:
    """A copy of a block's ``value`` with the arguments substituted, keeping line numbers."""
    if isinstance(value, list):
        return [_substituted(item, values, given) for item in value]
    if not isinstance(value, Table):
        name = _argument(value)
        return values[name] if name else value
    table = Table(value.position)
    for key, item in value.items():
        # A wrong value is reported where it was written, which is where the block is used.
        name = _argument(item)
        at = given.at(name) if name and name in given else value.at(key)
        table.put(key, _substituted(item, values, given), at)
    return table
