"""Estimates how large each input of a block's matrices is, from the weights alone.

A rounding error in a column is multiplied by that column's input, so rounding to 4 bits should
spare the columns whose inputs are large. llama.cpp measures this on a text, as its importance
matrix. Here the features that enter a norm are taken to be equally large and independent.
"""

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array
from gradloom.models import matrices
from gradloom.models.blocks import MLP, Attention, Block

_ROWS_AT_ONCE = 256


class Importance:
    """It must get a block's matrices in the order of their use, each after its norm is filled."""

    def __init__(self, model: nn.Module) -> None:
        # Layers are known by their ids, so that one which has been replaced can be freed.
        self._roles: dict[int, tuple[Block, str]] = {}
        self._inputs: dict[tuple[int, str], Array] = {}  # of the matrices that are still to come
        for block in (x for x in model.modules() if isinstance(x, Block)):
            if isinstance(block.attention, Attention) and isinstance(block.mlp, MLP):
                for name, layer in block.named_modules():
                    self._roles[id(layer)] = block, name.removesuffix(".base")

    def fill(self, layer: nn.Module, values: Array, replaced: nn.Module | None = None) -> None:
        """As `matrices.fill`, for a layer of the model or one that will replace `replaced`."""
        if isinstance(layer, matrices.Packed) and layer.format == "q4":
            energy = self.energy(layer if replaced is None else replaced, values)
            layer.hold(*matrices.packed(values, "q4", energy))
        else:
            matrices.fill(layer, values)

    def energy(self, layer: nn.Module, values: Array) -> Array | None:
        """The mean square of each input of `layer`, whose matrix is `values`, up to a factor."""
        if id(layer) not in self._roles:
            return None
        block, name = self._roles[id(layer)]
        if name not in ("attention.qkv", "mlp.gate", "mlp.hidden"):
            return self._inputs.pop((id(block), name), None)
        norm = block.attention_norm if name == "attention.qkv" else block.mlp_norm
        if not isinstance(norm, nn.RMSNorm | nn.LayerNorm) or norm.weight is None:
            return None
        energy: Array = np.square(norm.weight.numpy(), dtype=np.float64)
        if name == "attention.qkv":
            # Attention's result is a mean of the values, whose heads several queries share.
            heads, key_heads = block.attention.heads, block.attention.key_heads
            size = len(values) // (heads + 2 * key_heads)
            of_values = _of_outputs(values[-key_heads * size :], energy).reshape(key_heads, size)
            self._inputs[id(block), "attention.output"] = of_values.repeat(
                heads // key_heads, 0
            ).ravel()
        else:  # a gate multiplies the hidden layer
            key = id(block), "mlp.output"
            self._inputs[key] = self._inputs.get(key, 1.0) * _of_outputs(values, energy)
        return energy


def _of_outputs(values: Array, energy: Array) -> Array:
    pieces = (values[at : at + _ROWS_AT_ONCE] for at in range(0, len(values), _ROWS_AT_ONCE))
    return np.concatenate([np.square(rows.astype(np.float64)) @ energy for rows in pieces])
