"""Layers. Names, arguments and defaults follow PyTorch; channels and classes come last."""

from typing import TYPE_CHECKING

from gradloom.nn import functional, init
from gradloom.nn.activations import (
    ELU,
    GELU,
    Dropout,
    Identity,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from gradloom.nn.attention import MultiheadAttention
from gradloom.nn.containers import ModuleList, Sequential
from gradloom.nn.convolutions import Conv1d, Conv2d, ConvTranspose2d
from gradloom.nn.dense import Embedding, Flatten, Linear, Reshape
from gradloom.nn.losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    L1Loss,
    MeanBiasLoss,
    MSELoss,
    NLLLoss,
)
from gradloom.nn.module import Module
from gradloom.nn.norms import BatchNorm1d, BatchNorm2d, GroupNorm, LayerNorm, RMSNorm
from gradloom.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from gradloom.nn.recurrent import GRU, LSTM, RNN, EveryStep, LastStep
from gradloom.nn.resizing import Upsample
from gradloom.nn.transformer import TransformerEncoderLayer
from gradloom.tensors.pytorch_hints import refuse_in_package
from gradloom.tensors.state import Buffer, Parameter

if not TYPE_CHECKING:  # or the type checker would accept any attribute

    def __getattr__(name):
        refuse_in_package(__name__, name)


__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "EveryStep",
    "Flatten",
    "GroupNorm",
    "HuberLoss",
    "Identity",
    "L1Loss",
    "LastStep",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "MeanBiasLoss",
    "Module",
    "ModuleList",
    "MultiheadAttention",
    "NLLLoss",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "TransformerEncoderLayer",
    "Upsample",
    "functional",
    "init",
]
