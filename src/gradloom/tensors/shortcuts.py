"""The short path from an eager call to its launch.

A fused function builds its graph in Python, which takes longer than a small kernel runs. But one
that has only computed a result from its arguments will build the same graph whenever they have
the same shapes, types and plain values. So a second such call goes straight to the executable. Its
result's history is built only if somebody asks for it, by running the function then.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gradloom import settings
from gradloom.backends.device import Device, Executable
from gradloom.dtypes import DType, Shape
from gradloom.graph.node import Graph, Node, capture
from gradloom.graph.ops import Op
from gradloom.tensors.autograd.weighting import Weight, WeightedLoss, weight_of, with_weight
from gradloom.tensors.context import context, recording_history
from gradloom.tensors.eager import Data
from gradloom.tensors.tensor import Link, Tensor

_MOST_KEPT = 512
_PLAIN = frozenset({type(None), bool, int, str})
# Tensors that mean nothing but their values. state.py adds parameters and buffers.
TENSOR_TYPES: set[type] = {Tensor}


def takes_shortcuts() -> bool:
    return not (context.is_observed or settings.finds_nan())


def _described(value: Any) -> object:
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    if kind is float:
        return float.hex(value)  # which tells 0.0 from -0.0
    if kind is tuple:
        items = tuple(map(_described, value))
        return None if None in items else items
    return None


def signature_of(values: Sequence[Any]) -> tuple[object, ...] | None:
    """All that a graph can depend on in these arguments. None if one is of another kind."""
    signature: list[object] = []
    for value in values:
        if type(value) in TENSOR_TYPES:
            node = value._node
            if type(node.attribute) is not Data:
                return None
            signature.append((node.dtype, node.shape))
        elif (described := _described(value)) is not None:
            signature.append(described)
        else:
            return None
    return tuple(signature)


class LateHistory(Sequence[Link]):
    """The links of a result that took a short path, which are built when they are first read."""

    __slots__ = ("_build", "_links", "_node", "call")

    def __init__(self, build: Callable[[], Tensor], node: Node, call: "Call | None" = None) -> None:
        """`build` makes the result again, with its history. `node` holds the result's value."""
        self._build, self._node, self.call = build, node, call
        self._links: Sequence[Link] | None = None

    def _built(self) -> Sequence[Link]:
        if self._links is None:
            with recording_history():
                result = self._build()
            result._node = self._node  # a rule may hold the result, which is computed already
            self._links = self._links or result._links  # another thread may be walking its own
        return self._links

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._built())

    def __iter__(self) -> Iterator[Link]:
        return iter(self._built())

    def __getitem__(self, index: Any) -> Any:
        return self._built()[index]


class CallKey(NamedTuple):
    """Calls with equal keys build equal graphs."""

    function: Callable[..., Any]
    keywords: tuple[str, ...]  # of the last arguments
    signature: tuple[object, ...]
    device: Device
    keeps_history: bool


class Call(NamedTuple):
    key: CallKey
    values: Sequence[Any]  # all the arguments

    def again(self) -> Any:
        count = len(self.values) - len(self.key.keywords)
        keywords = dict(zip(self.key.keywords, self.values[count:], strict=True))
        return self.key.function(*self.values[:count], **keywords)


class Shortcut(NamedTuple):
    executable: Executable
    sources: list[int]  # for each input of the graph, the number of its argument
    shape: Shape
    dtype: DType
    has_history: bool
    weigh: Callable[[Sequence[Any]], Weight] | None  # gives a loss its weight, from the arguments

    def run(self, key: CallKey, values: Sequence[Any]) -> Tensor:
        executable, sources, shape, dtype, has_history, weigh = self
        device = key.device
        (storage,) = executable.run([values[at]._node.attribute.on(device) for at in sources])
        result = Tensor._of(node := Node(Op.INPUT, (), shape, dtype, Data(storage)))
        if has_history or weigh:
            # A parameter may have moved by the time that the history or the weight is needed.
            values = [x._snapshot() if isinstance(x, Tensor) else x for x in values]
        if has_history:
            call = Call(key, values)
            result._links = LateHistory(call.again, node, call)
        return with_weight(result, weigh(values)) if weigh else result


shortcuts: dict[CallKey, Shortcut] = {}


def _weighing(weight: Weight, numbers: dict[Node, int]) -> Callable[[Sequence[Any]], Weight] | None:
    """A weight is seldom used, so it stays a graph. None unless the arguments decide it."""
    if not isinstance(weight.value, Tensor):
        return lambda _: weight
    graph, inputs = capture([weight.value._node])
    if not all(node in numbers for node in inputs):
        return None
    sources, empty = [numbers[node] for node in inputs], weight._replace(value=0)

    def weigh(values: Sequence[Any]) -> Weight:
        (node,) = applied(graph, (values[at]._node for at in sources))
        return empty._replace(value=Tensor._of(node))

    return weigh


def applied(graph: Graph, inputs: Iterable[Node]) -> list[Node]:
    """The outputs of a copy of `graph` that takes these nodes."""
    remaining, copies = iter(inputs), list[Node]()
    for op, operands, shape, dtype, attribute in graph.flat_nodes:
        own = tuple([copies[at] for at in operands])
        copies.append(next(remaining) if op is Op.INPUT else Node(op, own, shape, dtype, attribute))
    return [copies[at] for at in graph.outputs]


def remember(
    key: CallKey,
    values: Sequence[Any],
    result: Tensor,
    inputs: Sequence[Node],
    executable: Executable,
    _: Sequence[Node],
) -> None:
    """Keep a shortcut, if the graph's `inputs` are all arguments, and no two of those are one."""
    tensors = [(x._node, at) for at, x in enumerate(values) if isinstance(x, Tensor)]
    numbers, weight = dict(tensors), weight_of(result)
    if len(numbers) < len(tensors) or not all(node in numbers for node in inputs):
        return
    weigh = weight and _weighing(weight, numbers)
    if type(result) is not (WeightedLoss if weigh else Tensor):
        return
    if len(shortcuts) >= _MOST_KEPT:
        shortcuts.clear()  # one call of each operation fills it again
    sources, node = [numbers[node] for node in inputs], result._node
    shortcuts[key] = Shortcut(
        executable, sources, node.shape, node.dtype, bool(result._links), weigh
    )
