"""Translating the scalars that a traced model returns into loss and metric nodes."""

import math
from collections import defaultdict
from collections.abc import Sequence

from singax.base.errors import InputError
from singax.eager.layers.layer_calls import LayerCall
from singax.eager.trace.capture import Step, Symbol
from singax.eager.trace.rules import Translator
from singax.layers import Loss, MeanLoss, Power


def terms_of(total: Symbol) -> dict[Step, float]:
    """Decompose a scalar into a weighted sum of losses, metrics, and sums or means of tensors."""
    terms, waiting = defaultdict[Step, float](float), [(total, 1.0)]
    while waiting:
        symbol, weight = waiting.pop()
        step = symbol.step
        assert step
        parts = [x for x in step.operands if isinstance(x, Symbol)]
        if all(x.kind != "reduced" for x in parts):
            terms[step] += weight
        elif (factors := _factors(step)) and all(x.kind == "reduced" for x in parts):
            weighted = [(x, weight * factor) for x, factor in zip(parts, factors, strict=True)]
            waiting.extend(reversed(weighted))
        else:
            raise InputError(
                f"{step.operation.name} cannot be traced here: it takes a sum over the batch",
                step.position,
                hint="a graph's objective is a weighted sum of losses; weight_decay is the updater's",
            )
    return terms


def _factors(step: Step) -> Sequence[float] | None:
    """The coefficient of each symbol in a step that is linear in them; None for other steps."""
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


def add_term(
    translator: Translator, step: Step, weight: float, *, trains: bool, name_hint: str | None
) -> None:
    """Add the loss or metric node for one term of a returned scalar.

    Args:
        trains: Whether the term is part of the objective. If not, it is only reported.
    """
    operation, x = step.operation, step.operands[0]
    if isinstance(operation, LayerCall):
        layer = operation.layer
        if isinstance(layer, Loss) and weight >= 0:
            layer = layer.model_copy(update={"weight": layer.weight * weight if trains else 0.0})
        elif weight != 1:
            raise InputError("a metric has no weight, and that of a loss cannot be negative")
        translator.layer_node(step, operation, layer, name_hint=name_hint)
        return
    values = translator.edge(x)
    if weight < 0:
        values = translator.add(Power(scale=-1), [values])
    # A sum divided by the example's rows is a mean over rows, whatever the batch size.
    scale = abs(weight) * (translator.rows if operation.name == "sum" else 1)
    loss = MeanLoss(
        average_over="rows" if operation.name == "sum" else "counted",
        scale=1 if math.isclose(scale, 1) or not scale else scale,
        weight=1.0 if trains and scale > 0 else 0.0,
    )
    translator.add(loss, [values], name_hint=name_hint)


def is_loss(step: Step) -> bool:
    """Whether a term of a returned scalar can be trained on, unlike a metric."""
    call = step.operation
    return not isinstance(call, LayerCall) or isinstance(call.layer, Loss)
