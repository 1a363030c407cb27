"""BERT and RoBERTa: encoders with the norm after each residual sum."""

from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import model_validator

from singax.base.options import Count, Fraction, Natural, Positive
from singax.pretrained.family import ACTIVATIONS, Activation, Depth, Entry, Head, TextFamily
from singax.pretrained.names import Row, attention, embedding, linear, norm

BLOCKS = """
bert_block:
  - {name: attention, type: attention, heads: $num_attention_heads,
     dropout: $attention_probs_dropout_prob}
  - {name: attended, type: dropout, rate: $hidden_dropout_prob}
  - {type: add, from: [attended, input]}
  - {name: attention_norm, type: layer_norm, eps: $layer_norm_eps}
  - {name: up, type: dense, units: $intermediate_size}
  - {type: $activation}
  - {name: down, type: dense, units: $hidden_size}
  - {name: fed, type: dropout, rate: $hidden_dropout_prob}
  - {type: add, from: [fed, attention_norm]}
  - {name: mlp_norm, type: layer_norm, eps: $layer_norm_eps}
"""
BODY = """
- {name: tokens, type: embed, from: input_ids, vocab: $vocab_size, units: $hidden_size}
- {name: types, type: embed, from: token_type_ids, vocab: $type_vocab_size, units: $hidden_size}
- {type: add, from: [tokens, types]}
- {name: positions, type: position_embed, max_length: $max_length, offset: $first_position}
- {name: norm, type: layer_norm, eps: $layer_norm_eps}
- {type: dropout, rate: $hidden_dropout_prob}
- {name: layers, type: bert_block, repeat: $num_hidden_layers}
"""
_LAYER = "encoder.layer.*"
NAMES = [
    *embedding("tokens", "embeddings.word_embeddings"),
    *embedding("types", "embeddings.token_type_embeddings"),
    *embedding("positions", "embeddings.position_embeddings"),
    *norm("norm", "embeddings.LayerNorm"),
    *attention(
        "layers/*/attention",
        f"{_LAYER}.attention",
        *("self.query", "self.key", "self.value", "output.dense"),
    ),
    *norm("layers/*/attention_norm", f"{_LAYER}.attention.output.LayerNorm"),
    *linear("layers/*/up", f"{_LAYER}.intermediate.dense"),
    *linear("layers/*/down", f"{_LAYER}.output.dense"),
    *norm("layers/*/mlp_norm", f"{_LAYER}.output.LayerNorm"),
]

BASE = """
- {name: last_hidden_state, type: identity}
- {type: first, from: layers}
- {name: pooler, type: dense, units: $hidden_size}
- {name: pooler_output, type: tanh}
"""
MASKED_LM = """
- {name: transform, type: dense, units: $hidden_size}
- {type: $head_activation}
- {name: head_norm, type: layer_norm, eps: $layer_norm_eps}
- {name: logits, type: dense, units: $vocab_size, params: $tied}
"""
BERT_CLASSIFIER = """
- {type: first}
- {name: pooler, type: dense, units: $hidden_size}
- {type: tanh}
- {type: dropout, rate: $head_dropout}
- {name: logits, type: dense, units: $labels}
"""
ROBERTA_CLASSIFIER = """
- {type: first}
- {type: dropout, rate: $head_dropout}
- {name: pooler, type: dense, units: $hidden_size}
- {type: tanh}
- {type: dropout, rate: $head_dropout}
- {name: logits, type: dense, units: $labels}
"""
TAGGER = "[{type: dropout, rate: $head_dropout}, {name: logits, type: dense, units: $labels}]"
SPANS = """
- {name: spans, type: dense, units: 2}
- {type: slice, stop: 1}
- {name: start_logits, type: reshape, shape: [0]}
- {type: slice, start: 1, from: spans}
- {name: end_logits, type: reshape, shape: [0]}
"""


def _masked_lm_names(head: str, dense: str, layer_norm: str) -> list[Row]:
    return [
        *linear("transform", f"{head}.{dense}"),
        *norm("head_norm", f"{head}.{layer_norm}"),
        Row("logits.weight", f"{head}.decoder.weight", (1, 0)),
        Row("logits.bias", f"{head}.bias", untied=f"{head}.decoder.bias"),
    ]


class Bert(TextFamily):
    """The settings of Transformers' ``BertConfig``."""

    blocks: ClassVar = BLOCKS
    body: ClassVar = BODY
    names: ClassVar = NAMES
    prefix: ClassVar = "bert."
    buffers: ClassVar = r"embeddings\.(position|token_type)_ids"
    heads: ClassVar = {
        "base": Head("BertModel", BASE, linear("pooler", "bert.pooler.dense")),
        "masked_lm": Head(
            "BertForMaskedLM",
            MASKED_LM,
            _masked_lm_names("cls.predictions", "transform.dense", "transform.LayerNorm"),
        ),
        "classification": Head(
            "BertForSequenceClassification",
            BERT_CLASSIFIER,
            linear("pooler", "bert.pooler.dense") + linear("logits", "classifier"),
        ),
        "token_classification": Head(
            "BertForTokenClassification", TAGGER, linear("logits", "classifier")
        ),
        "question_answering": Head(
            "BertForQuestionAnswering", SPANS, linear("spans", "qa_outputs")
        ),
    }

    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-12
    hidden_dropout_prob: Fraction = 0.1
    attention_probs_dropout_prob: Fraction = 0.1
    classifier_dropout: Fraction | None = None
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    is_causal: Literal[False] = False

    @property
    def first_position(self) -> int | None:
        return None

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - (self.first_position or 0)

    @property
    def activation(self) -> Entry:
        return ACTIVATIONS[self.hidden_act]

    @property
    def head_activation(self) -> Entry:
        return self.activation

    @property
    def head_dropout(self) -> float:
        own = self.classifier_dropout
        return self.hidden_dropout_prob if own is None else own


class Roberta(Bert):
    """The settings of ``RobertaConfig``: a BERT whose positions start after the padding's id."""

    prefix: ClassVar = "roberta."
    heads: ClassVar = {
        "base": Head("RobertaModel", BASE, linear("pooler", "roberta.pooler.dense")),
        "masked_lm": Head(
            "RobertaForMaskedLM", MASKED_LM, _masked_lm_names("lm_head", "dense", "layer_norm")
        ),
        "classification": Head(
            "RobertaForSequenceClassification",
            ROBERTA_CLASSIFIER,
            linear("pooler", "classifier.dense") + linear("logits", "classifier.out_proj"),
        ),
        "token_classification": Head(
            "RobertaForTokenClassification", TAGGER, linear("logits", "classifier")
        ),
        "question_answering": Head(
            "RobertaForQuestionAnswering", SPANS, linear("spans", "qa_outputs")
        ),
    }

    vocab_size: Count = 50265
    pad_token_id: Natural = 1

    @model_validator(mode="after")
    def _has_positions(self) -> Self:
        if self.max_length < 1:
            raise ValueError("max_position_embeddings leaves no position after pad_token_id")
        return self

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    @property
    def head_activation(self) -> Entry:
        return ACTIVATIONS["gelu"]

    def takes_for_padding(self, head: str, ids: np.ndarray) -> np.ndarray:
        return np.asarray((ids == self.pad_token_id).any(1))  # which gets no position of its own
