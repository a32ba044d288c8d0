"""Train and run neural networks on the GPU you already have."""

from typing import TYPE_CHECKING

from gradloom import callbacks, data, metrics, models, nn, optim, random
from gradloom.backends.choice import devices, use_device
from gradloom.backends.profiling import profile
from gradloom.errors import GradloomError
from gradloom.models.generation import generate
from gradloom.models.summary import summary
from gradloom.tensors.arithmetic import (
    abs,
    add,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    clip,
    divide,
    equal,
    floor_divide,
    greater,
    greater_equal,
    invert,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    remainder,
    sign,
    subtract,
    where,
)
from gradloom.tensors.compile import compile
from gradloom.tensors.context import no_grad
from gradloom.tensors.creation import (
    arange,
    eye,
    full,
    full_like,
    ones,
    ones_like,
    tensor,
    tril,
    triu,
    zeros,
    zeros_like,
)
from gradloom.tensors.cumulative import cumprod, cumsum, prod
from gradloom.tensors.custom import custom_gradient
from gradloom.tensors.gradients import grad
from gradloom.tensors.indexing import take, take_along_axis
from gradloom.tensors.maths import (
    ceil,
    cos,
    erf,
    exp,
    expm1,
    floor,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    round,
    sin,
    sqrt,
    square,
    tan,
    tanh,
)
from gradloom.tensors.products import matmul
from gradloom.tensors.randomness import seed
from gradloom.tensors.reductions import all, any, argmax, argmin, max, mean, min, std, sum, var
from gradloom.tensors.repeating import repeat, roll, tile
from gradloom.tensors.scan import scan
from gradloom.tensors.shapes import (
    broadcast_to,
    concatenate,
    expand_dims,
    flip,
    moveaxis,
    pad,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
)
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.trigonometry import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cosh,
    sinh,
)
from gradloom.train.fitting import evaluate, fit
from gradloom.train.prediction import predict

if TYPE_CHECKING:
    from gradloom.formats.model_file import load, save
else:

    def __getattr__(name):
        """Model files need safetensors, which a program that only trains need not wait for."""
        if name not in ("load", "save"):
            raise AttributeError(f"module 'gradloom' has no attribute {name!r}")
        from gradloom.formats import model_file

        return getattr(model_file, name)

    def __dir__():
        return __all__


__all__ = [
    "GradloomError",
    "Tensor",
    "abs",
    "add",
    "all",
    "any",
    "arange",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argmax",
    "argmin",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "callbacks",
    "ceil",
    "clip",
    "compile",
    "concatenate",
    "cos",
    "cosh",
    "cumprod",
    "cumsum",
    "custom_gradient",
    "data",
    "devices",
    "divide",
    "equal",
    "erf",
    "evaluate",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "fit",
    "flip",
    "floor",
    "floor_divide",
    "full",
    "full_like",
    "generate",
    "grad",
    "greater",
    "greater_equal",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max",
    "maximum",
    "mean",
    "metrics",
    "min",
    "minimum",
    "models",
    "moveaxis",
    "multiply",
    "negative",
    "nn",
    "no_grad",
    "not_equal",
    "ones",
    "ones_like",
    "optim",
    "pad",
    "power",
    "predict",
    "prod",
    "profile",
    "random",
    "remainder",
    "repeat",
    "reshape",
    "roll",
    "round",
    "save",
    "scan",
    "seed",
    "sign",
    "sin",
    "sinh",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "subtract",
    "sum",
    "summary",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensor",
    "tile",
    "transpose",
    "tril",
    "triu",
    "use_device",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
