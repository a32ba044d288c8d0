"""Complex tensors in a trace. A program holds each as pairs of floats: see aten/complex.py."""

from typing import Any

import torch
from torch.utils import _pytree

# They make complex numbers from real ones, as do all whose names start with "fft_".
_MAKERS = frozenset({"complex", "polar", "view_as_complex", "stft"})


def is_complex(value: Any) -> Any:
    """Of a list, the answer for each item."""
    if isinstance(value, list | tuple):
        return [is_complex(item) for item in value]
    return value.is_complex() if isinstance(value, torch.Tensor) else isinstance(value, complex)


def involves_complex(family: str, arguments: Any, keywords: Any) -> bool:
    if family in _MAKERS or family.startswith("fft_"):
        return True
    leaves = _pytree.tree_leaves((arguments, keywords))
    return any(x.is_complex if isinstance(x, torch.dtype) else is_complex(x) for x in leaves)


def stored_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_complex else dtype


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """Of a tensor with real values, and not a fake one."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
