"""From the numbers that a traced model returns to its loss and metric nodes."""

import math
from collections import defaultdict
from collections.abc import Sequence

from singax import layers
from singax.base.errors import InputError
from singax.eager.layers.layer_calls import LayerCall
from singax.eager.trace.capture import Step, Symbol
from singax.eager.trace.rules import Rules


def terms_of(total: Symbol) -> dict[Step, float]:
    """A total as a weighted sum of losses, metrics, and sums or means of whole tensors."""
    terms, waiting = defaultdict[Step, float](float), [(total, 1.0)]
    while waiting:
        symbol, weight = waiting.pop()
        step = symbol.step
        assert step
        parts = [x for x in step.operands if isinstance(x, Symbol)]
        if all(x.kind != "total" for x in parts):
            terms[step] += weight
        elif (factors := _factors(step)) and all(x.kind == "total" for x in parts):
            waiting += [(x, weight * factor) for x, factor in zip(parts, factors, strict=True)][
                ::-1
            ]
        else:
            raise InputError(
                f"{step.operation.name} cannot be traced here: it takes a sum over the batch",
                step.position,
                hint="a graph's objective is a weighted sum of losses; weight_decay is the updater's",
            )
    return terms


def _factors(step: Step) -> Sequence[float] | None:
    """What a step multiplies each of its symbols by, if it only adds them up."""
    if isinstance(step.operation, LayerCall):
        return None
    name, numbers = step.operation.name, [x for x in step.operands if not isinstance(x, Symbol)]
    if name in ("clone", "reshape", "sum", "average"):
        return [1]
    if not numbers:
        return {"add": [1, 1], "subtract": [1, -1]}.get(name)
    if name == "add" and numbers == [0]:  # as Python's sum() starts
        return [1]
    if name == "divide" and isinstance(step.operands[0], Symbol) and numbers[0]:
        return [1 / numbers[0]]
    return numbers if name == "multiply" else None


def add_term(rules: Rules, step: Step, weight: float, *, trains: bool, stem: str | None) -> None:
    """The node of one term. One that the model returns beside its objective is only reported."""
    operation, x = step.operation, step.operands[0]
    if isinstance(operation, LayerCall):
        layer = operation.layer
        if isinstance(layer, layers.Loss) and weight >= 0:
            layer = layer.model_copy(update={"weight": layer.weight * weight * trains})
        elif weight != 1:
            raise InputError("a metric has no weight, and that of a loss cannot be negative")
        rules.layer_node(step, operation, layer, stem=stem)
        return
    values = rules.edge(x)
    if weight < 0:
        values = rules.add(layers.Power(scale=-1), [values])
    # A sum divided by the example's rows is a mean over rows, whatever the batch size.
    scale = abs(weight) * (rules.rows if operation.name == "sum" else 1)
    loss = layers.MeanLoss(
        average_over="rows" if operation.name == "sum" else "counted",
        scale=1 if math.isclose(scale, 1) or not scale else scale,
        weight=trains and scale > 0,
    )
    rules.add(loss, [values], stem=stem)


def is_loss(step: Step) -> bool:
    call = step.operation
    return not isinstance(call, LayerCall) or isinstance(call.layer, layers.Loss)
