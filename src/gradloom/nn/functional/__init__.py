"""What layers compute, as plain functions. Channels and classes come last."""

from typing import TYPE_CHECKING

from gradloom.nn.functional.activations import (
    dropout,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    tanh,
)
from gradloom.nn.functional.attention import scaled_dot_product_attention
from gradloom.nn.functional.class_losses import cross_entropy, nll_loss
from gradloom.nn.functional.convolutions import conv1d, conv2d, conv_transpose2d
from gradloom.nn.functional.dense import embedding, linear, one_hot
from gradloom.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    l1_loss,
    mean_bias_loss,
    mse_loss,
)
from gradloom.nn.functional.norms import batch_norm, group_norm, layer_norm, rms_norm
from gradloom.nn.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    avg_pool1d,
    avg_pool2d,
    max_pool1d,
    max_pool2d,
)
from gradloom.nn.functional.resizing import interpolate
from gradloom.tensors.pytorch_hints import refuse_in_package

if not TYPE_CHECKING:  # or the type checker would accept any attribute

    def __getattr__(name):
        refuse_in_package(__name__, name)


__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "huber_loss",
    "interpolate",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "mean_bias_loss",
    "mse_loss",
    "nll_loss",
    "one_hot",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
]
