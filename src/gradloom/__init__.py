"""Train and run neural networks on the GPU you already have."""

import importlib
from typing import TYPE_CHECKING

from gradloom import startup as startup

# isort: split
from gradloom import callbacks, data, fft, metrics, models, nn, optim, random
from gradloom.backends.choice import devices, use_device
from gradloom.backends.profiling import profile
from gradloom.errors import GradloomError
from gradloom.models.generation import chat, generate
from gradloom.models.language_model import lora
from gradloom.models.summary import summary
from gradloom.recipes.image import image_recipe
from gradloom.recipes.table.recipe import table_recipe
from gradloom.tensors.autograd.custom import custom_gradient
from gradloom.tensors.autograd.gradients import grad
from gradloom.tensors.context import no_grad
from gradloom.tensors.fourier.short_time import istft, stft
from gradloom.tensors.ops.algebra import cdist, diag, diagonal, norm, outer, trace
from gradloom.tensors.ops.arithmetic import (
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
from gradloom.tensors.ops.creation import (
    arange,
    eye,
    full,
    full_like,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tensor,
    tril,
    triu,
    zeros,
    zeros_like,
)
from gradloom.tensors.ops.cumulative import cumprod, cumsum, prod
from gradloom.tensors.ops.einsum import einsum
from gradloom.tensors.ops.indexing import take, take_along_axis
from gradloom.tensors.ops.maths import (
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
    nan_to_num,
    round,
    rsqrt,
    sin,
    sqrt,
    square,
    tan,
    tanh,
    trunc,
)
from gradloom.tensors.ops.products import matmul
from gradloom.tensors.ops.randomness import seed
from gradloom.tensors.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    logsumexp,
    max,
    mean,
    min,
    std,
    sum,
    var,
)
from gradloom.tensors.ops.repeating import repeat, roll, tile
from gradloom.tensors.ops.scattering import (
    bincount,
    put_along_axis,
    scatter,
    scatter_add,
    segment_sum,
)
from gradloom.tensors.ops.selecting import nonzero, unique
from gradloom.tensors.ops.shapes import (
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
from gradloom.tensors.ops.sorting import argsort, median, searchsorted, sort, topk
from gradloom.tensors.ops.trigonometry import (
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
from gradloom.tensors.pytorch_hints import refuse_in_package
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile
from gradloom.tensors.tracing.scan import scan
from gradloom.train.checkpoints.keeper import Checkpoint
from gradloom.train.distributed.processes import is_first_process
from gradloom.train.fitting import evaluate, fit
from gradloom.train.prediction import predict

__version__ = "0.1.0"

# These need libraries that a program which only trains need not wait for.
_LATE = {
    "Watch": "watch",
    "export_gguf": "formats.gguf.writing",
    "explain": "recipes.table.explanation",
    "export_huggingface": "formats.huggingface.writing",
    "export_peft": "formats.huggingface.adapters",
    "export_onnx": "formats.exporting",
    "export_web": "formats.web",
    "fine_tuning_recipe": "recipes.fine_tuning",
    "from_torch": "frontends.torch.weights",
    "import_torch": "frontends.torch.importing",
    "load": "formats.loading",
    "pretrained_resnet18": "formats.pretrained",
    "save": "formats.model_file",
    "text_recipe": "recipes.text",
}

if TYPE_CHECKING:
    from gradloom import sklearn as sklearn
    from gradloom.formats.exporting import export_onnx
    from gradloom.formats.gguf.writing import export_gguf
    from gradloom.formats.huggingface.adapters import export_peft
    from gradloom.formats.huggingface.writing import export_huggingface
    from gradloom.formats.loading import load
    from gradloom.formats.model_file import save
    from gradloom.formats.pretrained import pretrained_resnet18
    from gradloom.formats.web import export_web
    from gradloom.frontends.torch.importing import import_torch
    from gradloom.frontends.torch.weights import from_torch
    from gradloom.recipes.fine_tuning import fine_tuning_recipe
    from gradloom.recipes.table.explanation import explain
    from gradloom.recipes.text import text_recipe
    from gradloom.watch import Watch
else:

    def __getattr__(name):
        if name == "sklearn":  # it needs scikit-learn, so `import *` leaves it out
            return importlib.import_module("gradloom.sklearn")
        if name not in _LATE:
            refuse_in_package(__name__, name)
        return getattr(importlib.import_module(f"gradloom.{_LATE[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "Checkpoint",
    "GradloomError",
    "Tensor",
    "Watch",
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
    "argsort",
    "bincount",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "broadcast_to",
    "callbacks",
    "cdist",
    "ceil",
    "chat",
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
    "diag",
    "diagonal",
    "divide",
    "einsum",
    "equal",
    "erf",
    "evaluate",
    "exp",
    "expand_dims",
    "explain",
    "expm1",
    "export_gguf",
    "export_huggingface",
    "export_onnx",
    "export_peft",
    "export_web",
    "eye",
    "fft",
    "fine_tuning_recipe",
    "fit",
    "flip",
    "floor",
    "floor_divide",
    "from_torch",
    "full",
    "full_like",
    "generate",
    "grad",
    "greater",
    "greater_equal",
    "image_recipe",
    "import_torch",
    "invert",
    "is_first_process",
    "isfinite",
    "isinf",
    "isnan",
    "istft",
    "less",
    "less_equal",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "lora",
    "matmul",
    "max",
    "maximum",
    "mean",
    "median",
    "meshgrid",
    "metrics",
    "min",
    "minimum",
    "models",
    "moveaxis",
    "multiply",
    "nan_to_num",
    "negative",
    "nn",
    "no_grad",
    "nonzero",
    "norm",
    "not_equal",
    "ones",
    "ones_like",
    "optim",
    "outer",
    "pad",
    "power",
    "predict",
    "pretrained_resnet18",
    "prod",
    "profile",
    "put_along_axis",
    "random",
    "remainder",
    "repeat",
    "reshape",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scan",
    "scatter",
    "scatter_add",
    "searchsorted",
    "seed",
    "segment_sum",
    "sign",
    "sin",
    "sinh",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stft",
    "subtract",
    "sum",
    "summary",
    "swapaxes",
    "table_recipe",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensor",
    "text_recipe",
    "tile",
    "topk",
    "trace",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "unique",
    "use_device",
    "var",
    "where",
    "zeros",
    "zeros_like",
]
