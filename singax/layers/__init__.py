"""The layers, one file per family, and what it takes to write one. `layer.py` has the contract."""

from singax.layers.activations import Activation, Relu, Sigmoid, Softmax, Tanh
from singax.layers.attention import Attention
from singax.layers.conv import Conv
from singax.layers.dense import Dense
from singax.layers.dropout import Dropout
from singax.layers.embed import Embed, OneHot, PositionEmbed
from singax.layers.initializers import INITIALIZERS, Initializer, register_initializer
from singax.layers.layer import LAYERS, Context, Indices, Layer, Param, State, register_layer
from singax.layers.losses import (
    ContrastiveLoss,
    EuclideanLoss,
    HingeLoss,
    HuberLoss,
    InfogainLoss,
    MseLoss,
    SigmoidLoss,
    SoftmaxLoss,
)
from singax.layers.measure import Loss, Metric, mean_of
from singax.layers.merge import Add, Concat
from singax.layers.metrics import F1, R2, Accuracy, Auc, Mae, Perplexity, Precision, Recall
from singax.layers.norm import BatchNorm, GroupNorm, LayerNorm, Lrn, Mvn, RmsNorm
from singax.layers.pool import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from singax.layers.rbm import Rbm
from singax.layers.recurrent import Gru, Lstm, Rnn
from singax.layers.reshape import Flatten

__all__ = [
    "F1",
    "INITIALIZERS",
    "LAYERS",
    "R2",
    "Accuracy",
    "Activation",
    "Add",
    "Attention",
    "Auc",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "Context",
    "ContrastiveLoss",
    "Conv",
    "Dense",
    "Dropout",
    "Embed",
    "EuclideanLoss",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "Gru",
    "HingeLoss",
    "HuberLoss",
    "Indices",
    "InfogainLoss",
    "Initializer",
    "Layer",
    "LayerNorm",
    "Loss",
    "Lrn",
    "Lstm",
    "Mae",
    "MaxPool",
    "Metric",
    "MseLoss",
    "Mvn",
    "OneHot",
    "Param",
    "Perplexity",
    "PositionEmbed",
    "Precision",
    "Rbm",
    "Recall",
    "Relu",
    "RmsNorm",
    "Rnn",
    "Sigmoid",
    "SigmoidLoss",
    "Softmax",
    "SoftmaxLoss",
    "State",
    "Tanh",
    "mean_of",
    "register_initializer",
    "register_layer",
]
