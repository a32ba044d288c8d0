"""ResNet-18 and VGG16, with torchvision's `state_dict` keys. They take images of any size."""

import math
from typing import Any

from gradloom import nn
from gradloom.models.matrices import linear
from gradloom.models.small import outputs_of
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import checked_number, checked_size
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor

_VGG16_STAGES = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
_VGG16_DEVIATION = 0.01  # of the initial weights of its linear layers


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = False
) -> nn.Conv2d:
    """With He's initial weights, scaled so that gradients keep their size through many layers."""
    with initial.shapes_only():
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=bias)
    layer.weight = initial.normal(layer.weight.shape, math.sqrt(2 / (outputs * size * size)))
    if bias:
        layer.bias = initial.constant((outputs,), 0)
    return layer


class BasicBlock(nn.Module):
    """Two convolutions, whose result is added to the input."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.conv1 = _convolution(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = None
        if (stride, inputs) != (1, outputs):
            shortcut = _convolution(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(change + (x if self.downsample is None else self.downsample(x)))


def _stage(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs, 1))


class ResNet18(nn.Module):
    """Images [batch, height, width, in_channels] to logits.

    The usual stem shrinks images to a quarter, which suits 224 x 224. With `small_images`, for
    about 32 x 32, it is one 3 x 3 convolution that keeps their size.
    """

    _argument_names = ("num_classes", "in_channels", "small_images")

    def __init__(
        self, num_classes: int = 1000, in_channels: int = 3, small_images: bool = False
    ) -> None:
        self.in_channels = checked_size(self, "in_channels", in_channels)
        self.small_images = bool(small_images)
        self.conv1 = _convolution(in_channels, 64, *((3, 1) if small_images else (7, 2)))
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool = nn.Identity() if small_images else nn.MaxPool2d(3, 2, 1)
        self.layer1 = _stage(64, 64, 1)
        self.layer2 = _stage(64, 128, 2)
        self.layer3 = _stage(128, 256, 2)
        self.layer4 = _stage(256, 512, 2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(512, checked_size(self, "num_classes", num_classes))

    @property
    def num_classes(self) -> int | None:
        return outputs_of(self.fc)

    def features(self, images: TensorLike) -> Any:
        """[batch, 512]"""
        x = self.maxpool(F.relu(self.bn1(self.conv1(images))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.avgpool(x).squeeze((1, 2))

    def forward(self, images: TensorLike) -> Any:
        return self.fc(self.features(images))


class VGG16(nn.Module):
    """Images [batch, height, width, in_channels], of 32 x 32 or more, to logits."""

    _argument_names = ("num_classes", "in_channels", "dropout")

    def __init__(self, num_classes: int = 1000, in_channels: int = 3, dropout: float = 0.5) -> None:
        classes = checked_size(self, "num_classes", num_classes)
        self.in_channels = inputs = checked_size(self, "in_channels", in_channels)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.features = nn.Sequential()
        for stage in _VGG16_STAGES:
            for outputs in stage:
                self.features.extend([_convolution(inputs, outputs, 3, bias=True), nn.ReLU()])
                inputs = outputs
            self.features.append(nn.MaxPool2d(2))
        self.avgpool = nn.AdaptiveAvgPool2d(7)
        self.flatten = nn.Flatten()
        self.classifier = nn.Sequential(
            *(linear(7 * 7 * 512, 4096, _VGG16_DEVIATION), nn.ReLU(), nn.Dropout(dropout)),
            *(linear(4096, 4096, _VGG16_DEVIATION), nn.ReLU(), nn.Dropout(dropout)),
            linear(4096, classes, _VGG16_DEVIATION),
        )

    @property
    def num_classes(self) -> int | None:
        return outputs_of(self.classifier[-1])

    def forward(self, images: TensorLike) -> Any:
        return self.classifier(self.flatten(self.avgpool(self.features(images))))
