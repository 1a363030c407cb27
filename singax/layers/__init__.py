"""The layers, one file per family, and what it takes to write one. `layer.py` has the contract."""

from singax.layers.activations import Activation, Relu, Sigmoid, Softmax, Tanh
from singax.layers.conv import Conv
from singax.layers.dense import Dense
from singax.layers.dropout import Dropout
from singax.layers.embed import Embed
from singax.layers.initializers import INITIALIZERS, Initializer, register_initializer
from singax.layers.layer import (
    LAYERS,
    Context,
    Indices,
    Layer,
    Param,
    State,
    register_layer,
)
from singax.layers.losses import MseLoss, SoftmaxLoss
from singax.layers.measure import Loss, Metric, mean_of
from singax.layers.merge import Add, Concat
from singax.layers.metrics import Accuracy
from singax.layers.norm import BatchNorm
from singax.layers.pool import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from singax.layers.recurrent import Gru, Lstm, Rnn
from singax.layers.reshape import Flatten

__all__ = [
    "INITIALIZERS",
    "LAYERS",
    "Accuracy",
    "Activation",
    "Add",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "Context",
    "Conv",
    "Dense",
    "Dropout",
    "Embed",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "Gru",
    "Indices",
    "Initializer",
    "Layer",
    "Loss",
    "Lstm",
    "MaxPool",
    "Metric",
    "MseLoss",
    "Param",
    "Relu",
    "Rnn",
    "Sigmoid",
    "Softmax",
    "SoftmaxLoss",
    "State",
    "Tanh",
    "mean_of",
    "register_initializer",
    "register_layer",
]
