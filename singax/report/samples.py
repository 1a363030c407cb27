"""Samples from generative models: reconstructions by autoencoders and RBMs, and generated text."""

import itertools
import math

import jax.numpy as jnp
import numpy as np

from singax.compiler.runtime import managed_runtime
from singax.data.encodings.vocabulary import UNKNOWN, Vocabulary
from singax.data.text.token_ids import TokenIds
from singax.graph import Node
from singax.inference import SavedModel
from singax.inference.generation import Generation, Sampler
from singax.layers import Loss, Rbm
from singax.report import row_display
from singax.report.eval_subset import EvalSubset, row_shape
from singax.report.markup import Markup, note, section, table, tag

_RECONSTRUCTIONS = 9
_TEMPERATURES = (0.5, 1.0)
_PROMPT_TOKENS, _SAMPLE_TOKENS = 16, 240


def reconstruction_layer(model: SavedModel) -> Node | None:
    """The layer that makes a net an autoencoder, or None if it is not one.

    That is its top RBM, or a loss that compares an output with the input, or with another image of
    the input's shape.
    """
    name, graph = model.schema.input_name, model.net.phases["test"]
    if rbms := [node for node in graph if isinstance(node.layer, Rbm)]:
        return rbms[-1]
    size = math.prod(row_shape(model, name))
    for node in (*graph, *model.net.phases["train"]):
        if isinstance(node.layer, Loss) and len(node.inputs) == 2:
            shapes = [row_shape(model, edge) for edge in node.inputs]
            target = node.inputs[1]
            image_to_image = (
                shapes[1] == row_shape(model, name)
                and len(shapes[1]) == 3
                and target in model.net.fields
            )
            if all(math.prod(shape) == size > 1 for shape in shapes) and (
                image_to_image or _derives_from(model, target, name)
            ):
                return node
    return None


def _derives_from(model: SavedModel, edge: str, field: str) -> bool:
    """Whether an edge of the graph is the data field ``field``, or is computed from it alone."""
    if edge in model.net.fields:
        return edge == field
    return model.net.optimized_graph("test", [edge]).fields == (field,)


@managed_runtime()
def reconstructions(subset: EvalSubset, node: Node) -> Markup:
    """A few rows beside their reconstructions, given the `reconstruction_layer`."""
    subset, schema = subset.at_most(_RECONSTRUCTIONS), subset.model.schema
    field = schema.input_name
    if isinstance(node.layer, Loss):
        output = np.asarray(node.layer.readout(jnp.asarray(subset.edge(node.inputs[0]))))
        target = node.inputs[1]
    else:
        output, target = _rbm_reconstruction(subset, node)
    versions = {"original": subset.edge(target), "reconstruction": output}
    if target != field and target in schema.fields:
        versions = {"input": subset.edge(field), "target": versions["original"], "output": output}
    shape, count = schema.fields[field].shape, len(output)
    labels = row_display.row_labels(subset.dataset, np.arange(count))
    stacked = np.stack([values.reshape(count, -1) for values in versions.values()], 1)
    stacked = stacked.reshape(count * len(versions), -1)
    fits, encoding = stacked.shape[1] == math.prod(shape), schema.encoding(field)
    images = row_display.as_images(stacked.reshape(-1, *shape), encoding) if fits else None
    if images is not None:
        remark = note(f"Of {subset}. From the top: {', '.join(versions)}.")
        return section("Reconstructions", remark, _gallery(images, labels, list(versions)))
    values = schema.restore(field, stacked) if fits else stacked
    columns = row_display.number_columns(values, field, encoding.headings if fits else ())
    rows = [
        [label, version, *(column[index] for column in columns.values())]
        for index, (label, version) in enumerate(itertools.product(labels, versions))
    ]
    shown = table(["row", "", *columns], rows, range(2, 2 + len(columns)))
    return section("Reconstructions", note(f"Of {subset}."), shown)


def _gallery(images: np.ndarray, labels: list[str], versions: list[str]) -> Markup:
    """A column of images for each row, from ``[rows * versions, height, width, channels]``."""
    images = images.reshape(len(labels), len(versions), *images.shape[1:])
    black, white = row_display.black_and_white(images[:, -2])  # the version that is the target
    figures = []
    for label, column in zip(labels, images, strict=True):
        tags = [
            row_display.image_tag(image, black, white, f"{label}: {version}")
            for version, image in zip(versions, column, strict=True)
        ]
        figures.append((tags, tag("small", label[-60:])))
    return row_display.gallery(figures)


def _rbm_reconstruction(subset: EvalSubset, top: Node) -> tuple[np.ndarray, str]:
    """Reconstruct the input of a stack of RBMs from its top. Returns that and the input's name."""
    model, node = subset.model, top
    output, by_name = subset.edge(f"{top.name}:1"), model.net.phases["test"].by_name
    while (below := by_name.get(node.inputs[0])) and isinstance(below.layer, Rbm):
        params = {
            name: model.params[below.stored_name(name)] for name in ("weight", "visible_bias")
        }
        if below.options("weight").transpose:
            params["weight"] = params["weight"].T
        output, node = np.asarray(below.layer.down(params, jnp.asarray(output))), below
    return output, node.inputs[0]


def is_language_model(model: SavedModel) -> bool:
    """Whether a model's input and its target are tokens of the same vocabulary."""
    tokens = model.schema.vocabulary
    if isinstance(tokens, TokenIds):
        return tokens.form != "input"
    return tokens is not None and sum(e == tokens for e in model.schema.encodings.values()) > 1


def text_samples(model: SavedModel, subset: EvalSubset | None) -> Markup:
    """Text generated from the start of a row of data, or without data, from a single token."""
    vocabulary, parts = model.schema.vocabulary, []
    assert vocabulary
    row = subset.dataset.take(np.arange(1)) if subset else {}
    first = row[model.schema.input_name].ravel() if row else None
    if isinstance(vocabulary, TokenIds):
        prompt, length = _tokenizer_prompt(vocabulary, first, row.get("y")), _SAMPLE_TOKENS // 3
    else:
        prompt, length = _vocabulary_prompt(vocabulary, first), _SAMPLE_TOKENS
    for temperature in _TEMPERATURES:
        text = "".join(Generation(model, prompt, Sampler(temperature), length=length).pieces())
        shown = tag("pre", tag("b", prompt), text.removeprefix(prompt))
        parts.append([note(f"At temperature {temperature}; the prompt is bold."), shown])
    return section("Samples", parts)


def _vocabulary_prompt(vocabulary: Vocabulary, row: np.ndarray | None) -> str:
    letters = (number for number, token in enumerate(vocabulary.tokens) if token.isalpha())
    known = [] if row is None else row[vocabulary.restore(row) != UNKNOWN]
    return vocabulary.decode_text(
        np.array(known[:_PROMPT_TOKENS] if len(known) else [next(letters, 0)])
    )


def _tokenizer_prompt(tokens: TokenIds, row: np.ndarray | None, targets: np.ndarray | None) -> str:
    """A row's prompt, or its first few tokens."""
    if row is None or targets is None or tokens.form == "chats":
        return "Hello"
    end = int((targets >= 0).argmax()) + 1 if tokens.form == "answers" else _PROMPT_TOKENS
    return tokens.decode_text(row[:end]).strip("\N{REPLACEMENT CHARACTER}") or "Hello"
