"""Layers that normalise over the last axes, over groups of channels, or over the batch."""

from collections.abc import Sequence
from typing import ClassVar

from gradloom.dtypes import DType, Shape
from gradloom.errors import ShapeError, UsageError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import checked_channels, checked_number, checked_size
from gradloom.nn.module import Module
from gradloom.tensors.context import Flag
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor


class _Norm(Module):
    def __init__(self, normalized_shape: int | Sequence[int], elementwise_affine: bool) -> None:
        is_shape = isinstance(normalized_shape, Sequence) and len(normalized_shape) > 0
        lengths = normalized_shape if is_shape else [normalized_shape]
        assert isinstance(lengths, Sequence)
        self.normalized_shape: Shape = tuple(
            checked_size(self, "normalized_shape", length) for length in lengths
        )
        self.elementwise_affine = bool(elementwise_affine)
        self.weight = initial.constant(self.normalized_shape, 1) if elementwise_affine else None

    def _checked_input(self, input: TensorLike) -> Tensor:
        x, name = as_tensor(input), type(self).__name__
        last = x.shape[-len(self.normalized_shape) :]
        if last != self.normalized_shape:
            raise ShapeError(
                f"{name} expects an input that ends in {self.normalized_shape}, but got shape "
                f"{x.shape}. Use {name}({last[0] if len(last) == 1 else last})."
            )
        return x


class LayerNorm(_Norm):
    """Gives the last axes mean 0 and variance 1, then scales and shifts them."""

    _argument_names = ("normalized_shape", "eps", "elementwise_affine", "bias")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = checked_number(self, "eps", eps)
        has_bias = elementwise_affine and bias
        self.bias = initial.constant(self.normalized_shape, 0) if has_bias else None

    def forward(self, input: TensorLike) -> Tensor:
        x = self._checked_input(input)
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, then scales them."""

    _argument_names = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = None if eps is None else checked_number(self, "eps", eps)

    def forward(self, input: TensorLike) -> Tensor:
        return F.rms_norm(self._checked_input(input), self.normalized_shape, self.weight, self.eps)


class GroupNorm(Module):
    """Gives each group of an example's channels mean 0 and variance 1, then scales and shifts."""

    _argument_names = ("num_groups", "num_channels", "eps", "affine", "bias")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = checked_size(self, "num_groups", num_groups)
        self.num_channels = checked_size(self, "num_channels", num_channels)
        self.eps, self.affine = checked_number(self, "eps", eps), bool(affine)
        if self.num_channels % self.num_groups:
            raise UsageError(
                f"GroupNorm's groups share the channels equally, but {num_groups} does not divide "
                f"{num_channels}. Choose a number that does."
            )
        self.weight = initial.constant((self.num_channels,), 1) if affine else None
        self.bias = initial.constant((self.num_channels,), 0) if affine and bias else None

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        if x.ndim < 2 or x.shape[-1] != self.num_channels:
            raise ShapeError(
                f"{type(self).__name__} expects [batch, ..., {self.num_channels}], but got shape "
                f"{x.shape}. Put the channels last, or change num_channels."
            )
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class ChannelNorm(Module):
    """The weights and running statistics that batch and instance normalisation share."""

    _argument_names = ("num_features", "eps", "momentum", "affine", "track_running_stats", "bias")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = checked_size(self, "num_features", num_features)
        self.eps = checked_number(self, "eps", eps)
        self.momentum = None if momentum is None else checked_number(self, "momentum", momentum, 1)
        self.affine, self.track_running_stats = bool(affine), bool(track_running_stats)
        shape, tracks = (self.num_features,), self.track_running_stats
        self.weight = initial.constant(shape, 1) if affine else None
        self.bias = initial.constant(shape, 0) if affine and bias else None
        self.running_mean = initial.buffer(shape, 0) if tracks else None
        self.running_var = initial.buffer(shape, 1) if tracks else None
        self.num_batches_tracked = initial.buffer((), 0, DType.INT32) if tracks else None
        self._statistics_frozen = Flag(False)

    @property
    def statistics_frozen(self) -> bool:
        """Whether it uses and keeps its running statistics in train mode too, as after freeze()."""
        return self._statistics_frozen.get()

    @statistics_frozen.setter
    def statistics_frozen(self, frozen: bool) -> None:
        self._statistics_frozen.set(bool(frozen))

    def _keep_statistics(self, keep: bool) -> None:
        self.statistics_frozen = keep


class BatchNorm(ChannelNorm):
    """Gives each channel mean 0 and variance 1, then scales and shifts it.

    In train mode it uses the batch's statistics, and keeps running ones for eval mode. With
    `momentum=None` those are the mean over all the batches so far.
    """

    def _checked_input(self, input: TensorLike) -> Tensor:
        raise NotImplementedError

    def forward(self, input: TensorLike) -> Tensor:
        x, seen = self._checked_input(input), self.num_batches_tracked
        states = self.running_mean, self.running_var, self.weight, self.bias
        if seen is None or not self.training or self.statistics_frozen:
            return F.batch_norm(x, *states, training=seen is None, eps=self.eps)
        momentum = 1 / (seen + 1) if self.momentum is None else self.momentum
        result = F.batch_norm(x, *states, training=True, momentum=momentum, eps=self.eps)
        seen.assign(seen + 1)
        return result


class BatchNorm1d(BatchNorm):
    """Batch normalisation of [batch, features] or [batch, length, features]."""

    def _checked_input(self, input: TensorLike) -> Tensor:
        x, name = as_tensor(input), type(self).__name__
        if x.ndim > 2:
            return checked_channels(self, x, 1, self.num_features)
        if x.shape[1:] != (self.num_features,):
            remedy = f"Use nn.{name}({x.shape[1]})." if x.ndim == 2 else "Add a batch axis."
            raise ShapeError(
                f"{name} expects [batch, {self.num_features}], but got shape {x.shape}. {remedy}"
            )
        return x


class BatchNorm2d(BatchNorm):
    """Batch normalisation of images [batch, height, width, features]."""

    def _checked_input(self, input: TensorLike) -> Tensor:
        return checked_channels(self, input, 2, self.num_features)


class BatchNorm3d(BatchNorm):
    """Batch normalisation of volumes [batch, depth, height, width, features]."""

    def _checked_input(self, input: TensorLike) -> Tensor:
        return checked_channels(self, input, 3, self.num_features)


class InstanceNorm(ChannelNorm):
    """Gives each channel of each example mean 0 and variance 1.

    With `track_running_stats`, eval mode uses the running statistics instead.
    """

    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias)

    def forward(self, input: TensorLike) -> Tensor:
        x = checked_channels(self, input, self._rank, self.num_features)
        states = self.running_mean, self.running_var, self.weight, self.bias
        uses_own = not self.track_running_stats or (self.training and not self.statistics_frozen)
        return F.instance_norm(x, *states, uses_own, self.momentum or 0.0, self.eps)


class InstanceNorm1d(InstanceNorm):
    """Instance normalisation of [batch, length, features]."""

    _rank = 1


class InstanceNorm2d(InstanceNorm):
    """Instance normalisation of [batch, height, width, features]."""

    _rank = 2


class InstanceNorm3d(InstanceNorm):
    """Instance normalisation of [batch, depth, height, width, features]."""

    _rank = 3
