"""Layers. Names, arguments and defaults follow PyTorch; channels and classes come last."""

from gradloom.nn import functional
from gradloom.nn.activations import GELU, Dropout, ReLU
from gradloom.nn.attention import MultiheadAttention
from gradloom.nn.containers import ModuleList, Sequential
from gradloom.nn.dense import Embedding, Flatten, Linear
from gradloom.nn.losses import CrossEntropyLoss, MSELoss
from gradloom.nn.module import Module
from gradloom.nn.norms import LayerNorm, RMSNorm
from gradloom.nn.windows import Conv2d, MaxPool2d
from gradloom.tensors.state import Buffer, Parameter

__all__ = [
    "GELU",
    "Buffer",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "MultiheadAttention",
    "Parameter",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "functional",
]
