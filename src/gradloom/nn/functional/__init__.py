"""What layers compute, as plain functions. Channels and classes come last."""

from gradloom.nn.functional.activations import dropout, gelu, log_softmax, relu, sigmoid, softmax
from gradloom.nn.functional.attention import scaled_dot_product_attention
from gradloom.nn.functional.dense import embedding, linear
from gradloom.nn.functional.losses import cross_entropy, mse_loss
from gradloom.nn.functional.norms import layer_norm, rms_norm
from gradloom.nn.functional.windows import conv2d, max_pool2d

__all__ = [
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "softmax",
]
