"""The pooling of sentence-transformers, which a model describes in ``modules.json``."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from singax.base.errors import InputError
from singax.base.options import MAX_INT, ONE_OR_LIST, Count
from singax.pretrained.family import Entry
from singax.pretrained.hub import Repository, is_inside
from singax.pretrained.names import Row, linear
from singax.pretrained.settings import Empty, JsonFile, Settings

MODULES = "modules.json"
TRANSFORMER = "sentence_bert_config.json"
_WHOLE = "config_sentence_transformers.json"
_TANH = "torch.nn.modules.activation.Tanh"
_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "identity",
    **{f"torch.nn.modules.activation.{n}": n.lower() for n in ("Tanh", "Sigmoid", "ReLU", "GELU")},
}

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]


class Transformer(Settings):
    """The settings of the first module, which say how text is tokenized."""

    max_seq_length: Count | None = None
    processing_kwargs: Empty = None
    # These override config.json and the tokenizer's files, under new and old names.
    config_kwargs: Empty = None
    config_args: Empty = None
    processor_kwargs: Empty = None
    tokenizer_args: Empty = None


class _Tokenizer(Settings):
    model_max_length: float | None = None


class _Dense(Settings):
    out_features: Count
    bias: bool = True
    activation_function: Literal[tuple(_ACTIVATIONS)] = _TANH  # type: ignore[valid-type]
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Whole(Settings):
    default_prompt_name: None = None
    truncate_dim: None = None


class _Pooling(Settings):
    pooling_mode: Annotated[list[Mode], ONE_OR_LIST] | None = None
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: Literal[False] = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> list[Mode]:
        if self.pooling_mode:
            return self.pooling_mode
        flags: dict[Mode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        return [mode for mode, chosen in flags.items() if chosen] or ["mean"]


def module_files(modules: JsonFile) -> list[str]:
    """The files in which the listed modules keep their settings."""
    own = [_config(path) for kind, path in _modules(modules) if kind in ("Pooling", "Dense")]
    return [TRANSFORMER, _WHOLE, *own]


def stated_length(files: Mapping[str, JsonFile], repository: Repository) -> dict[str, JsonFile]:
    """The first module's file with ``max_seq_length``, which newer models leave to the tokenizer."""
    own = files.get(TRANSFORMER) or JsonFile(TRANSFORMER, "{}")
    if own.parse(Transformer).max_seq_length:
        return {}
    tokenizer = JsonFile.find(repository, "tokenizer_config.json")
    length = tokenizer.parse(_Tokenizer).model_max_length if tokenizer else None
    if not length or not 1 <= length <= MAX_INT:  # a huge one stands for no limit
        return {}
    text = json.dumps(own.mapping | {"max_seq_length": int(length)})
    return {TRANSFORMER: JsonFile(own.name, text)}


def dense_folders(files: Mapping[str, JsonFile]) -> dict[str, str]:
    """The folder of each Dense module, which holds its weights, by the name of its layer."""
    modules = enumerate(_modules(files[MODULES]))
    return {f"dense_{index}": path for index, (kind, path) in modules if kind == "Dense"}


def dense_names(files: Mapping[str, JsonFile]) -> list[Row]:
    """The rows of the Dense modules. A stored name starts with its file's folder."""
    folders = dense_folders(files)
    return [row for name, path in folders.items() for row in linear(name, f"{path}/linear")]


def pools(files: Mapping[str, JsonFile]) -> bool:
    """Whether a model's files describe a sentence embedding."""
    return MODULES in files and any(kind == "Pooling" for kind, _ in _modules(files[MODULES]))


def unnormalized(modules: JsonFile) -> JsonFile:
    """A list of modules without the Normalize at its end."""
    kept = modules.content[:-1] if _modules(modules)[-1][0] == "Normalize" else modules.content
    return JsonFile(modules.name, json.dumps(kept))


def pooling_entries(files: Mapping[str, JsonFile], hidden: str, width: int) -> list[Entry]:
    """The layers from the hidden states, of ``width`` features, to ``sentence_embedding``."""
    modules, at = _modules(files[MODULES]), files[MODULES].at()
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        hint = "supported: Transformer, Pooling, and then Dense and Normalize"
        raise InputError(f"the modules {', '.join(kinds)} are not supported", at, hint=hint)
    if missing := set(module_files(files[MODULES])) - {*files, TRANSFORMER, _WHOLE}:
        raise InputError(f"the model has no {min(missing)} for one of its modules", at)
    if _WHOLE in files:
        files[_WHOLE].parse(_Whole)
    modes = files[_config(modules[1][1])].parse(_Pooling).modes
    entries = [entry for mode in dict.fromkeys(modes) for entry in _pooled(mode, hidden)]
    if len(modes) > 1:
        entries.append({"type": "concat", "from": [f"pooled_{mode}" for mode in modes]})
    size = width * len(modes)
    for index, (kind, path) in enumerate(modules):
        if kind == "Dense":
            dense = files[_config(path)].parse(_Dense)
            size, name = dense.out_features, f"dense_{index}"
            entries.append({"name": name, "type": "dense", "units": size, "bias": dense.bias})
            entries.append({"type": _ACTIVATIONS[dense.activation_function]})
        elif kind == "Normalize":  # the root mean square is the length over the root of the size
            entries.append({"type": "rms_norm", "scale": False, "eps": 1e-24})
            entries.append({"type": "power", "scale": size**-0.5})
    return [*entries[:-1], {"name": None, **entries[-1]} | {"name": "sentence_embedding"}]


def _pooled(mode: Mode, hidden: str) -> list[Entry]:
    name = f"pooled_{mode}"
    if mode != "mean_sqrt_len_tokens":
        kinds = {"cls": "first", "lasttoken": "last", "mean": "global_avg_pool"}
        return [{"name": name, "type": kinds.get(mode, "global_max_pool"), "from": hidden}]
    return [
        {"name": "summed", "type": "reduction", "axis": 1, "from": hidden},
        {"name": "ones", "type": "power", "scale": 0, "shift": 1, "from": hidden},
        {"name": "length", "type": "reduction", "axis": 1},
        {"name": "inverse_root", "type": "power", "power": -0.5},
        {
            "name": name,
            "type": "eltwise",
            "operation": "product",
            "from": ["summed", "inverse_root"],
        },
    ]


def _config(path: str) -> str:
    return f"{path}/config.json"


def _modules(file: JsonFile) -> list[tuple[str, str]]:
    """The kind and the folder of each module. Another library's module keeps its whole name."""
    listed: Any = file.content
    if not (isinstance(listed, list) and listed and all(isinstance(m, dict) for m in listed)):
        raise InputError("it should be a list of modules, each with a type and a path", file.at())
    found = [(str(each.get("type")), str(each.get("path", ""))) for each in listed]
    if outside := [path for _, path in found if not is_inside(path)]:
        raise InputError(f'the path "{outside[0]}" is outside the folder of the model', file.at())
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
        for kind, path in found
    ]
