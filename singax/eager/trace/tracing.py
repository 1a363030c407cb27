"""`trace`: run a model once for each phase, and join what it did into one graph."""

import inspect
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from singax import layers
from singax.base.errors import InputError, Problems
from singax.eager import mode
from singax.eager.layers.modules import members
from singax.eager.layers.registered import Registered
from singax.eager.tensor import Tensor
from singax.eager.tensor_base import Storage
from singax.eager.trace.builder import Builder, Shared
from singax.eager.trace.capture import Capture, Step, Symbol
from singax.eager.trace.objective import add_term, is_loss, terms_of
from singax.eager.trace.rules import Rules
from singax.eager.trace.traced import Traced
from singax.graph import Graph, Node
from singax.layers.layer import PHASES


@dataclass(frozen=True)
class _Run:
    steps: Mapping[Step, list[Symbol]]
    fields: Mapping[Symbol, str]
    returned: list[Symbol]
    made: Container[Storage]


def trace(model: Any, example: Any) -> Traced:
    """An eager model as a graph, with a copy of its present weights.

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
    runs = [_run(function, examples, training) for training in (True, False)]
    _check_parameters_last(runs)
    shared, problems = Shared(_stems(model), {*examples, "y"}), Problems()
    (train, _), (test, outputs) = [_translated(run, shared, problems) for run in runs]
    problems.check()
    nodes = _flattened_as_stored(_joined(train, test), outputs, shared)
    params = {k: v for k, v in shared.weights.items() if k not in shared.statistics}
    state = {k: v for k, v in shared.weights.items() if k in shared.statistics}
    fields = {name: tensor.shape[1:] for name, tensor in examples.items()}
    return Traced(Graph(tuple(nodes)), params, state, fields, outputs)


def _by_field(example: Any) -> dict[str, Tensor]:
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


def _check_parameters_last(runs: Sequence[_Run]) -> None:
    """Otherwise the training phase would train one set of them, and the others use another."""
    first, second = (
        [step.position for step in run.steps if any(_is_new(x, run) for x in step.operands)]
        for run in runs
    )
    for position in second:
        if position in first:
            hint = "make its layers and parameters once, outside the call"
            raise InputError("the model makes new parameters in each call", position, hint=hint)


def _is_new(x: Any, run: _Run) -> bool:
    tensor = getattr(x, "tensor", None)
    return tensor is not None and tensor.stores_grad and tensor in run.made


def _run(function: Callable[..., Any], examples: Mapping[str, Tensor], training: bool) -> _Run:
    capture = Capture()
    with mode.set_to(training, capture):
        inputs = [Tensor._holding(capture.field(x), x.device) for x in examples.values()]
        fields = dict(zip(map(capture.symbol, inputs), examples, strict=True))
        result = function(*inputs)
    given = list(result.values()) if isinstance(result, Mapping) else result
    tensors = list(given) if isinstance(given, list | tuple) else [given]
    if not tensors or not all(isinstance(y, Tensor) for y in tensors):
        raise InputError(f"the model should return tensors, not {result!r:.60}")
    returned = list(map(capture.symbol, tensors))
    if any(y.kind == "fixed" or y in fields for y in returned):
        raise InputError("the model returns a tensor that it did not compute from the example")
    return _Run(capture.results, fields, returned, capture.tensors)


def _stems(model: Any) -> dict[Storage, str]:
    """A name for the layer of each parameter: the variable or attribute that holds it."""
    holder = getattr(model, "__self__", model)
    if isinstance(holder, Registered):
        holder = {holder._call.name: holder}
    elif inspect.isfunction(holder):
        found = inspect.getclosurevars(holder)
        holder = {**found.globals, **found.nonlocals}
    stems: dict[Storage, str] = {}
    for path, member in members(holder):
        if isinstance(member, Registered):
            stems = dict.fromkeys(member.get_states().values(), path.replace(".", "/")) | stems
        elif isinstance(member, Tensor):
            stems.setdefault(member, path.replace(".", "/"))
    return stems


def _translated(
    run: _Run, shared: Shared, problems: Problems
) -> tuple[list[Node], dict[str, tuple[int, ...]]]:
    """The nodes of what the model returns, and the row shape of each result that has rows."""
    readers, live = Counter(run.returned), []
    for step, results in reversed(list(run.steps.items())):
        if any(readers[y] for y in results):
            live.append(step)
            readers.update(x for x in step.operands if isinstance(x, Symbol))
    rules = Rules(Builder(shared), run.fields, run.steps, readers)
    for step in reversed(live):
        if run.steps[step][0].kind == "rows":
            with _blaming(step, rules, problems):
                rules.translate(step)
            for y in run.steps[step]:  # after a mistake, so that the next can be found too
                rules.edges.setdefault(y, "?")
    with problems.gather():
        _add_totals([y for y in run.returned if y.kind == "total"], rules, problems)
    outputs = {rules.edges[y]: y.shape[1:] for y in run.returned if y.kind == "rows"}
    return list(rules.builder.nodes.values()), outputs


def _add_totals(totals: Sequence[Symbol], rules: Rules, problems: Problems) -> None:
    done: set[Step] = set()
    for terms in map(terms_of, totals):
        trains = not any(map(is_loss, done))
        for step, weight in terms.items():
            alone = trains and len(terms) == 1 and is_loss(step)
            if step not in done:
                with _blaming(step, rules, problems):
                    add_term(rules, step, weight, trains=trains, stem="loss" if alone else None)
            done.add(step)


@contextmanager
def _blaming(step: Step, rules: Rules, problems: Problems) -> Iterator[None]:
    rules.builder.position = step.position
    with problems.gather(step.position, f"{step.operation.name} cannot be traced here"):
        yield


def _joined(train: list[Node], test: list[Node]) -> list[Node]:
    """What differs between the phases exists in only some of them."""
    others, nodes = {node.name: node for node in test}, []
    for node in train:
        twin = others.pop(node.name, None)
        nodes.append(node if twin == node else replace(node, phases=PHASES[:1]))
        if twin and twin != node:
            nodes.append(replace(twin, phases=PHASES[1:]))
    return nodes + [replace(node, phases=PHASES[1:]) for node in others.values()]


def _flattened_as_stored(nodes: list[Node], outputs: Container[str], shared: Shared) -> list[Node]:
    """Reorder the rows of the dense layers after a flatten once, and not each batch's images."""
    counts = Counter(node.name for node in nodes)
    tied = {given.share for node in nodes for given in node.params.values()}

    def weights_after(name: str) -> list[str] | None:
        """None if anything else depends on the order of the features."""
        found = []
        for node in (node for node in nodes if name in node.inputs):
            weight = f"{node.name}.weight"
            if type(node.layer) is layers.Dropout and (more := weights_after(node.name)):
                found += more
            elif type(node.layer) is layers.Dense and weight in shared.weights.keys() - tied:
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
