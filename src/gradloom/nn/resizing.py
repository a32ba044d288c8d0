"""The layer that resizes sequences and images."""

from collections.abc import Sequence

from gradloom.nn import functional as F
from gradloom.nn.functional.resizing import Factors, check_resizing
from gradloom.nn.functional.windows import Lengths
from gradloom.nn.module import Module
from gradloom.tensors.ops.axes import whole_numbers
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class Upsample(Module):
    """Resizes [batch, length, channels] or [batch, height, width, channels], as `interpolate`."""

    _argument_names = ("size", "scale_factor", "mode", "align_corners")

    def __init__(
        self,
        size: Lengths | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        check_resizing(size, scale_factor, mode, align_corners)
        self.size = None if size is None else whole_numbers("size", size)
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor or 1]
        self.scale_factor = None if scale_factor is None else tuple(map(float, factors))
        self.mode = mode
        self.align_corners = None if align_corners is None else bool(align_corners)

    def forward(self, input: TensorLike) -> Tensor:
        return F.interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)
