"""GPT-2: pre-norm blocks with learned positions. Its matrices are stored ``[in, out]``."""

from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from singax.base.options import Count, Fraction, Positive
from singax.pretrained.family import ACTIVATIONS, Activation, Depth, Entry, Head, TextFamily
from singax.pretrained.names import Row, embedding, linear, norm

BLOCKS = """
gpt2_block:
  - {name: attention_norm, type: layer_norm, eps: $layer_norm_epsilon}
  - {name: attention, type: attention, heads: $n_head, causal: true, dropout: $attn_pdrop}
  - {name: attended, type: dropout, rate: $resid_pdrop}
  - {name: mixed, type: add, from: [attended, input]}
  - {name: mlp_norm, type: layer_norm, eps: $layer_norm_epsilon}
  - {name: up, type: dense, units: $inner}
  - {type: $activation}
  - {name: down, type: dense, units: $n_embd}
  - {name: fed, type: dropout, rate: $resid_pdrop}
  - {type: add, from: [fed, mixed]}
"""
BODY = """
- {name: tokens, type: embed, from: input_ids, vocab: $vocab_size, units: $n_embd}
- {name: positions, type: position_embed, max_length: $n_positions}
- {type: dropout, rate: $embd_pdrop}
- {name: layers, type: gpt2_block, repeat: $n_layer}
- {name: norm, type: layer_norm, eps: $layer_norm_epsilon}
"""
NAMES = [
    *embedding("tokens", "wte"),
    *embedding("positions", "wpe"),
    *norm("layers/*/attention_norm", "h.*.ln_1"),
    *(
        Row(f"layers/*/attention.{name}_{kind}", f"h.*.attn.c_attn.{kind}", part=(index, 3))
        for index, name in enumerate(("query", "key", "value"))
        for kind in ("weight", "bias")
    ),
    Row("layers/*/attention.output_weight", "h.*.attn.c_proj.weight"),
    Row("layers/*/attention.output_bias", "h.*.attn.c_proj.bias"),
    *norm("layers/*/mlp_norm", "h.*.ln_2"),
    *linear("layers/*/up", "h.*.mlp.c_fc", axes=None),
    *linear("layers/*/down", "h.*.mlp.c_proj", axes=None),
    *norm("norm", "ln_f"),
]
HEADS = {
    "base": Head("GPT2Model", "- {name: last_hidden_state, type: identity}"),
    "causal_lm": Head(
        "GPT2LMHeadModel",
        "- {name: logits, type: dense, units: $vocab_size, bias: false, params: $tied}",
        linear("logits", "lm_head"),
    ),
    "classification": Head(
        "GPT2ForSequenceClassification",
        "[{type: last}, {name: logits, type: dense, units: $labels, bias: false}]",
        linear("logits", "score"),
    ),
    "token_classification": Head(
        "GPT2ForTokenClassification",
        "[{type: dropout, rate: $head_dropout}, {name: logits, type: dense, units: $labels}]",
        linear("logits", "classifier"),
    ),
}


class Gpt2(TextFamily):
    """The settings of Transformers' ``GPT2Config``."""

    blocks: ClassVar = BLOCKS
    body: ClassVar = BODY
    heads: ClassVar = HEADS
    names: ClassVar = NAMES
    prefix: ClassVar = "transformer."
    buffers: ClassVar = r"h\.\d+\.attn\.(bias|masked_bias)"

    vocab_size: Count = 50257
    n_positions: Count = Field(
        1024, validation_alias=AliasChoices("max_position_embeddings", "n_positions")
    )
    n_embd: Count = Field(768, validation_alias=AliasChoices("hidden_size", "n_embd"))
    n_layer: Depth = Field(12, validation_alias=AliasChoices("num_hidden_layers", "n_layer"))
    n_head: Count = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_inner: Count | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    embd_pdrop: Fraction = 0.1
    attn_pdrop: Fraction = 0.1
    resid_pdrop: Fraction = 0.1
    classifier_dropout: Fraction | None = None
    hidden_dropout: Fraction | None = None
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    is_causal: Literal[True] = True

    @property
    def max_length(self) -> int:
        return self.n_positions

    @property
    def inner(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def activation(self) -> Entry:
        return ACTIVATIONS[self.activation_function]

    @property
    def head_dropout(self) -> float:
        rates = self.classifier_dropout, self.hidden_dropout, 0.1
        return next(rate for rate in rates if rate is not None)
