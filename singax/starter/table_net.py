"""The default net for a table, with its updater and schedule.

docs/tables.md gives the experiments behind the numbers, and scripts/compare-boosting measures them.
"""

import math

from singax.starter.config import InferredConfig
from singax.starter.recipe import Entry, Recipe, dense, output_layers

_UNITS, _DEPTH, _DROPOUT = 128, 3, 0.15
_EMBEDDING_UNITS = 8
_MOST_EMBEDDED = 1024
"""The numbers of a wide table get shorter vectors, so that together they are about this long."""
_ADAMW = {
    "type": "adamw",
    "lr": 0.003,
    "beta2": 0.99,
    "weight_decay": 0.05,
    "schedule": {"type": "cosine", "warmup": "3%"},
    "average": 0.98,
}
_MUON = {"type": "muon", "lr": 0.02, "weight_decay": 0.05}


def table_recipe(config: InferredConfig) -> Recipe:
    """The net and the training settings for the fields that a table's columns give."""
    net, rules, heads = list[Entry | str](), [{"ndim": 1, "decay_mult": 0}], []
    for branch in (_perceptron, _bag_of_words):
        if (found := branch(config)) is not None:
            net += found[0]
            rules += found[1]
            heads.append(found[2])
    if len(heads) > 1:
        net.append({"name": "joined", "type": "concat", "from": heads})
    return Recipe([*net, *output_layers(config)], _ADAMW, _train(config.rows), {"params": rules})


Branch = tuple[list[Entry | str], list[Entry], str]
"""Some layers, the ``params`` rules for them, and the name of the last."""


def _perceptron(config: InferredConfig) -> Branch | None:
    """Embeddings of the numbers and the categories, and dense layers over all the columns."""
    fields = config.schema.fields
    net, rules = list[Entry | str](), list[Entry]()
    features = [name for name in ("x", "flags") if name in fields]
    if "x" in fields and (units := min(_MOST_EMBEDDED // fields["x"].shape[0], _EMBEDDING_UNITS)):
        net += [
            "A vector for each number lets the net bend sharply where the data does.",
            {"name": "number_embed", "type": "piecewise_embed", "from": "x", "units": units},
            {"name": "number_vectors", "type": "flatten"},
        ]
        rules.append({"match": "number_embed", "decay_mult": 20})
        features.append("number_vectors")
    if "categories" in fields:
        embed = {"from": "categories", "vocab": "$data.categories", "units": _EMBEDDING_UNITS}
        net += [
            {"name": "category_embed", "type": "embed", **embed},
            {"name": "category_vectors", "type": "flatten"},
        ]
        rules.append({"match": "category_embed", "decay_mult": 20, "init": _gaussian(0.1)})
        features.append("category_vectors")
    if not features:
        return None
    if len(features) > 1:
        net.append({"name": "features", "type": "concat", "from": features})
        features = ["features"]
    net.append({"name": "feature_scale", "type": "scale", "from": features[0]})
    for number in range(1, _DEPTH + 1):
        dropout = {"name": f"hidden{number}", "type": "dropout", "rate": _DROPOUT}
        net += [dense(f"fc{number}", _UNITS), {"type": "silu"}, dropout]
    return net, [*rules, {"match": "fc*.weight", "updater": _MUON}], f"hidden{_DEPTH}"


def _bag_of_words(config: InferredConfig) -> Branch | None:
    """The sum of a vector for each word. Hidden layers after it would only overfit."""
    if "words" not in config.schema.fields:
        return None
    embed = {"from": "words", "vocab": "$data.words", "units": 32, "padding": -1}
    net: list[Entry | str] = [
        "A bag of words. For a model that reads them in order, see singax init --model.",
        {"name": "word_embed", "type": "embed", **embed},
        {"name": "word_sum", "type": "reduction", "operation": "sum", "axis": 1},
        {"name": "text", "type": "dropout", "rate": 0.5},
    ]
    return net, [{"match": "word_embed", "init": _gaussian(0.01), "lr_mult": 0.3}], "text"


def _gaussian(std: float) -> Entry:
    return {"type": "gaussian", "std": std}


def _train(rows: int) -> Entry:
    """About 2,400 steps, fewer for a small table, and more and larger ones for a large table."""
    batch_size = min(max(rows // 8, 16), rows, 128 if rows < 30_000 else 512)
    steps_per_epoch = rows // batch_size
    steps = max(2400, 40 * math.sqrt(rows))
    epochs = min(max(round(steps / steps_per_epoch), 3), 200)
    # A noisy table is at its best within the first few hundred steps.
    validate_every = max(25 * round(epochs * steps_per_epoch / 2000), 25)
    return {"epochs": epochs, "batch_size": batch_size, "validate_every": validate_every}
