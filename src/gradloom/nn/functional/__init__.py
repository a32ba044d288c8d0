"""What layers compute, as plain functions. Channels and classes come last."""

from typing import TYPE_CHECKING

from gradloom.nn.functional.activations import (
    dropout,
    dropout1d,
    dropout2d,
    dropout3d,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log_softmax,
    mish,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softmax,
    softplus,
    tanh,
)
from gradloom.nn.functional.attention import scaled_dot_product_attention
from gradloom.nn.functional.class_losses import cross_entropy, nll_loss
from gradloom.nn.functional.convolutions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from gradloom.nn.functional.ctc import ctc_loss
from gradloom.nn.functional.dense import embedding, linear, one_hot
from gradloom.nn.functional.instance_norms import instance_norm
from gradloom.nn.functional.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mean_bias_loss,
    mse_loss,
    smooth_l1_loss,
)
from gradloom.nn.functional.norms import batch_norm, group_norm, layer_norm, rms_norm
from gradloom.nn.functional.patches import fold, pixel_shuffle, pixel_unshuffle, unfold
from gradloom.nn.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from gradloom.nn.functional.resizing import interpolate
from gradloom.nn.functional.sampling import affine_grid, grid_sample
from gradloom.nn.functional.similarity import cosine_similarity, normalize
from gradloom.tensors.pytorch_hints import refuse_in_package

if not TYPE_CHECKING:  # or the type checker would accept any attribute

    def __getattr__(name):
        refuse_in_package(__name__, name)


__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "embedding",
    "fold",
    "gelu",
    "grid_sample",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mean_bias_loss",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "tanh",
    "unfold",
]
