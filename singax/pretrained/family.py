"""`Family`: the base class that turns a ``config.json`` into layers and a table of names."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
import yaml
from pydantic import Field, field_validator

from singax.base.options import Count, Natural
from singax.pretrained.names import Row
from singax.pretrained.settings import Empty, Settings

Entry = dict[str, Any]
"""One entry of a job's ``net`` or of a block, as plain data."""

_TANH_GELU = {"type": "gelu", "approximate": True}
ACTIVATIONS: dict[str, Entry] = {
    **dict.fromkeys(("gelu", "gelu_python"), {"type": "gelu"}),  # noqa: RUF024
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), _TANH_GELU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh"), _TANH_GELU),
    **{name: {"type": name} for name in ("relu", "silu", "sigmoid", "tanh")},
    "swish": {"type": "silu"},
    "linear": {"type": "identity"},
    "leaky_relu": {"type": "leaky_relu"},
}
"""The layer for each of Transformers' names of an activation function."""

if TYPE_CHECKING:
    Activation = str
else:
    Activation = Literal[tuple(ACTIVATIONS)]
Depth = Annotated[Count, Field(le=1000)]


class Head(NamedTuple):
    """The layers that follow a family's body.

    Attributes:
        architecture: Transformers' class for the body with this head.
        layers: A YAML list, as for `Family.body`.
        names: The rows of its arrays, with their whole stored names.
    """

    architecture: str
    layers: str
    names: Sequence[Row] = ()


class Family(Settings):
    """A model family. Its fields are the settings of ``config.json``, with Transformers' defaults.

    Its layers are YAML, in which ``$name`` stands for the field or property of that name. A key
    whose value is None is left out. A ``type`` may be an `Entry`, such as one of `ACTIVATIONS`.

    Attributes:
        blocks: A mapping from names to blocks without arguments.
        body: The list of layers from the inputs, under Transformers' names, to the hidden states.
        heads: By kind: ``base``, ``causal_lm``, ``masked_lm``, ``classification``,
            ``token_classification`` or ``question_answering``.
        names: The rows of the body's arrays, without ``prefix``.
        prefix: What a file with a head puts before the stored names of the body.
        buffers: A pattern for the stored arrays that are not weights.
        files: JSON files beside ``config.json`` that a job keeps, where the model has them.
    """

    blocks: ClassVar[str] = "{}"
    body: ClassVar[str]
    heads: ClassVar[Mapping[str, Head]]
    names: ClassVar[Sequence[Row]]
    prefix: ClassVar[str] = ""
    buffers: ClassVar[str] = ""
    files: ClassVar[tuple[str, ...]] = ()

    architectures: list[str] | None = None
    id2label: dict[Natural, str | int] | None = None
    num_labels: Natural | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    pruned_heads: dict[str, Any] | None = None
    per_layer_config: Empty = None
    transformers_weights: Literal["model.safetensors", "model.safetensors.index.json"] | None = None
    add_cross_attention: Literal[False] = False
    is_encoder_decoder: Literal[False] = False

    @field_validator("pruned_heads")
    @classmethod
    def _nothing_is_pruned(cls, heads: dict[str, Any] | None) -> None:
        if any((heads or {}).values()):
            raise ValueError("pruned heads are not supported")

    @property
    def labels(self) -> int:
        """The number of a classifier's outputs."""
        return len(self.id2label or ()) or self.num_labels or 2

    @property
    def max_length(self) -> int | None:
        """The most tokens in a row, or None if the model does not read text."""
        return None

    def block_entries(self) -> dict[str, list[Entry]]:
        """The blocks, with the settings filled in."""
        blocks: dict[str, list[Entry]] = self._filled(yaml.safe_load(self.blocks))
        return blocks

    def body_entries(self) -> list[Entry]:
        """The body's layers, with the settings filled in."""
        return self.entries(self.body)

    def entries(self, layers: str) -> list[Entry]:
        """Parse a YAML list of layers, and fill in the settings."""
        return list(self._filled(yaml.safe_load(layers) or []))

    def _filled(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._filled, value))
        if isinstance(value, str) and value.startswith("$"):
            return getattr(self, value[1:])
        if not isinstance(value, dict):
            return value
        entry: Entry = {}
        for key, item in zip(value, map(self._filled, value.values()), strict=True):
            if item is not None:
                entry |= item if key == "type" and isinstance(item, dict) else {key: item}
        return entry


class TextFamily(Family):
    """A family that reads ``input_ids``, and may read ``token_type_ids``.

    Its body starts with the ``embed`` layer ``tokens``, which masks the padding of a padded field.
    """

    files: ClassVar = ("generation_config.json",)

    vocab_size: Count
    pad_token_id: int | None = None
    tie_word_embeddings: bool = True

    @property
    def tied(self) -> Entry | None:
        """The ``params`` of an output layer, which may share the table of the layer ``tokens``."""
        shared = {"weight": {"share": "tokens.weight", "transpose": True}}
        return shared if self.tie_word_embeddings else None

    def takes_for_padding(self, head: str, ids: np.ndarray) -> np.ndarray:
        """Whether Transformers would take a token of each row for padding, without a mask.

        The classifier of a causal model looks for ``pad_token_id`` to find the last token.

        Args:
            ids: ``[rows, length]``, and negative where they are masked.
        """
        last = ids[np.arange(len(ids)), -1 - np.argmax(ids[:, ::-1] >= 0, 1)]
        reads_last = head == "classification" and "causal_lm" in self.heads
        return np.asarray(reads_last & (last >= 0) & (last == self.pad_token_id))
