"""Small random text models with unusual settings, and the answers that Transformers gave for them.

The stored names and shapes are those that Transformers saved. The weights are drawn here, from
NumPy's RandomState, whose stream never changes. `scripts/compare-transformers --record` rewrites
answers.npz.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FILE = Path(__file__).with_name("answers.npz")
VOCAB, LIMIT = 29, 12
LENGTHS = (7, 4, 1)

_LABELS = {"id2label": {"0": "red", "1": "green", "2": "blue"}}
_GPT2 = {"model_type": "gpt2", "n_embd": 12, "n_head": 3, "n_layer": 2, "n_positions": LIMIT}
_GPT2 |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
_SIZES = {"hidden_size": 12, "intermediate_size": 10, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 3, "max_position_embeddings": LIMIT}
_LLAMA = {"model_type": "llama", **_SIZES, "pad_token_id": 1}
_QWEN2 = _LLAMA | {"model_type": "qwen2", "num_key_value_heads": 1}
_BERT = {"model_type": "bert", **_SIZES}
_ROBERTA = _BERT | {"model_type": "roberta", "max_position_embeddings": LIMIT + 2}
_DISTIL = {"model_type": "distilbert", "dim": 12, "n_heads": 3, "n_layers": 2, "hidden_dim": 10}
_DISTIL |= {"max_position_embeddings": LIMIT}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.2, "high_freq_factor": 1.0}
_UNTIED = {"tie_word_embeddings": False}


def _config(family, architecture, **settings):
    return {"architectures": [architecture], "vocab_size": VOCAB, **family, **settings}


CASES = {
    "gpt2": _config(_GPT2, "GPT2LMHeadModel", layer_norm_epsilon=0.01),
    "gpt2-untied": _config(
        _GPT2, "GPT2LMHeadModel", n_inner=7, activation_function="relu", **_UNTIED
    ),
    "gpt2-base": _config(_GPT2, "GPT2Model", activation_function="gelu"),
    "gpt2-classes": _config(_GPT2, "GPT2ForSequenceClassification", **_LABELS),
    "gpt2-tags": _config(_GPT2, "GPT2ForTokenClassification", activation_function="gelu_fast"),
    "llama": _config(
        _LLAMA,
        "LlamaForCausalLM",
        head_dim=6,
        num_key_value_heads=1,
        rope_theta=50,
        rms_norm_eps=0.01,
    ),
    "llama-3": _config(
        _LLAMA,
        "LlamaForCausalLM",
        head_dim=8,
        tie_word_embeddings=True,
        rope_parameters=_LLAMA3 | {"rope_theta": 90.0, "original_max_position_embeddings": 8},
    ),
    "llama-base": _config(
        _LLAMA,
        "LlamaModel",
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu_pytorch_tanh",
        rope_scaling={"type": "linear", "factor": 3.0},
    ),
    "llama-classes": _config(_LLAMA, "LlamaForSequenceClassification", **_LABELS),
    "qwen2": _config(_QWEN2, "Qwen2ForCausalLM", tie_word_embeddings=True, sliding_window=2),
    "qwen2-tags": _config(_QWEN2, "Qwen2ForTokenClassification", head_dim=2, mlp_bias=True),
    "bert-base": _config(_BERT, "BertModel", type_vocab_size=3, layer_norm_eps=0.01),
    "bert-masked": _config(_BERT, "BertForMaskedLM", hidden_act="silu"),
    "bert-untied": _config(_BERT, "BertForMaskedLM", hidden_act="leaky_relu", **_UNTIED),
    "bert": _config(_BERT, "BertForSequenceClassification", **_LABELS),
    "bert-tags": _config(_BERT, "BertForTokenClassification", hidden_act="gelu_new", **_LABELS),
    "bert-spans": _config(_BERT, "BertForQuestionAnswering"),
    "roberta": _config(_ROBERTA, "RobertaForSequenceClassification", **_LABELS),
    "roberta-masked": _config(_ROBERTA, "RobertaForMaskedLM", hidden_act="relu"),
    "roberta-base": _config(
        _ROBERTA, "RobertaModel", pad_token_id=3, max_position_embeddings=LIMIT + 4
    ),
    "distilbert": _config(_DISTIL, "DistilBertForSequenceClassification", **_LABELS),
    "distilbert-masked": _config(_DISTIL, "DistilBertForMaskedLM", activation="relu"),
    "distilbert-base": _config(_DISTIL, "DistilBertModel", sinusoidal_pos_embds=True),
    "distilbert-tags": _config(_DISTIL, "DistilBertForTokenClassification"),
    "distilbert-spans": _config(_DISTIL, "DistilBertForQuestionAnswering"),
}


def inputs(case):
    """Three rows of `LENGTHS`, padded on the right as a tokenizer would."""
    config, random = CASES[case], np.random.RandomState(0)
    mask = (np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]).astype(np.int64)
    ids = np.where(mask, random.randint(4, VOCAB, mask.shape), config.get("pad_token_id", 1))
    found = {"input_ids": ids, "attention_mask": mask}
    if config["model_type"] in ("bert", "roberta"):
        found["token_type_ids"] = random.randint(0, 2, mask.shape) * mask
    return found


def random_weights(shapes):
    """An array for each name. A norm's scale is near 1, and nothing is near 0."""

    def draw(name, shape):
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.4, shape)
        return (values + (len(shape) == 1 and name.endswith("weight"))).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def weights(case):
    """A case's weights, by the names under which Transformers saves them."""
    with np.load(FILE) as file:
        return random_weights(json.loads(str(file["shapes"]))[case])


def answers(case):
    """Transformers' outputs for `inputs`, by name."""
    with np.load(FILE) as file:
        return {k.removeprefix(f"{case}/"): file[k] for k in file if k.startswith(f"{case}/")}


def write_model(case, folder="model", arrays=None, **settings):
    """Write a case as Transformers would, with changes to its settings or with other weights."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CASES[case] | settings, indent=2))
    arrays = weights(case) if arrays is None else arrays
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder


def error(ours, theirs, mask):
    """The largest difference, as a share of their largest value. Padded positions do not count."""
    assert ours.shape == theirs.shape
    if theirs.shape[:2] == mask.shape:
        ours, theirs = ours[mask == 1], theirs[mask == 1]
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())
