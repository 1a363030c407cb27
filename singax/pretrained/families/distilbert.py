"""DistilBERT: a BERT without token types, a pooler, or dropout after its attention."""

from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from singax.base.options import Count, Fraction
from singax.pretrained.families.bert import SPANS
from singax.pretrained.family import ACTIVATIONS, Activation, Depth, Entry, Head, TextFamily
from singax.pretrained.names import attention, embedding, linear, norm

BLOCKS = """
distilbert_block:
  - {name: attention, type: attention, heads: $n_heads, dropout: $attention_dropout}
  - {type: add, from: [attention, input]}
  - {name: attention_norm, type: layer_norm, eps: 1.0e-12}
  - {name: up, type: dense, units: $hidden_dim}
  - {type: $activation_layer}
  - {name: down, type: dense, units: $dim}
  - {name: fed, type: dropout, rate: $dropout}
  - {type: add, from: [fed, attention_norm]}
  - {name: mlp_norm, type: layer_norm, eps: 1.0e-12}
"""
# With sinusoidal_pos_embds the table of positions only starts differently, and is stored as usual.
BODY = """
- {name: tokens, type: embed, from: input_ids, vocab: $vocab_size, units: $dim}
- {name: positions, type: position_embed, max_length: $max_position_embeddings}
- {name: norm, type: layer_norm, eps: 1.0e-12}
- {type: dropout, rate: $dropout}
- {name: layers, type: distilbert_block, repeat: $n_layers}
"""
_LAYER = "transformer.layer.*"
NAMES = [
    *embedding("tokens", "embeddings.word_embeddings"),
    *embedding("positions", "embeddings.position_embeddings"),
    *norm("norm", "embeddings.LayerNorm"),
    *attention("layers/*/attention", f"{_LAYER}.attention", "q_lin", "k_lin", "v_lin", "out_lin"),
    *norm("layers/*/attention_norm", f"{_LAYER}.sa_layer_norm"),
    *linear("layers/*/up", f"{_LAYER}.ffn.lin1"),
    *linear("layers/*/down", f"{_LAYER}.ffn.lin2"),
    *norm("layers/*/mlp_norm", f"{_LAYER}.output_layer_norm"),
]
HEADS = {
    "base": Head("DistilBertModel", "- {name: last_hidden_state, type: identity}"),
    "masked_lm": Head(
        "DistilBertForMaskedLM",
        """
        - {name: transform, type: dense, units: $dim}
        - {type: $activation_layer}
        - {name: head_norm, type: layer_norm, eps: 1.0e-12}
        - {name: logits, type: dense, units: $vocab_size, params: $tied}
        """,
        linear("transform", "vocab_transform")
        + norm("head_norm", "vocab_layer_norm")
        + linear("logits", "vocab_projector"),
    ),
    "classification": Head(
        "DistilBertForSequenceClassification",
        """
        - {type: first}
        - {name: pooler, type: dense, units: $dim}
        - {type: relu}
        - {type: dropout, rate: $seq_classif_dropout}
        - {name: logits, type: dense, units: $labels}
        """,
        linear("pooler", "pre_classifier") + linear("logits", "classifier"),
    ),
    "token_classification": Head(
        "DistilBertForTokenClassification",
        "[{type: dropout, rate: $dropout}, {name: logits, type: dense, units: $labels}]",
        linear("logits", "classifier"),
    ),
    "question_answering": Head(
        "DistilBertForQuestionAnswering",
        "- {type: dropout, rate: $qa_dropout}" + SPANS,
        linear("spans", "qa_outputs"),
    ),
}


class DistilBert(TextFamily):
    """The settings of Transformers' ``DistilBertConfig``."""

    blocks: ClassVar = BLOCKS
    body: ClassVar = BODY
    heads: ClassVar = HEADS
    names: ClassVar = NAMES
    prefix: ClassVar = "distilbert."
    buffers: ClassVar = r"embeddings\.position_ids"

    vocab_size: Count = 30522
    max_position_embeddings: Count = 512
    dim: Count = Field(768, validation_alias=AliasChoices("hidden_size", "dim"))
    n_layers: Depth = Field(6, validation_alias=AliasChoices("num_hidden_layers", "n_layers"))
    n_heads: Count = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_heads"))
    hidden_dim: Count = 3072
    activation: Activation = "gelu"
    dropout: Fraction = 0.1
    attention_dropout: Fraction = 0.1
    qa_dropout: Fraction = 0.1
    seq_classif_dropout: Fraction = 0.2
    is_causal: Literal[False] = False

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def activation_layer(self) -> Entry:
        return ACTIVATIONS[self.activation]
