"""The default net for a table, with its updater and schedule."""

from singax.starter.config import InferredConfig
from singax.starter.image_nets import image_layers
from singax.starter.recipe import RELU, UPDATER, Entry, Recipe, dense, output_layers, train_section


def table_recipe(config: InferredConfig) -> Recipe:
    """The net and the training settings for the fields that a table's columns give."""
    layers, features = _inputs(config)
    units = 64 if config.rows < 5000 else 256
    if len(features) > 1:
        layers.append({"name": "features", "type": "concat", "from": features})
        features = ["features"]
    layers += [dense("fc1", units) | {"from": features[0]}, RELU, dense("fc2", units), RELU]
    return Recipe([*layers, *output_layers(config)], UPDATER, train_section(config))


def _inputs(config: InferredConfig) -> tuple[list[Entry], list[str]]:
    """The layers that turn each field into a vector, and the names of those vectors."""
    fields = config.schema.fields
    layers: list[Entry] = []
    features = [name for name in ("x", "flags") if name in fields]
    if "categories" in fields:
        embed = {"type": "embed", "from": "categories", "vocab": "$data.categories", "units": 8}
        layers += [{"name": "embed", **embed}, {"name": "embedded", "type": "flatten"}]
        features.append("embedded")
    if "words" in fields:
        embed = {"type": "embed", "from": "words", "vocab": "$data.words", "units": 32}
        mean = {"name": "text", "type": "reduction", "operation": "mean", "axis": 1}
        layers += [{"name": "word_vectors", **embed, "padding": -1}, mean]
        features.append("text")
    if "image" in fields:
        layers += image_layers(fields["image"].shape, "image")
        features.append("image_features")
    return layers, features
