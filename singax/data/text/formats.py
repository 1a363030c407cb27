"""Building a tokenizer from a model's files, with the settings that Transformers applies."""

import json
from collections.abc import Mapping
from typing import Any

from singax.base.errors import InputError, import_extra

VOCABULARY_FILES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab.txt",))
"""The files that can hold a vocabulary, in the order of preference."""
SETTINGS_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "sentence_bert_config.json"),
)

_BERT = {
    **{"unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]"},
    **{"cls_token": "[CLS]", "mask_token": "[MASK]"},
}
_DEFAULT_TOKENS = {
    "bert": _BERT,
    "distilbert": _BERT,
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "roberta": {
        **{"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "sep_token": "</s>"},
        **{"pad_token": "<pad>", "cls_token": "<s>", "mask_token": "<mask>"},
    },
}
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def library() -> Any:
    """The ``tokenizers`` module."""
    tokenizers = import_extra("tokenizers", "hub", "a tokenizer")
    if not tokenizers.__version__.startswith("0."):
        cause = f"tokenizers {tokenizers.__version__} is installed, and singax needs one before 1.0"
        raise InputError(cause, hint='run: pip install "tokenizers<1"')
    return tokenizers


def json_object(files: Mapping[str, str], name: str) -> dict[str, Any]:
    """The object in one of the JSON ``files``, which is empty if there is no such file."""
    try:
        found = json.loads(files.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{name} should hold a JSON object")
    return found


def read_settings(files: Mapping[str, str]) -> dict[str, Any]:
    """The keys of tokenizer_config.json, with what other files add to them."""
    settings = json_object(files, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= json_object(files, "special_tokens_map.json")
        added = json_object(files, "added_tokens.json")
        settings["added_tokens_decoder"] = {n: {"content": text} for text, n in added.items()}
    if "chat_template.jinja" in files:
        settings["chat_template"] = files["chat_template.jinja"]
    elif isinstance(named := settings.get("chat_template"), list):
        settings["chat_template"] = {t["name"]: t["template"] for t in named}.get("default")
    return settings


def special_tokens(settings: Mapping[str, Any], family: str) -> dict[str, str]:
    """The text of each named special token, such as ``eos_token``."""
    named = _DEFAULT_TOKENS.get(family, {}) | {
        key: value for key, value in settings.items() if key.endswith("_token")
    }
    return {key: _text(token) for key, token in named.items() if isinstance(token, str | dict)}


def _text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def build(files: Mapping[str, str], family: str) -> Any:
    """Make the ``tokenizers.Tokenizer`` of some files. It neither cuts nor pads.

    Args:
        family: The tokenizer's class in Transformers, such as ``"bert"``, or "" if it is unknown.
    """
    settings = read_settings(files)
    if "tokenizer.json" in files:
        tokenizer = library().Tokenizer.from_str(files["tokenizer.json"])
    else:
        tokenizer = _from_vocabulary(files, family, settings)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if tokenizer.post_processor is None:  # Without one, a pair's token types would all be 0.
        tokenizer.post_processor = library().processors.TemplateProcessing("$A", "$A $B:1")
    _apply_settings(tokenizer, family, settings)
    if json_object(files, "sentence_bert_config.json").get("do_lower_case"):
        _lower_case_first(tokenizer)
    _add_tokens(tokenizer, family, settings)
    return tokenizer


def _from_vocabulary(files: Mapping[str, str], family: str, settings: Mapping[str, Any]) -> Any:
    """The tokenizer of an older folder, which has no tokenizer.json."""
    tokenizers, named = library(), special_tokens(settings, family)
    if "vocab.txt" in files and family in ("bert", "distilbert"):
        words = files["vocab.txt"].removesuffix("\n").split("\n")
        vocabulary = {word.rstrip(): number for number, word in enumerate(words)}
        made = tokenizers.BertWordPieceTokenizer(vocabulary, **{key: named[key] for key in _BERT})
        return tokenizers.Tokenizer.from_str(made.to_str())
    if "merges.txt" not in files or family not in ("gpt2", "roberta"):
        raise InputError(
            "there is no tokenizer.json",
            detail="only the tokenizers of BERT, DistilBERT, GPT-2 and RoBERTa are read without it",
            hint="save_pretrained of Transformers writes one",
        )
    vocabulary = json_object(files, "vocab.json")
    lines = files["merges.txt"].splitlines()
    merges = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    made = tokenizers.ByteLevelBPETokenizer(vocabulary, merges)
    if family == "roberta":
        ends = ((named[key], vocabulary[named[key]]) for key in ("sep_token", "cls_token"))
        made.post_processor = tokenizers.processors.RobertaProcessing(*ends)
    elif settings.get("add_bos_token"):
        start = named["bos_token"]
        made.post_processor = tokenizers.processors.TemplateProcessing(
            [start, "$A"], [start, "$A", f"{start}:1", "$B:1"], [(start, vocabulary[start])]
        )
    return tokenizers.Tokenizer.from_str(made.to_str())


def _apply_settings(tokenizer: Any, family: str, settings: Mapping[str, Any]) -> None:
    """Let tokenizer_config.json overrule tokenizer.json, where it does so in Transformers."""
    tokenizers, prefix_space = library(), settings.get("add_prefix_space")
    if isinstance(tokenizer.normalizer, tokenizers.normalizers.BertNormalizer):
        for key in _BERT_SETTINGS.keys() & settings.keys():
            setattr(tokenizer.normalizer, _BERT_SETTINGS[key], settings[key])
    # Transformers 5 also leaves out SmolLM2's splitting of digits, which shows after two spaces.
    if family in ("gpt2", "roberta") and _splits(tokenizer) in (
        ["ByteLevel"],
        ["Digits", "ByteLevel"],
    ):
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(bool(prefix_space))
    if family == "llama" and getattr(tokenizer.model, "byte_fallback", False):
        scheme = "always" if settings.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme="never" if prefix_space is False else scheme, split=False
        )
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))


def _splits(tokenizer: Any) -> list[str]:
    """The types of the steps that split a text into words."""
    stored = json.loads(tokenizer.pre_tokenizer.__getstate__()) if tokenizer.pre_tokenizer else {}
    return [step.get("type") for step in stored.get("pretokenizers", [stored])]


def _lower_case_first(tokenizer: Any) -> None:
    normalizers = library().normalizers
    steps = [normalizers.Lowercase(), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])


def _add_tokens(tokenizer: Any, family: str, settings: Mapping[str, Any]) -> None:
    """Add the tokens that the settings name, which are then never split."""
    added = library().AddedToken
    for _, token in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0])):
        flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        if flags or tokenizer.token_to_id(token["content"]) is None:
            tokenizer.add_tokens([added(token["content"], **flags)])
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    for key, text in special_tokens(settings, family).items():
        stated = settings.get(key)
        if text not in known and (stated or tokenizer.token_to_id(text) is not None):
            flags = {f: stated[f] for f in _TOKEN_FLAGS if isinstance(stated, dict) and f in stated}
            tokenizer.add_special_tokens([added(text, **flags | {"special": True})])
    texts = map(_text, extra.values() if isinstance(extra, dict) else extra)
    tokenizer.add_special_tokens([text for text in texts if text not in known])
