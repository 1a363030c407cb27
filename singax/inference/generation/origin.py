"""What a pretrained model's own files say about generation."""

from dataclasses import dataclass, field
from typing import Any

from singax.base.errors import InputError
from singax.inference.saved_model import SavedModel

_GENERATION_CONFIG = "generation_config.json"
# Settings that change Transformers' text, each with the value that does not.
_NEUTRAL: dict[str, Any] = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "num_beams": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "bad_words_ids": [],
}


@dataclass(frozen=True)
class ModelSettings:
    """The settings of a job's pretrained language model. The defaults are for a net without one.

    Attributes:
        context: The most tokens that the model can read.
        suggested: The settings for sampling in its ``generation_config.json``, by name.
    """

    context: int | None = None
    start_tokens: tuple[int, ...] = ()
    end_tokens: tuple[int, ...] = ()
    suggested: dict[str, Any] = field(default_factory=dict)


def model_settings(saved: SavedModel) -> ModelSettings:
    """Read the files that a job's ``origin`` keeps. A converted model must be a causal one."""
    if not (model := saved.pretrained):
        return ModelSettings()
    from singax.pretrained.model import CONFIG

    if saved.checkpoint == "converted" and model.head != "causal_lm":
        raise InputError(f"the model is a {model.architecture}, and not a causal language model")
    own = model.files[_GENERATION_CONFIG].mapping if _GENERATION_CONFIG in model.files else {}

    def ids(key: str) -> tuple[int, ...]:
        value = own.get(key, model.files[CONFIG].mapping.get(key))
        return tuple(n for n in (value if isinstance(value, list) else [value]) if type(n) is int)

    suggested = {
        key: own[key] for key, value in _NEUTRAL.items() if own.get(key) not in (None, value)
    }
    return ModelSettings(
        model.family.max_length, ids("bos_token_id"), ids("eos_token_id"), suggested
    )
