"""The real workloads as PyTorch modules that return their own loss, with random weights."""

import importlib

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.real_workloads import Decoder


def _normed_convolution(inputs, outputs):
    return nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)


class _Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        halves = *_normed_convolution(inputs, outputs), *_normed_convolution(outputs, outputs)
        self.layers = nn.Sequential(*halves)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x):
        return self.layers(x) + self.skip(x)


def _doubling(inputs, outputs):
    return nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1)


class UNet(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.down1 = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), _Block(64, 64))
        self.down2 = nn.Sequential(nn.Conv2d(64, 64, 3, 2, 1), _Block(64, 128))
        self.middle = nn.Sequential(
            nn.Conv2d(128, 128, 3, 2, 1), _Block(128, 256), _Block(256, 256), *_doubling(256, 128)
        )
        self.up2 = nn.Sequential(_Block(256, 128), *_doubling(128, 64))
        self.up1 = nn.Sequential(_Block(128, 64), *_normed_convolution(64, 3))

    def forward(self, x):
        first = self.down1(x)
        second = self.down2(first)
        x = self.up2(torch.cat([self.middle(second), second], 1))
        return self.up1(torch.cat([x, first], 1))


class Recommender(nn.Sequential):
    def __init__(self, workload):
        super().__init__(
            nn.Embedding(workload.rows, workload.width),
            nn.Flatten(),
            *(nn.Linear(workload.fields * workload.width, 512), nn.ReLU()),
            *(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 2)),
        )


def _from_transformers(name, workload):
    import transformers

    settings = {"vocab_size": workload.vocab_size, "use_cache": False}
    if isinstance(workload, Decoder):
        settings |= {"max_position_embeddings": workload.tokens, **dict(workload.settings)}
        kind = transformers.AutoModelForCausalLM
    else:
        settings["num_labels"] = workload.classes
        kind = transformers.AutoModelForSequenceClassification
    return kind.from_config(transformers.AutoConfig.for_model(name, **settings))


def _network(workload):
    library, _, name = workload.source.partition(":")
    if library == "torchvision":
        return importlib.import_module("torchvision.models").get_model(name)
    if library == "timm":
        return importlib.import_module("timm").create_model(name)
    if library == "transformers":
        return _from_transformers(name, workload)
    return {"unet": UNet, "recommender": Recommender}[name](workload)


class WithLoss(nn.Module):
    """The same weights every time. Dropout is off unless the workload has it."""

    def __init__(self, workload):
        super().__init__()
        torch.manual_seed(0)
        self.network = _network(workload).train()
        for layer in self.modules():
            if isinstance(layer, nn.Dropout) and not workload.has_dropout:
                layer.p = 0.0

    def forward(self, *batch):
        *arguments, targets = batch
        output = self.network(*arguments)
        output = getattr(output, "logits", output)
        if targets.is_floating_point():
            return F.mse_loss(output, targets)
        return F.cross_entropy(output.flatten(0, -2), targets.flatten())


def initial_weights(workload, has_margins):
    """For the check of agreement. With margins, a BatchNorm keeps each channel well off zero.

    Without, a deep network with BatchNorm amplifies each rounding until it decides many ReLUs, and
    PyTorch misses the f32 tolerance itself. 16 bits are too few for values that far from zero.
    """
    model = WithLoss(workload).requires_grad_(False)
    for layer in model.modules():
        if has_margins and isinstance(layer, nn.BatchNorm2d) and layer.affine:
            layer.weight.fill_(0.1)
            layer.bias[::2], layer.bias[1::2] = 1, -1
    return {name: x.numpy() for name, x in model.named_parameters()}


def as_torch(arrays):
    """PyTorch's indices and labels are int64."""
    return tuple(x if x.is_floating_point() else x.long() for x in map(torch.from_numpy, arrays))
