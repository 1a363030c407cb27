"""Llama, SmolLM2 and Qwen2: RMS norm, rotary positions, grouped-query attention and a gated MLP."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from singax.base.options import Count, Fraction, Natural, Positive
from singax.pretrained.family import ACTIVATIONS, Activation, Depth, Entry, Head, TextFamily
from singax.pretrained.names import attention, embedding, linear, norm
from singax.pretrained.settings import Settings

BLOCKS = """
llama_block:
  - {name: attention_norm, type: rms_norm, eps: $rms_norm_eps}
  - {name: attention, type: attention, heads: $num_attention_heads, kv_heads: $num_key_value_heads,
     head_units: $head_dim, causal: true, rotary: $rotary, rotary_scaling: $rotary_scaling,
     bias: $qkv_bias, output_bias: $output_bias, dropout: $attention_dropout}
  - {name: mixed, type: add, from: [attention, input]}
  - {name: mlp_norm, type: rms_norm, eps: $rms_norm_eps}
  - {name: gate, type: dense, units: $intermediate_size, bias: $dense_bias}
  - {name: gated, type: $activation}
  - {name: up, type: dense, units: $intermediate_size, bias: $dense_bias, from: mlp_norm}
  - {type: eltwise, operation: product, from: [gated, up]}
  - {name: down, type: dense, units: $hidden_size, bias: $dense_bias}
  - {type: add, from: [down, mixed]}
"""
BODY = """
- {name: tokens, type: embed, from: input_ids, vocab: $vocab_size, units: $hidden_size}
- {name: layers, type: llama_block, repeat: $num_hidden_layers}
- {name: norm, type: rms_norm, eps: $rms_norm_eps}
"""
NAMES = [
    *embedding("tokens", "embed_tokens"),
    *norm("layers/*/attention_norm", "layers.*.input_layernorm"),
    *attention("layers/*/attention", "layers.*.self_attn", "q_proj", "k_proj", "v_proj", "o_proj"),
    *norm("layers/*/mlp_norm", "layers.*.post_attention_layernorm"),
    *linear("layers/*/gate", "layers.*.mlp.gate_proj"),
    *linear("layers/*/up", "layers.*.mlp.up_proj"),
    *linear("layers/*/down", "layers.*.mlp.down_proj"),
    *norm("norm", "norm"),
]


def _heads(name: str) -> dict[str, Head]:
    return {
        "base": Head(f"{name}Model", "- {name: last_hidden_state, type: identity}"),
        "causal_lm": Head(
            f"{name}ForCausalLM",
            "- {name: logits, type: dense, units: $vocab_size, bias: false, params: $tied}",
            linear("logits", "lm_head"),
        ),
        "classification": Head(
            f"{name}ForSequenceClassification",
            "[{type: last}, {name: logits, type: dense, units: $labels, bias: false}]",
            linear("logits", "score"),
        ),
        "token_classification": Head(
            f"{name}ForTokenClassification",
            """
            - {type: dropout, rate: $head_dropout}
            - {name: logits, type: dense, units: $labels, bias: $token_classification_bias}
            """,
            linear("logits", "score"),
        ),
    }


Base = Annotated[float, Field(gt=1)]


class Rope(Settings):
    """Transformers 5's ``rope_parameters``, or Transformers 4's ``rope_scaling``."""

    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Base | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    original_max_position_embeddings: Count | None = None
    partial_rotary_factor: Literal[1] | None = None
    full_attention: None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        needs = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
        if missing := [key for key in needs.get(self.rope_type, ()) if getattr(self, key) is None]:
            raise ValueError(f"it needs {missing[0]}")
        return self


class Llama(TextFamily):
    """The settings of Transformers' ``LlamaConfig``."""

    blocks: ClassVar = BLOCKS
    body: ClassVar = BODY
    heads: ClassVar = _heads("Llama")
    names: ClassVar = NAMES
    prefix: ClassVar = "model."
    buffers: ClassVar = r".*rotary_emb\.inv_freq"

    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: Fraction | None = None
    classifier_dropout: Fraction | None = None
    hidden_dropout: Fraction | None = None
    token_classification_bias: bool = True
    rope_theta: Base = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: Literal[1] | None = None
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True
    sliding_window: Count | None = None

    @model_validator(mode="after")
    def _no_window(self) -> Self:
        if self.sliding_window and self.sliding_window < self.max_length:
            raise ValueError(f"sliding_window: {self.sliding_window} is not supported")
        return self

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings

    @property
    def activation(self) -> Entry:
        return ACTIVATIONS[self.hidden_act]

    @property
    def qkv_bias(self) -> bool:
        return self.attention_bias

    @property
    def output_bias(self) -> bool | None:
        return None

    @property
    def dense_bias(self) -> bool:
        return self.mlp_bias

    @property
    def head_dropout(self) -> float:
        rates = self.classifier_dropout, self.hidden_dropout, 0.1
        return next(rate for rate in rates if rate is not None)

    @property
    def rope(self) -> Rope:
        given = (each for each in (self.rope_scaling, self.rope_parameters) if each)
        return next((each for each in given if each.model_fields_set), Rope.model_validate({}))

    @property
    def rotary(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def rotary_scaling(self) -> dict[str, Any] | None:
        rope = self.rope
        if rope.rope_type != "llama3":
            return {"factor": rope.factor} if rope.rope_type == "linear" else None
        length = self.original_max_position_embeddings or rope.original_max_position_embeddings
        return {
            "factor": rope.factor,
            "original_length": length or self.max_position_embeddings,
            "turns": [rope.low_freq_factor, rope.high_freq_factor],
        }


class Qwen2(Llama):
    """The settings of ``Qwen2Config``: a Llama with biases on its queries, keys and values only."""

    heads: ClassVar = _heads("Qwen2")

    vocab_size: Count = 151936
    intermediate_size: Count = 22016
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: Natural = 28
    layer_types: list[Literal["full_attention"]] | None = None

    @model_validator(mode="after")
    def _no_window(self) -> Self:
        slides = self.use_sliding_window and self.sliding_window and not self.layer_types
        if slides and self.max_window_layers < self.num_hidden_layers:
            raise ValueError("use_sliding_window: true is not supported")
        return self

    @property
    def qkv_bias(self) -> bool:
        return True

    @property
    def output_bias(self) -> bool:
        return False

    @property
    def dense_bias(self) -> bool:
        return False
