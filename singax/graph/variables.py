"""The tables of a net's parameters and state over all phases, with tied weights counted once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import jax

from singax.base.errors import InputError, Problems, suggest
from singax.graph.node import Node
from singax.graph.shapes import Signature
from singax.layers import Initializer, State
from singax.layers.lora import is_adapter
from singax.layers.shapes import show

MAIN_UPDATER = "updater"


@dataclass(frozen=True)
class Parameter:
    """The shape, initializer and training settings of one of a net's parameters."""

    shape: tuple[int, ...]
    init: Initializer
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    frozen: bool = False
    owner: Node | None = field(default=None, compare=False, repr=False)
    adapter: bool = False
    """Whether it is one of the two matrices of a LoRA adapter."""
    updater: str = MAIN_UPDATER
    """The job's key for the updater that trains it: the main one, or a rule such as ``params.0``."""
    ruled_by: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """For each setting that one of the job's ``params`` rules gave it, that rule's key."""


def gather_parameters(
    layers: Iterable[tuple[Node, Signature]], problems: Problems, *, complete: bool = True
) -> dict[str, Parameter]:
    """Build the table of a net's parameters by stored name, and check its weight tying.

    Pass ``complete=False`` if invalid layers were left out of ``layers``, so that a tie to one of
    them is not reported as a second mistake.
    """
    layers = list(layers)
    table: dict[str, Parameter] = {}
    for node, signature in layers:
        with problems.gather(node.position, node.subject):
            _add_own(node, signature, table)
    for node, signature in layers:
        with problems.gather(node.position, node.subject):
            _check_shared(node, signature, table, complete)
    return table


def gather_state(layers: Iterable[tuple[Node, Signature]]) -> dict[str, State]:
    """Build the table of a net's running statistics and recurrent state, by stored name."""
    return {
        node.state_name(name, state): state
        for node, signature in layers
        for name, state in signature.state.items()
    }


def _add_own(node: Node, signature: Signature, table: dict[str, Parameter]) -> None:
    """Add to ``table`` the parameters that a node owns, with the job's settings applied."""
    if unknown := node.params.keys() - signature.parameters.keys():
        name = min(unknown)
        raise InputError(f'it has no parameter "{name}"', hint=suggest(name, signature.parameters))
    for name, param in signature.parameters.items():
        options = node.options(name)
        if options.share:
            continue
        if node.share:
            hint = f'give the settings on "{node.share}"'
            raise InputError(f'its {name} is that of "{node.share}", settings included', hint=hint)
        adapter = node.lora is not None and is_adapter(name)
        frozen = options.frozen or (node.frozen and not adapter)
        init = options.init or param.init
        rates = options.lr_mult, options.decay_mult
        own = Parameter(param.shape, init, *rates, frozen, node, adapter)
        # The training phase comes first, so its settings hold for a layer of that name in another.
        first = table.setdefault(node.stored_name(name), own)
        if first is own and options.init:
            check_initializer(init, param.shape)
        if first.shape != own.shape:
            raise InputError(
                f"its {name} is {show(own.shape)} in one phase and {show(first.shape)} in another",
                hint="layers of one name share their parameters; rename one, or match their sizes",
            )
        if name in node.params and first != own:
            raise InputError(f"the settings of its {name} differ from those in another phase")


def check_initializer(init: Initializer, shape: tuple[int, ...]) -> None:
    """Raise `InputError` if an initializer cannot fill this shape. Nothing is drawn."""
    jax.eval_shape(lambda: init(jax.random.key(0), shape))


def _check_shared(
    node: Node, signature: Signature, table: dict[str, Parameter], complete: bool
) -> None:
    """Check that a node's tied parameters exist, and match in shape and in being frozen."""
    for name, param in signature.parameters.items():
        options = node.options(name)
        if not options.share or (options.share not in table and not complete):
            continue
        if options.share not in table:
            raise InputError(
                f'its {name} shares "{options.share}", which no layer owns',
                hint=suggest(options.share, table),
            )
        owned = table[options.share]
        swapped = (*owned.shape[:-2], *owned.shape[-2:][::-1])
        if param.shape != (swapped if options.transpose else owned.shape):
            raise InputError(
                f"its {name} is {show(param.shape)}, and {options.share} is {show(owned.shape)}",
                hint="add transpose: true" if param.shape == swapped else None,
            )
        if options.transpose and len(owned.shape) < 2:
            raise InputError(f"{options.share} has one axis, so it cannot be transposed")
        statistics = node.share and any(not state.carry for state in signature.state.values())
        if statistics and owned.owner and owned.owner.frozen and not node.frozen:
            raise InputError(
                f'it would move the statistics of the frozen "{node.share}"', hint="freeze it too"
            )
        if owned.adapter and not node.share:
            raise InputError(f"{options.share} is an adapter, which only a whole layer can share")
        if node.frozen and not (owned.frozen or owned.adapter):
            raise InputError(f"it is frozen, and {options.share} is not", hint="freeze that too")
