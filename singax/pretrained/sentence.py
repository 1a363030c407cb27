"""The pooling of sentence-transformers, which a model describes in ``modules.json``."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from singax.base.errors import InputError
from singax.base.options import Count
from singax.pretrained.family import Entry
from singax.pretrained.settings import JsonFile, Settings

MODULES = "modules.json"
TRANSFORMER = "sentence_bert_config.json"
_WHOLE = "config_sentence_transformers.json"

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken"]


class Transformer(Settings):
    """The settings of the first module, which say how text is tokenized."""

    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _Whole(Settings):
    default_prompt_name: None = None
    truncate_dim: None = None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Pooling(Settings):
    pooling_mode: Annotated[list[Mode], BeforeValidator(_listed)] | None = None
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
    pooling = [_config(path) for kind, path in _modules(modules) if kind == "Pooling"]
    return [TRANSFORMER, _WHOLE, *pooling]


def pools(files: Mapping[str, JsonFile]) -> bool:
    """Whether a model's files describe a sentence embedding."""
    return MODULES in files and any(kind == "Pooling" for kind, _ in _modules(files[MODULES]))


def unnormalized(modules: JsonFile) -> JsonFile:
    """A list of modules without its Normalize."""
    pairs = zip(_modules(modules), modules.content, strict=True)
    kept = [module for (kind, _), module in pairs if kind != "Normalize"]
    return JsonFile(modules.name, json.dumps(kept))


def pooling_entries(files: Mapping[str, JsonFile], hidden: str, width: int) -> list[Entry]:
    """The layers from the hidden states, of ``width`` features, to ``sentence_embedding``."""
    modules = _modules(files[MODULES])
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        cause = f"the modules {', '.join(kinds)} are not supported"
        hint = "supported: Transformer, Pooling and optionally Normalize"
        raise InputError(cause, files[MODULES].at(), hint=hint)
    if (config := _config(modules[1][1])) not in files:
        raise InputError(f"the model has no {config} for its pooling", files[MODULES].at())
    if _WHOLE in files:
        files[_WHOLE].parse(_Whole)
    modes = files[config].parse(_Pooling).modes
    entries = [entry for mode in dict.fromkeys(modes) for entry in _pooled(mode, hidden)]
    if len(modes) > 1:
        entries.append({"type": "concat", "from": [f"pooled_{mode}" for mode in modes]})
    if "Normalize" in kinds:  # the root mean square is the length over the root of the size
        entries.append({"type": "rms_norm", "scale": False, "eps": 1e-24})
        entries.append({"type": "power", "scale": (width * len(modes)) ** -0.5})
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
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise InputError("it should be a list of modules, each with a type and a path", file.at())
    found = [(str(each.get("type")), str(each.get("path", ""))) for each in listed]
    return [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
        for kind, path in found
    ]
