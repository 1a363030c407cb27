"""What a model makes: an autoencoder's or RBM's reconstructions, and a language model's text."""

import math

import jax.numpy as jnp
import numpy as np

from singax.compiler.runtime import managed_runtime
from singax.data.encodings.vocabulary import UNKNOWN
from singax.graph import Node
from singax.inference import Run
from singax.layers import Loss, Rbm
from singax.report import rows as show
from singax.report.markup import Content, Markup, note, section, table, tag
from singax.report.predictions import Sample, row_shape

_RECONSTRUCTIONS = 9
_TEMPERATURES = (0.5, 1.0)
_PROMPT_TOKENS, _SAMPLE_TOKENS = 16, 240


def rebuilder(run: Run) -> Node | None:
    """The top RBM, or else the loss that compares an output with the input, or with its like."""
    name, wired = run.schema.input_name, run.net.phases["test"]
    if machines := [node for node in wired if isinstance(node.layer, Rbm)]:
        return machines[-1]
    size = math.prod(row_shape(run, name))
    for node in (*wired, *run.net.phases["train"]):
        if isinstance(node.layer, Loss) and len(node.inputs) == 2:
            shapes = [row_shape(run, edge) for edge in node.inputs]
            target = node.inputs[1]
            twin = (
                shapes[1] == row_shape(run, name)
                and len(shapes[1]) == 3
                and target in run.net.fields
            )
            if all(math.prod(shape) == size > 1 for shape in shapes) and (
                twin or _derives_from(run, target, name)
            ):
                return node
    return None


def _derives_from(run: Run, edge: str, field: str) -> bool:
    if edge in run.net.fields:
        return edge == field
    return run.net.optimized_graph("test", [edge]).fields == (field,)


@managed_runtime()
def reconstructions(sample: Sample, node: Node) -> Markup:
    sample, schema = sample.at_most(_RECONSTRUCTIONS), sample.run.schema
    field = schema.input_name
    if isinstance(node.layer, Loss):
        made = np.asarray(node.layer.readout(jnp.asarray(sample.edge(node.inputs[0]))))
        target = node.inputs[1]
    else:
        made, target = _down_the_stack(sample, node)
    versions = {"original": sample.edge(target), "reconstruction": made}
    if target != field and target in schema.fields:
        versions = {"input": sample.edge(field), "target": versions["original"], "output": made}
    shape, count = schema.fields[field].shape, len(made)
    places = show.places(sample.dataset, np.arange(count))
    stacked = np.stack([values.reshape(count, -1) for values in versions.values()], 1)
    stacked = stacked.reshape(count * len(versions), -1)
    fits, encoding = stacked.shape[1] == math.prod(shape), schema.encoding(field)
    images = show.as_images(stacked.reshape(-1, *shape), encoding) if fits else None
    if images is None:
        values = schema.restore(field, stacked) if fits else stacked
        columns = show.numbered(values, field, encoding.headings if fits else ())
        labels = [[place, name] for place in places for name in versions]
        cells = zip(labels, zip(*columns.values(), strict=True), strict=True)
        shown = table(
            ["row", "", *columns], ([*a, *b] for a, b in cells), range(2, 2 + len(columns))
        )
        return section("Reconstructions", note(f"Of {sample}."), shown)
    images = images.reshape(count, len(versions), *images.shape[1:])
    limits, items = show.grey_range(images[:, -2]), list[tuple[Content, Content]]()
    for place, column in zip(places, images, strict=True):
        pairs = zip(versions, column, strict=True)
        pictures = [show.picture(image, *limits, f"{place}: {name}") for name, image in pairs]
        items.append((pictures, tag("small", place[-60:])))
    told = note(f"Of {sample}. From the top: {', '.join(versions)}.")
    return section("Reconstructions", told, show.gallery(items))


def _down_the_stack(sample: Sample, top: Node) -> tuple[np.ndarray, str]:
    """The top RBM's reconstruction, passed down through those below; and the lowest one's input."""
    run, node = sample.run, top
    made, by_name = sample.edge(f"{top.name}:1"), run.net.phases["test"].by_name
    while (below := by_name.get(node.inputs[0])) and isinstance(below.layer, Rbm):
        params = {name: run.params[below.stored_name(name)] for name in ("weight", "visible_bias")}
        if below.options("weight").transpose:
            params["weight"] = params["weight"].T
        made, node = np.asarray(below.layer.down(params, jnp.asarray(made))), below
    return made, node.inputs[0]


def is_language_model(run: Run) -> bool:
    tokens = run.schema.vocabulary
    return tokens is not None and sum(e == tokens for e in run.schema.encodings.values()) > 1


def samples(run: Run, sample: Sample | None) -> Markup:
    """Continuations of the start of a row of text, or without data, of one token."""
    vocabulary, field = run.schema.vocabulary, run.schema.input_name
    assert vocabulary
    letters = (number for number, token in enumerate(vocabulary.tokens) if token.isalpha())
    start = np.array([next(letters, 0)])
    if sample:
        tokens = sample.dataset.take(np.arange(1), [field])[field].ravel()
        known = tokens[vocabulary.restore(tokens) != UNKNOWN]
        start = known[:_PROMPT_TOKENS] if len(known) else start
    prompt, parts = vocabulary.decode_text(start), []
    for temperature in _TEMPERATURES:
        text = run.generate(prompt, length=_SAMPLE_TOKENS, temperature=temperature)
        shown = tag("pre", tag("b", prompt), text.removeprefix(prompt))
        parts.append([note(f"At temperature {temperature}; the prompt is bold."), shown])
    return section("Samples", parts)
