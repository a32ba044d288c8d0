"""Which of a file's tensors are parameters, which are buffers, and which stay on the host.

ONNX does not say which initialisers were trained, so this judges each by how the graph uses it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import Array, is_float
from gradloom.frontends.onnx.graph import MOST_HOST_NUMBERS, Body, Node, Weight
from gradloom.frontends.onnx.host import static_names
from gradloom.frontends.onnx.model import free_keys

_MOST_STATIC_NUMBERS = 2**16
_MASK_SIZE = 1e4  # An attention mask adds at least this, and no trained weight is as large.
_STATISTIC = re.compile(r"(running|moving)_(mean|var)|inv_freq")

# Operators that pass their first operand on, rearranged.
_VIEWS = {"Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# The places of the operands that a layer has learnt.
_LEARNT = {
    **dict.fromkeys(["Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu"], (1, 2)),
    **dict.fromkeys(["BatchNormalization", "GroupNormalization", "InstanceNormalization"], (1, 2)),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], (1, 2)),
}
# The places of statistics, bounds, fill values, scales of quantisation and initial states.
_FIXED = {
    "BatchNormalization": (3, 4),
    **dict.fromkeys(["Sub", "Div", "Pow", "QuantizeLinear", "DequantizeLinear"], (1,)),
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], (0, 1)),
    **dict.fromkeys(["Max", "Min"], (0, 1)),
    **dict.fromkeys(["Clip", "RotaryEmbedding"], (1, 2)),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "OneHot"], (2,)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (5, 6)),
    "Attention": (3,),
}


class Stored(NamedTuple):
    array: Array
    is_initialiser: bool  # and not a Constant node
    trains: bool | None  # if the file says


def sort_out(
    body: Body, stored: Mapping[str, Stored]
) -> tuple[dict[str, Array], dict[str, Weight]]:
    """The constants, and the weights."""
    static, uses = static_names(body), _Uses(body)
    constants, trains = {}, {}
    for name, (array, is_initialiser, said) in stored.items():
        may_train = is_initialiser and is_float(array.dtype)
        if name in static and array.size <= _MOST_STATIC_NUMBERS:
            constants[name] = array
        elif may_train and (_was_trained(name, array, uses) if said is None else said):
            trains[name] = True
        elif array.size > (1 if may_train else MOST_HOST_NUMBERS):
            trains[name] = False
        else:
            constants[name] = array
    keys = free_keys(trains)
    return constants, {
        name: Weight(keys[name], stored[name].array.dtype.name, stored[name].array.shape, does)
        for name, does in trains.items()
    }


class _Uses:
    def __init__(self, body: Body) -> None:
        self.makers = {name: node for node in body.walk() for name in node.outputs if name}
        self._readers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        for node in body.walk():
            for place, name in enumerate(node.inputs):
                self._readers[name].append((node, place))

    def of(self, name: str) -> Iterable[tuple[Node, int]]:
        """Each node that computes with the value, through any views, and the operand's place."""
        pending, seen = [name], {name}
        while pending:
            for node, place in self._readers[pending.pop()]:
                if node.operator not in _VIEWS or place:
                    yield node, place
                elif node.outputs[0] not in seen:
                    seen.add(node.outputs[0])
                    pending.append(node.outputs[0])


def _was_trained(name: str, array: Array, uses: _Uses) -> bool:
    places = list(uses.of(name))
    if _STATISTIC.search(name) or any(at in _FIXED.get(node.operator, ()) for node, at in places):
        return False
    if any(at in _LEARNT.get(node.operator, ()) for node, at in places):
        return True
    # Added to a product, it is a bias. Any other single number is an epsilon, a scale or the like.
    added_to = (
        uses.makers.get(x) for node, _ in places if node.operator == "Add" for x in node.inputs
    )
    is_bias = array.ndim > 0 and any(x and x.operator in ("MatMul", "Conv") for x in added_to)
    is_mask = not np.abs(array.astype(np.float32)).max(initial=0) < _MASK_SIZE
    return not is_mask and (is_bias or array.size > 1)
