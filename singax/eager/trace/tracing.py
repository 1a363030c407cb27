"""`trace`: run an eager model in training and in evaluation, and merge both into one graph."""

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems
from singax.eager import mode
from singax.eager.layers.modules import named_members
from singax.eager.layers.registered import RegisteredLayer
from singax.eager.tensor import Tensor
from singax.eager.tensor_base import TensorBase
from singax.eager.trace.builder import GraphBuilder, SharedState
from singax.eager.trace.capture import Capture, Step, Symbol
from singax.eager.trace.objective import add_term, is_loss, terms_of
from singax.eager.trace.rules import Translator
from singax.eager.trace.traced import Traced
from singax.graph import Graph, Node
from singax.layers import Dense, Dropout
from singax.layers.layer import PHASES


@dataclass(frozen=True)
class _CapturedCall:
    """The record of one call of a model: its steps, inputs, outputs and the tensors it created."""

    steps: Mapping[Step, list[Symbol]]
    fields: Mapping[Symbol, str]
    returned: list[Symbol]
    created: Container[TensorBase]


def trace(model: Any, example: Any) -> Traced:
    """Trace an eager model into a graph, with a copy of its current weights.

    The model runs on tensors without values, once in training and once in evaluation.

    Args:
        model: A function of tensors, a layer, or an object with a ``forward`` method. It returns
            tensors; the first loss among them, if there is one, is the objective.
        example: A batch as a tensor or array, which becomes the data field ``x``; a pair, for ``x``
            and ``y``; or a dictionary by field, in the order of the model's arguments.

    Raises:
        InputError: With the line of each operation that no layer does, or of control flow that
            depends on the data.
    """
    function = model if callable(model) else getattr(model, "forward", None)
    if function is None:
        raise InputError(f"trace takes a function or a layer, not {type(model).__name__}")
    examples = _by_field(example)
    _check_arguments(function, examples)
    calls = [_capture_call(function, examples, training) for training in (True, False)]
    _check_parameters_persist(calls)
    shared, problems = SharedState(_name_hints(model), {*examples, "y"}), Problems()
    (train, _), (test, outputs) = [_translate(call, shared, problems) for call in calls]
    problems.check()
    nodes = _fold_flatten_transposes(_merge_phases(train, test), outputs, shared)
    params = {k: v for k, v in shared.weights.items() if k not in shared.statistics}
    state = {k: v for k, v in shared.weights.items() if k in shared.statistics}
    fields = {name: tensor.shape[1:] for name, tensor in examples.items()}
    return Traced(Graph(tuple(nodes)), params, state, fields, outputs)


def _by_field(example: Any) -> dict[str, Tensor]:
    """Turn the example batch into tensors by field name, and check that they have equal rows."""
    if not isinstance(example, Mapping):
        given = example if isinstance(example, list | tuple) else [example]
        if len(given) > 2:
            hint = 'name them, as in {"left": a, "right": b, "y": labels}'
            raise InputError(f"the example has {len(given)} inputs, not x and y alone", hint=hint)
        example = dict(zip("xy", given, strict=False))
    tensors = {k: x if isinstance(x, Tensor) else Tensor(data=x) for k, x in example.items()}
    if len(rows := {x.shape[:1] for x in tensors.values()}) != 1 or rows & {(), (0,)}:
        shapes = " and ".join(f"{name} is {x._value}" for name, x in tensors.items())
        raise InputError("the example should be one batch, with its rows on axis 0", detail=shapes)
    return tensors


def _check_arguments(function: Callable[..., Any], examples: Mapping[str, Tensor]) -> None:
    try:
        inspect.signature(function).bind(*examples)
    except TypeError as error:
        raise InputError(f"the model cannot take {' and '.join(examples)}: {error}") from None


def _check_parameters_persist(calls: Sequence[_CapturedCall]) -> None:
    """Refuse a model that creates parameters in every call: each phase would get its own set."""
    first, second = (
        [step.position for step in call.steps if any(_is_new(x, call) for x in step.operands)]
        for call in calls
    )
    for position in second:
        if position in first:
            hint = "make its layers and parameters once, outside the call"
            raise InputError("the model makes new parameters in each call", position, hint=hint)


def _is_new(x: Any, call: _CapturedCall) -> bool:
    tensor = getattr(x, "tensor", None)
    return tensor is not None and tensor.stores_grad and tensor in call.created


def _capture_call(
    function: Callable[..., Any], examples: Mapping[str, Tensor], training: bool
) -> _CapturedCall:
    capture = Capture()
    with mode.override(training, capture):
        inputs = [Tensor._from_value(capture.field(x), x.device) for x in examples.values()]
        fields = dict(zip(map(capture.symbol, inputs), examples, strict=True))
        result = function(*inputs)
    given = list(result.values()) if isinstance(result, Mapping) else result
    tensors = list(given) if isinstance(given, list | tuple) else [given]
    if not tensors or not all(isinstance(y, Tensor) for y in tensors):
        raise InputError(f"the model should return tensors, not {result!r:.60}")
    returned = list(map(capture.symbol, tensors))
    if any(y.kind == "unbatched" or y in fields for y in returned):
        raise InputError("the model returns a tensor that it did not compute from the example")
    return _CapturedCall(capture.results, fields, returned, capture.tensors)


