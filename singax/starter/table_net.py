"""The default net for a table, with its updater and schedule.

docs/tables.md gives the experiments behind the numbers, and scripts/compare-boosting measures them.
"""

import fnmatch
import math

from singax.starter.config import InferredConfig
from singax.starter.recipe import Entry, Recipe, dense, output_layers

Layers = list[Entry | str]

_MEMBERS, _UNITS, _DEPTH, _DROPOUT = 8, 128, 3, 0.1
_EMBEDDING_UNITS, _BINS_PER_UNIT = 8, 16
_MOST_EMBEDDED = 512
"""The numbers of a wide table get shorter vectors, so that together they are at most this long."""
_DOUBTED_ROWS = 5
"""Label smoothing is as if so many of the training rows had a random class."""
_ADAMW = {
    "type": "adamw",
    "lr": 0.01,
    "beta2": 0.99,
    "weight_decay": 0.05,
    "schedule": {"type": "cosine", "warmup": "3%"},
    "average": 0.98,
}
_SLOW_AND_DECAYING = {"lr_mult": 0.3, "decay_mult": 60}
_RULES: dict[str, Entry] = {
    "number_embed": _SLOW_AND_DECAYING,
    "category_embed": _SLOW_AND_DECAYING | {"init": {"type": "gaussian", "std": 0.1}},
    "word_embed": {"lr_mult": 0.03, "decay_mult": 300, "init": {"type": "gaussian", "std": 0.01}},
    "member_inputs": {"lr_mult": 4, "decay_mult": 0, "init": {"type": "gaussian", "std": 1}},
    "member_outputs": {"decay_mult": 0, "init": {"type": "gaussian", "std": 1}},
    "fc*.weight": {"updater": {"type": "muon", "lr": 0.02, "weight_decay": 0.05}},
}
"""The ``params`` rules, by what they match."""


def table_recipe(config: InferredConfig) -> Recipe:
    """The net and the training settings for the fields that a table's columns give."""
    net, others = _features(config), Entry()
    if net:
        net += _ensemble(config)
        others["vars"] = {"members": _MEMBERS}
    else:
        net = [*_bag_of_words(), *output_layers(config)]
    names = [layer.get("name", "") for layer in net if isinstance(layer, dict)]
    others["params"] = [{"ndim": 1, "decay_mult": 0}] + [
        {"match": match, **rule}
        for match, rule in _RULES.items()
        if fnmatch.filter(names, match.removesuffix(".weight"))
    ]
    return Recipe(net, _ADAMW, _train(config.rows), others)


def _features(config: InferredConfig) -> Layers:
    """The layers that join all the columns but text in one vector; none if there are no such."""
    fields, net = config.schema.fields, Layers()
    features = [name for name in ("x", "flags") if name in fields]
    if "x" in fields and (units := min(_MOST_EMBEDDED // fields["x"].shape[0], _EMBEDDING_UNITS)):
        embed: Entry = {"from": "x", "units": units, "bins": _BINS_PER_UNIT * units}
        net += [
            "A vector for each number lets the net bend sharply where the data does.",
            {"name": "number_embed", "type": "piecewise_embed", **embed},
            {"name": "number_vectors", "type": "flatten"},
        ]
        features.append("number_vectors")
    if "categories" in fields:
        embed = {"from": "categories", "vocab": "$data.categories", "units": _EMBEDDING_UNITS}
        net += [
            {"name": "category_embed", "type": "embed", **embed},
            {"name": "category_vectors", "type": "flatten"},
        ]
        features.append("category_vectors")
    if features:
        join = "concat" if len(features) > 1 else "identity"
        net.append({"name": "features", "type": join, "from": features})
    return net


def _ensemble(config: InferredConfig) -> Layers:
    """Perceptrons that share their matrices, as in TabM, with their losses and metrics."""
    net: Layers = [
        "An ensemble. Its members share the dense layers, and each has its own two scales.",
        *_for_each_member("features", "copies", [1, -1]),
        {"name": "member_inputs", "type": "scale", "axis": [1, 2]},
    ]
    for number in range(1, _DEPTH + 1):
        net += [
            dense(f"fc{number}", _UNITS),
            {"type": "silu"},
            {"type": "dropout", "rate": _DROPOUT},
        ]
    each = "each"
    net += [
        {"name": "member_outputs", "type": "scale", "axis": [1, 2]},
        dense(each, config.outputs),
    ]
    if "words" in config.schema.fields:
        net += [*_bag_of_words(), dense("from_text", config.outputs)]
        net += [{"name": "each_with_text", "type": "bias", "from": [each, "from_text"]}]
        each = "each_with_text"
    output, loss, *metrics = output_layers(config)
    labels = _for_each_member("y", "labels", [1, *config.schema.fields["y"].shape])
    training: Entry = {"from": [each, "labels"], "phases": ["train"]}
    if config.task == "classification":
        # Few rows are soon separated, and the net would then grow ever surer, also where it errs.
        training["label_smoothing"] = float(f"{min(_DOUBTED_ROWS / config.rows, 0.1):.1g}")
    return [
        *net,
        "The prediction is the members' mean, but each is trained by its own loss.",
        {"name": output["name"], "type": "reduction", "operation": "mean", "axis": 1},
        *(layer | {"phases": ["train"]} for layer in labels),
        loss | training,
        loss | {"phases": ["validation", "test"]},
        *metrics,
    ]


def _for_each_member(source: str, name: str, shape: list[int]) -> list[Entry]:
    return [
        {"type": "reshape", "from": source, "shape": shape},
        {"name": name, "type": "tile", "axis": 1, "repeats": "$members"},
    ]


def _bag_of_words() -> Layers:
    """The sum of a vector for each word. Hidden layers after it would only overfit."""
    embed = {"from": "words", "vocab": "$data.words", "units": 32, "padding": -1}
    return [
        "A bag of words. For a model that reads them in order, see singax init --model.",
        {"name": "word_embed", "type": "embed", **embed},
        {"type": "reduction", "operation": "sum", "axis": 1},
        {"type": "dropout", "rate": 0.5},
    ]


def _train(rows: int) -> Entry:
    """About 2,400 steps, fewer for a small table, and more and larger ones for a large table."""
    batch_size = min(max(rows // 8, 16), rows, 128 if rows < 5000 else 256)
    steps_per_epoch = rows // batch_size
    steps = max(2400, 20 * math.sqrt(rows))
    epochs = min(max(round(steps / steps_per_epoch), 3), 200)
    # A noisy table is at its best within the first few hundred steps.
    validate_every = max(25 * round(epochs * steps_per_epoch / 2000), 25)
    section = {"epochs": epochs, "batch_size": batch_size, "validate_every": validate_every}
    return section | {"early_stopping": 30}
