"""The short path from an eager call to its launch.

A fused function builds its graph in Python, which takes longer than a small kernel runs. But one
that has only computed a result from its arguments will build the same graph whenever they have
the same shapes, types and plain values. So a second such call goes straight to the executable. Its
result's history is built only if somebody asks for it, by running the function then.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from gradloom.backends.device import Device, Executable
from gradloom.dtypes import DType, Shape
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.tensors.context import recording_history
from gradloom.tensors.eager import Data
from gradloom.tensors.tensor import Link, Tensor

_MOST_KEPT = 512
_PLAIN = frozenset({type(None), bool, int, str})
# Tensors that mean nothing but their values. state.py adds parameters and buffers.
TENSOR_TYPES: set[type] = {Tensor}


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


class _LateHistory(Sequence[Link]):
    """The links of a result that took the short path."""

    __slots__ = ("_function", "_links", "_names", "_node", "_values")

    def __init__(
        self, function: Callable[..., Any], values: list[Any], names: Sequence[str], node: Node
    ) -> None:
        self._function, self._values, self._names, self._node = function, values, names, node
        self._links: Sequence[Link] | None = None

    def _built(self) -> Sequence[Link]:
        if self._links is None:
            count = len(self._values) - len(self._names)
            keywords = dict(zip(self._names, self._values[count:], strict=True))
            with recording_history():
                result = self._function(*self._values[:count], **keywords)
            result._node = self._node  # a rule may hold the result, which is computed already
            self._links = result._links
        return self._links

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._built())

    def __iter__(self) -> Iterator[Link]:
        return iter(self._built())

    def __getitem__(self, index: Any) -> Any:
        return self._built()[index]


class Shortcut(NamedTuple):
    executable: Executable
    sources: list[int]  # for each input of the graph, the number of its argument
    shape: Shape
    dtype: DType
    has_history: bool

    def run(
        self,
        function: Callable[..., Any],
        values: Sequence[Any],
        names: Sequence[str],
        device: Device,
    ) -> Tensor:
        """`values` are all the arguments, and `names` are the keywords of the last ones."""
        executable, sources, shape, dtype, has_history = self
        (storage,) = executable.run([values[at]._node.attribute.on(device) for at in sources])
        result = Tensor._of(node := Node(Op.INPUT, (), shape, dtype, Data(storage)))
        if has_history:
            # A parameter may have moved by the time that the history is built.
            held = [x._snapshot() if isinstance(x, Tensor) else x for x in values]
            result._links = _LateHistory(function, held, names, node)
        return result


# By the function, the device, whether history is kept, the keywords and the signature.
shortcuts: dict[Hashable, Shortcut] = {}


def remember(
    key: Hashable,
    values: Sequence[Any],
    result: Tensor,
    inputs: Sequence[Node],
    executable: Executable,
) -> None:
    """Keep a shortcut, if the graph's `inputs` are all arguments, and no two of those are one."""
    tensors = [(x._node, at) for at, x in enumerate(values) if isinstance(x, Tensor)]
    numbers = dict(tensors)
    if len(numbers) < len(tensors) or not all(node in numbers for node in inputs):
        return
    if len(shortcuts) >= _MOST_KEPT:
        shortcuts.clear()  # one call of each operation fills it again
    sources = [numbers[node] for node in inputs]
    shortcuts[key] = Shortcut(
        executable, sources, result.shape, result._node.dtype, bool(result._links)
    )
