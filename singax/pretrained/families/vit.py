"""The vision transformer ViT: an encoder over patches, with the norm before each branch."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from singax.base.options import Count, Fraction, Positive
from singax.layers.embed import bicubic_matrix
from singax.pretrained.family import ACTIVATIONS, Activation, Depth, Entry, Head
from singax.pretrained.names import Row, attention, linear, norm
from singax.pretrained.preprocessing import Exported, Preprocessing, ProcessorFamily, Sides

BLOCKS = """
vit_block:
  - {name: attention_norm, type: layer_norm, eps: $layer_norm_eps}
  - {name: attention, type: attention, heads: $num_attention_heads, head_units: $head_dim,
     bias: $qkv_bias, output_bias: true, dropout: $attention_probs_dropout_prob}
  - {name: attended, type: dropout, rate: $hidden_dropout_prob}
  - {name: mixed, type: add, from: [attended, input]}
  - {name: mlp_norm, type: layer_norm, eps: $layer_norm_eps}
  - {name: up, type: dense, units: $intermediate_size}
  - {type: $activation}
  - {name: down, type: dense, units: $hidden_size}
  - {name: fed, type: dropout, rate: $hidden_dropout_prob}
  - {type: add, from: [fed, mixed]}
"""
BODY = """
- {name: patches, type: conv, from: pixel_values, filters: $hidden_size, kernel: $patch,
   stride: $patch}
- {name: patch_tokens, type: reshape, shape: [-1, $hidden_size]}
- {name: class_token, type: parameter, shape: [1, $hidden_size]}
- {name: joined, type: concat, axis: 1, from: [class_token, patch_tokens]}
- {name: positions, type: position_embed_2d, from: [joined, patches], grid: $grid}
- {type: dropout, rate: $hidden_dropout_prob}
- {name: layers, type: $block, repeat: $num_hidden_layers}
- {name: norm, type: layer_norm, eps: $layer_norm_eps}
"""
BASE = """
- {name: last_hidden_state, type: identity}
- {type: first, from: norm}
- {name: pooler, type: dense, units: $pooler_units}
- {name: pooler_output, type: $pooler_activation}
"""
CLASSIFIER = "[{type: first}, {name: logits, type: dense, units: $labels}]"

LAYER = "encoder.layer.*"
SAVED_PROJECTIONS = ("attention.query", "attention.key", "attention.value", "output.dense")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_POSITIONS = "embeddings.position_embeddings"
BODY_NAMES = [
    *linear("patches", "embeddings.patch_embeddings.projection", (2, 3, 1, 0)),
    Row("class_token.weight", "embeddings.cls_token", leading=1),
    Row("positions.weight", _POSITIONS, leading=1),
    *norm("norm", "layernorm"),
]


def also_named(rows: list[Row], renamed: list[Row]) -> list[Row]:
    """Rows that also read the names in Transformers 5's ``state_dict``. It saves the older ones."""
    pairs = zip(rows, renamed, strict=True)
    return [replace(row, aliases=(*row.aliases, other.theirs)) for row, other in pairs]


def _block_names(layer: str, projections: tuple[str, ...], up: str, down: str) -> list[Row]:
    return [
        *norm("layers/*/attention_norm", f"{layer}.layernorm_before"),
        *attention("layers/*/attention", f"{layer}.attention", *projections),
        *norm("layers/*/mlp_norm", f"{layer}.layernorm_after"),
        *linear("layers/*/up", f"{layer}.{up}"),
        *linear("layers/*/down", f"{layer}.{down}"),
    ]


NAMES = BODY_NAMES + also_named(
    _block_names(LAYER, SAVED_PROJECTIONS, "intermediate.dense", "output.dense"),
    _block_names("layers.*", PROJECTIONS, "mlp.fc1", "mlp.fc2"),
)


class VisionTransformer(ProcessorFamily):
    """The body and the settings that ViT and DINOv2 share."""

    body: ClassVar = BODY
    buffers: ClassVar = r"embeddings\.mask_token"

    patch_size: Sides = (16, 16)
    hidden_size: Count = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 12
    head_dim: Count | None = None
    qkv_bias: bool = True
    hidden_act: Activation = "gelu"
    layer_norm_eps: Positive = 1e-12
    hidden_dropout_prob: Fraction = 0.0
    attention_probs_dropout_prob: Fraction = 0.0

    @model_validator(mode="after")
    def _has_patches(self) -> Self:
        if not all(self.grid):
            raise ValueError("patch_size is larger than image_size")
        return self

    def patches_in(self, size: tuple[int, int]) -> list[int]:
        """The number of rows and of columns of patches in an image."""
        return [side // patch for side, patch in zip(size, self.patch_size, strict=True)]

    @property
    def patch(self) -> list[int]:
        return list(self.patch_size)

    @property
    def grid(self) -> list[int]:
        return self.patches_in(self.image_size)

    @property
    def activation(self) -> Entry:
        return ACTIVATIONS[self.hidden_act]


class Vit(VisionTransformer):
    """The settings of Transformers' ``ViTConfig``."""

    blocks: ClassVar = BLOCKS
    block: ClassVar = "vit_block"
    names: ClassVar = NAMES
    prefix: ClassVar = "vit."
    processor: ClassVar = "ViT"
    usual_colours: ClassVar = ((0.5,), (0.5,))
    heads: ClassVar = {
        "base": Head("ViTModel", BASE, linear("pooler", "vit.pooler.dense")),
        "classification": Head(
            "ViTForImageClassification", CLASSIFIER, linear("logits", "classifier")
        ),
    }

    intermediate_size: Count = 3072
    pooler_output_size: Count | None = None
    pooler_act: Activation = "tanh"

    @property
    def pooler_units(self) -> int:
        return self.pooler_output_size or self.hidden_size

    @property
    def pooler_activation(self) -> Entry:
        return ACTIVATIONS[self.pooler_act]

    def exported(self, folder: Exported, used: Preprocessing | None) -> Exported:
        """Transformers' ViT takes only its ``image_size``, so the positions are resized for good."""
        files, arrays = super().exported(folder, used)
        if not used or used.size == self.image_size:
            return files, arrays
        name = next(name for name in arrays if name.endswith(_POSITIONS))
        token, cells = np.split(arrays[name][0], [1])
        rows, columns = map(bicubic_matrix, self.grid, self.patches_in(used.size))
        cells = columns @ np.tensordot(rows, cells.reshape(*self.grid, -1), 1)
        table = np.concatenate([token, cells.reshape(-1, self.hidden_size)], dtype=np.float32)
        config = files["config.json"] | {"image_size": list(used.size)}
        return files | {"config.json": config}, arrays | {name: table[None]}
