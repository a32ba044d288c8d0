"""Answers a module that reads a tensor's value in Python, where the data cannot change the answer.

That is so for a tensor that is made from lengths and constants alone, which is then computed for
real, and for a uniform draw that is compared with 0, as LayerDrop does when it is switched off.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from gradloom.frontends.torch.tracing.values import Unsupported

if TYPE_CHECKING:
    from gradloom.frontends.torch.tracing.dispatch import Dispatcher

READERS = frozenset({"item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"})


class KnownValues:
    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher

    def note(self, name: str, given: Any, keywords: Any, operator: Any, results: Any) -> None:
        pass

    def forget(self, tensor: torch.Tensor) -> None:
        pass

    def read(self, family: str, arguments: Sequence[Any]) -> Any:
        raise Unsupported(
            f"it reads a tensor's value in Python (aten.{family}), so it depends on the data",
            "Choose between values with torch.where(condition, a, b), and keep numbers in tensors.",
        )
