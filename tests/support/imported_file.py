"""Writes files/imported-v1.*: an imported PyTorch model, with PyTorch's own answers.

Tests open them where PyTorch is not installed. Like every stored format, they are written once.
"""

import json
from pathlib import Path

import torch
from torch import nn

import gradloom as gl


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU())
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, pictures):
        return self.head(self.block(self.stem(pictures).flatten(2).mT).mean(1))


if __name__ == "__main__":
    torch.manual_seed(0)
    path = Path(__file__).parents[1] / "files" / "imported-v1.safetensors"
    module = Classifier()
    module(torch.randn(8, 1, 5, 5) + 1)  # which moves the norm's statistics from their start
    gl.save(gl.import_torch(module.eval(), torch.randn(2, 1, 5, 5)), path)
    inputs = torch.randint(-4, 5, (3, 1, 5, 5)).float()
    example = {"inputs": inputs.int().tolist(), "outputs": module(inputs).tolist()}
    path.with_suffix(".json").write_text(json.dumps(example) + "\n", "utf-8")