def _name_hints(model: Any) -> dict[TensorBase, str]:
    """Name the layer of each parameter after the variable or attribute that holds it."""
    holder = getattr(model, "__self__", model)
    if isinstance(holder, RegisteredLayer):
        holder = {holder._call.name: holder}
    elif inspect.isfunction(holder):
        found = inspect.getclosurevars(holder)
        holder = {**found.globals, **found.nonlocals}
    name_hints: dict[TensorBase, str] = {}
    for path, member in named_members(holder):
        if isinstance(member, RegisteredLayer):
            for tensor in member.get_states().values():
                name_hints.setdefault(tensor, path.replace(".", "/"))
        elif isinstance(member, Tensor):
            name_hints.setdefault(member, path.replace(".", "/"))
    return name_hints


def _translate(
    call: _CapturedCall, shared: SharedState, problems: Problems
) -> tuple[list[Node], dict[str, tuple[int, ...]]]:
    """Translate the steps that a call's results depend on into nodes.

    Returns:
        The nodes, and the row shape of each batched result by its edge.
    """
    readers, live = Counter(call.returned), []
    for step, results in reversed(list(call.steps.items())):
        if any(readers[y] for y in results):
            live.append(step)
            readers.update(x for x in step.operands if isinstance(x, Symbol))
    translator = Translator(GraphBuilder(shared), call.fields, call.steps, readers)
    for step in reversed(live):
        if call.steps[step][0].kind == "batched":
            with _reporting_at(step, translator, problems):
                translator.translate(step)
            for y in call.steps[step]:  # A placeholder after an error, to find later ones too.
                translator.edges.setdefault(y, "?")
    with problems.gather():
        _add_objective([y for y in call.returned if y.kind == "reduced"], translator, problems)
    outputs = {translator.edges[y]: y.shape[1:] for y in call.returned if y.kind == "batched"}
    return list(translator.builder.nodes.values()), outputs


def _add_objective(scalars: Sequence[Symbol], translator: Translator, problems: Problems) -> None:
    """Add the nodes of the returned scalars. The first that has a loss is the objective."""
    done: set[Step] = set()
    for terms in map(terms_of, scalars):
        trains = not any(map(is_loss, done))
        for step, weight in terms.items():
            alone = trains and len(terms) == 1 and is_loss(step)
            name = "loss" if alone else None
            if step not in done:
                with _reporting_at(step, translator, problems):
                    add_term(translator, step, weight, trains=trains, name_hint=name)
            done.add(step)


@contextmanager
def _reporting_at(step: Step, translator: Translator, problems: Problems) -> Iterator[None]:
    """Attribute the nodes and errors of a ``with`` block to the user's line that ran ``step``."""
    translator.builder.position = step.position
    with problems.gather(step.position, f"{step.operation.name} cannot be traced here"):
        yield


def _merge_phases(train: list[Node], test: list[Node]) -> list[Node]:
    """Merge the nodes of training and evaluation. A node that differs gets its ``phases``."""
    others, nodes = {node.name: node for node in test}, []
    for node in train:
        other = others.pop(node.name, None)
        nodes.append(node if other == node else replace(node, phases=PHASES[:1]))
        if other and other != node:
            nodes.append(replace(other, phases=PHASES[1:]))
    return nodes + [replace(node, phases=PHASES[1:]) for node in others.values()]


def _fold_flatten_transposes(
    nodes: list[Node], outputs: Container[str], shared: SharedState
) -> list[Node]:
    """Flatten images channels-last, and permute the following dense weights to match.

    That saves transposing every batch to channels-first just to flatten it.
    """
    counts = Counter(node.name for node in nodes)
    tied = {given.share for node in nodes for given in node.params.values()}

    def weights_after(name: str) -> list[str] | None:
        """The dense weights that read a node; None if anything else needs its feature order."""
        found = []
        for node in (node for node in nodes if name in node.inputs):
            weight = f"{node.name}.weight"
            if type(node.layer) is Dropout and (more := weights_after(node.name)):
                found += more
            elif type(node.layer) is Dense and weight in shared.weights.keys() - tied:
                found.append(weight)
            else:
                return None
            if counts[node.name] > 1:
                return None
        return None if name in outputs or counts[name] > 1 else found

    changed = {name: weights for name in shared.images if (weights := weights_after(name))}
    for name, weights in changed.items():
        for weight in weights:
            old = shared.weights[weight]
            moved = np.moveaxis(old.reshape(*shared.images[name][1:], -1), 0, -2)
            shared.weights[weight] = moved.reshape(old.shape)
    return [replace(n, channels="first") if n.name in changed else n for n in nodes]
