"""The operators of ai.onnx.ml that skl2onnx puts around a network or a linear model."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from gradloom.frontends.onnx.operators.table import operator
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.maths import as_float, sqrt
from gradloom.tensors.tensor import Tensor


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(x: Tensor, indices: Tensor) -> Tensor:
    picked = take(x, indices.flatten(), -1)
    return picked[None] if x.ndim == 1 else picked


@operator("ai.onnx.ml.Scaler")
def scale_features(
    x: Tensor, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)
) -> Tensor:
    return (as_float(x) - np.array(offset)) * np.array(scale)


@operator("ai.onnx.ml.Binarizer")
def binarise(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return (x > threshold).astype(x.dtype)


@operator("ai.onnx.ml.Normalizer")
def normalise(x: Tensor, *, norm: Literal["L1", "L2"]) -> Tensor:
    x = as_float(x)
    total = (abs(x) if norm == "L1" else x * x).sum(-1, keepdims=True)
    total = where(total == 0, 1, total)
    return x / (total if norm == "L1" else sqrt(total))
