"""DINOv2: a ViT with layer scale, stochastic depth and, in its largest size, SwiGLU."""

import math
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from singax.base.options import Fraction, Positive
from singax.pretrained.families import vit
from singax.pretrained.families.vit import LAYER, also_named
from singax.pretrained.family import Entry, Head
from singax.pretrained.names import Row, attention, linear, norm
from singax.pretrained.preprocessing import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Exported,
    Preprocessing,
    Sides,
)

BEFORE_MLP = """
- {name: attention_norm, type: layer_norm, eps: $layer_norm_eps}
- {name: attention, type: attention, heads: $num_attention_heads, head_units: $head_dim,
   bias: $qkv_bias, output_bias: true, dropout: $attention_probs_dropout_prob}
- {name: attention_scale, type: scale}
- {name: attended, type: stochastic_depth, rate: $drop_path_rate}
- {name: mixed, type: add, from: [attended, input]}
- {name: mlp_norm, type: layer_norm, eps: $layer_norm_eps}
"""
MLP = """
- {name: up, type: dense, units: $inner_size}
- {type: $activation}
- {name: down, type: dense, units: $hidden_size}
"""
SWIGLU = """
- {name: glu_up, type: dense, units: $inner_size}
- {name: glu_gate, type: dense, from: mlp_norm, units: $inner_size}
- {name: gated, type: silu}
- {type: eltwise, operation: product, from: [gated, glu_up]}
- {name: glu_down, type: dense, units: $hidden_size}
"""
AFTER_MLP = """
- {name: mlp_scale, type: scale}
- {name: fed, type: stochastic_depth, rate: $drop_path_rate}
- {type: add, from: [fed, mixed]}
"""
BASE = "[{name: last_hidden_state, type: identity}, {name: pooler_output, type: first, from: norm}]"
CLASSIFIER = """
- {name: first_token, type: first}
- {type: slice, from: norm, axis: 1, start: 1}
- {name: mean_patch, type: global_avg_pool}
- {type: concat, from: [first_token, mean_patch]}
- {name: logits, type: dense, units: $labels}
"""


def _swiglu_names(ours: str, saved: str, loaded: str, part: tuple[int, int]) -> list[Row]:
    rows, renamed = (linear(f"layers/*/{ours}", f"{LAYER}.mlp.{name}") for name in (saved, loaded))
    return also_named([replace(row, part=part) for row in rows], renamed)


NAMES = [
    *vit.BODY_NAMES,
    *norm("layers/*/attention_norm", f"{LAYER}.norm1"),
    *also_named(
        attention("layers/*/attention", f"{LAYER}.attention", *vit.SAVED_PROJECTIONS),
        attention("layers/*/attention", f"{LAYER}.attention", *vit.PROJECTIONS),
    ),
    Row("layers/*/attention_scale.scale", f"{LAYER}.layer_scale1.lambda1"),
    *norm("layers/*/mlp_norm", f"{LAYER}.norm2"),
    *linear("layers/*/up", f"{LAYER}.mlp.fc1"),
    *linear("layers/*/down", f"{LAYER}.mlp.fc2"),
    *_swiglu_names("glu_gate", "weights_in", "gate_proj", (0, 2)),
    *_swiglu_names("glu_up", "weights_in", "up_proj", (1, 2)),
    *_swiglu_names("glu_down", "weights_out", "down_proj", (0, 1)),
    Row("layers/*/mlp_scale.scale", f"{LAYER}.layer_scale2.lambda1"),
]


class Dinov2(vit.VisionTransformer):
    """The settings of Transformers' ``Dinov2Config``."""

    block: ClassVar = "dinov2_block"
    names: ClassVar = NAMES
    prefix: ClassVar = "dinov2."
    processor: ClassVar = "Bit"
    usual_colours: ClassVar = (IMAGENET_MEAN, IMAGENET_STD)
    heads: ClassVar = {
        "base": Head("Dinov2Model", BASE),
        "classification": Head(
            "Dinov2ForImageClassification", CLASSIFIER, linear("logits", "classifier")
        ),
    }

    patch_size: Sides = (14, 14)
    layer_norm_eps: Positive = 1e-6
    mlp_ratio: Positive = 4
    use_swiglu_ffn: bool = False
    drop_path_rate: Fraction = 0.0
    use_mask_token: bool = True

    @model_validator(mode="after")
    def _grid_is_square(self) -> Self:
        if len(set(self.grid)) > 1:
            raise ValueError("image_size: a grid of patches that is not square is not supported")
        return self

    @property
    def inner_size(self) -> int:
        size = int(self.hidden_size * self.mlp_ratio)
        return 8 * math.ceil(int(size * 2 / 3) / 8) if self.use_swiglu_ffn else size

    def block_entries(self) -> dict[str, list[Entry]]:
        mlp = SWIGLU if self.use_swiglu_ffn else MLP
        return {self.block: self.entries(BEFORE_MLP + mlp + AFTER_MLP)}

    def exported(self, folder: Exported, used: Preprocessing | None) -> Exported:
        """Only pretraining reads the mask token, so it is written as it starts, at 0."""
        files, arrays = super().exported(folder, used)
        token = next(name for name in arrays if name.endswith("cls_token"))
        zeros = {token.replace("cls_", "mask_"): np.zeros_like(arrays[token][0])}
        return files, arrays | zeros if self.use_mask_token else arrays
