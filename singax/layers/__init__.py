"""The built-in layers, losses, metrics and initializers, and the base classes for your own.

A layer is a frozen class with no arrays in it. Its fields are its keys in a job file,
``parameters`` declares the shapes of its weights, and ``__call__`` is a pure function of those
weights and its inputs. Output shapes, FLOPs, gradients, the JSON Schema, the eager form and the
ONNX export are all derived from that class. Images are ``[batch, height, width, channels]`` and
sequences ``[batch, time, features]``. The base classes are in ``layer.py`` and ``measure.py``.

To add a layer:

1. Subclass `Layer` (or `Activation`, `Loss` or `Metric`) in the file of its family, such as
   ``norm.py``. Its docstring, and the one under each field, become its entry in ``docs/layers.md``.
2. Decorate it with ``@register_layer("its_type")``, and export it from this module.
3. Add a small use to ``EXAMPLES`` in ``tests/layers/examples.py``, and its formula in NumPy to
   ``DEFINITIONS`` in ``tests/layers/definitions.py``. ``tests/layers/test_contract.py`` then checks
   its shapes, values, gradients, masks and bfloat16.
4. Run ``scripts/layer-reference``. A new file must be listed in that script's ``FAMILIES``.
5. Add its type and keys to the promised surface:
   ``SINGAX_EXTEND_SURFACE=1 scripts/test tests/promises``.

A layer of your own project needs only the class and the decorator.
"""

from singax.layers.activations import (
    Abs,
    Activation,
    Clamp,
    Elu,
    Exp,
    Gelu,
    Identity,
    LeakyRelu,
    Log,
    Power,
    Prelu,
    Relu,
    ScaledTanh,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    StopGradient,
    Tanh,
    Threshold,
)
from singax.layers.affine import Bias, Scale
from singax.layers.arithmetic import Math, Matmul
from singax.layers.attention import Attention
from singax.layers.conv import Conv, ConvTranspose
from singax.layers.dense import Dense
from singax.layers.dice import DiceLoss
from singax.layers.dropout import Dropout, StochasticDepth
from singax.layers.embed import Embed, Learned, OneHot, PositionEmbed, PositionEmbed2d
from singax.layers.initializers import (
    INITIALIZERS,
    Bilinear,
    Constant,
    Gaussian,
    Initializer,
    Msra,
    Orthogonal,
    PositiveUnitBall,
    Uniform,
    Xavier,
    register_initializer,
)
from singax.layers.layer import LAYERS, Context, Indices, Layer, Param, State, register_layer
from singax.layers.losses import (
    ContrastiveLoss,
    EuclideanLoss,
    HingeLoss,
    HuberLoss,
    InfogainLoss,
    MeanLoss,
    MseLoss,
    NllLoss,
    SigmoidLoss,
    SoftmaxLoss,
)
from singax.layers.measure import Loss, Metric, mean_of
from singax.layers.merge import Add, Concat, Eltwise
from singax.layers.metrics import (
    F1,
    R2,
    Accuracy,
    Auc,
    Iou,
    Mae,
    Perplexity,
    Precision,
    Recall,
    Rmse,
)
from singax.layers.norm import BatchNorm, GroupNorm, LayerNorm, Lrn, Mvn, RmsNorm
from singax.layers.piecewise import PiecewiseEmbed
from singax.layers.pool import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool, Spp
from singax.layers.rbm import Rbm
from singax.layers.recurrent import Gru, Lstm, Rnn
from singax.layers.reduction import Argmax, Reduction
from singax.layers.reshape import Flatten, Gather, Permute, Reshape, Slice, Split, Tile
from singax.layers.resize import Crop, Pad, Upsample
from singax.layers.sequence import First, Last, Mask

__all__ = [
    "F1",
    "INITIALIZERS",
    "LAYERS",
    "R2",
    "Abs",
    "Accuracy",
    "Activation",
    "Add",
    "Argmax",
    "Attention",
    "Auc",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "Bilinear",
    "Clamp",
    "Concat",
    "Constant",
    "Context",
    "ContrastiveLoss",
    "Conv",
    "ConvTranspose",
    "Crop",
    "Dense",
    "DiceLoss",
    "Dropout",
    "Eltwise",
    "Elu",
    "Embed",
    "EuclideanLoss",
    "Exp",
    "First",
    "Flatten",
    "Gather",
    "Gaussian",
    "Gelu",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Gru",
    "HingeLoss",
    "HuberLoss",
    "Identity",
    "Indices",
    "InfogainLoss",
    "Initializer",
    "Iou",
    "Last",
    "Layer",
    "LayerNorm",
    "LeakyRelu",
    "Learned",
    "Log",
    "Loss",
    "Lrn",
    "Lstm",
    "Mae",
    "Mask",
    "Math",
    "Matmul",
    "MaxPool",
    "MeanLoss",
    "Metric",
    "MseLoss",
    "Msra",
    "Mvn",
    "NllLoss",
    "OneHot",
    "Orthogonal",
    "Pad",
    "Param",
    "Permute",
    "Perplexity",
    "PiecewiseEmbed",
    "PositionEmbed",
    "PositionEmbed2d",
    "PositiveUnitBall",
    "Power",
    "Precision",
    "Prelu",
    "Rbm",
    "Recall",
    "Reduction",
    "Relu",
    "Reshape",
    "RmsNorm",
    "Rmse",
    "Rnn",
    "Scale",
    "ScaledTanh",
    "Sigmoid",
    "SigmoidLoss",
    "Silu",
    "Slice",
    "Softmax",
    "SoftmaxLoss",
    "Softplus",
    "Split",
    "Spp",
    "State",
    "StochasticDepth",
    "StopGradient",
    "Tanh",
    "Threshold",
    "Tile",
    "Uniform",
    "Upsample",
    "Xavier",
    "mean_of",
    "register_initializer",
    "register_layer",
]
