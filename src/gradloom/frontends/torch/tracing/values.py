"""PyTorch's types and tensors as ours, and back."""

from typing import Any

import torch
from torch.utils import _pytree

from gradloom.dtypes import Array, DType, as_array
from gradloom.frontends.torch.calls import host_value
from gradloom.tensors.tensor import Tensor

# Wider types are cut to 32 bits.
OUR_TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8",
    torch.int8: "int8",
    torch.int16: "int32",
    torch.int32: "int32",
    torch.int64: "int32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float32",
}
# Our int32 stands for int64, which PyTorch wants for indices and labels.
TORCH_TYPES = {name: getattr(torch, name) for name in OUR_TYPES.values()} | {"int32": torch.int64}


class Unsupported(BaseException):
    """Ends a trace. It is no Exception, so that no `except` in the module takes another path."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


def our_type(dtype: torch.dtype) -> str:
    if dtype not in OUR_TYPES:
        raise Unsupported(f"it uses the type {dtype}", "Compute with real numbers of 8 to 64 bits.")
    return OUR_TYPES[dtype]


def our_array(tensor: torch.Tensor) -> Array:
    return as_array(host_value(tensor), DType(our_type(tensor.dtype))).copy()


def with_torch_tensors(nest: Any) -> Any:
    def converted(x: Tensor) -> torch.Tensor:
        values = x.astype("float32") if x._node.dtype is DType.BFLOAT16 else x
        return torch.from_numpy(values.numpy()).to(TORCH_TYPES[x.dtype.name])

    return _pytree.tree_map_only(Tensor, converted, nest)
