"""Einstein summation, as transposes and batched matrix products of two operands at a time."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradloom.dtypes import HALVES, DType
from gradloom.errors import ShapeError, UsageError
from gradloom.tensors.ops.promotion import cast, promote, widened
from gradloom.tensors.ops.shapes import broadcast_to, moveaxis
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Tensor

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a label for each axis. The axes of an ellipsis are "...1", "...0"."""

    tensor: Tensor
    labels: tuple[str, ...]

    def arranged(self, *groups: Sequence[str]) -> Tensor:
        """The tensor with one axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        moved = moveaxis(self.tensor, [*itertools.chain(*axes)], range(self.tensor.ndim))
        return moved.reshape([math.prod(self.tensor.shape[at] for at in own) for own in axes])


def _ellipsis(count: int) -> list[str]:
    """Its axes are numbered from the right, as broadcasting aligns them."""
    return [f"...{number}" for number in reversed(range(count))]


def _parts(term: str, equation: str) -> tuple[str, bool, str]:
    if (match := _TERM.fullmatch(term)) is None:
        raise UsageError(
            f"Each term of einsum has letters and at most one '...', but {equation!r} has {term!r}."
        )
    return match[1], bool(match[2]), match[3]


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    """The labelled operands, and the labels of the result."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(tensors):
        raise UsageError(
            f"einsum's {equation!r} has {inputs.count(',') + 1} operands, but got {len(tensors)}."
        )
    terms, spread = [], 0
    for text, tensor in zip(inputs.split(","), tensors, strict=True):
        before, has_ellipsis, after = _parts(text, equation)
        spare = tensor.ndim - len(before + after)
        if spare < 0 or (spare and not has_ellipsis):
            raise ShapeError(
                f"einsum needs one letter an axis, but got {text!r} for shape {tensor.shape}."
            )
        terms.append(_Term(tensor, (*before, *_ellipsis(spare), *after)))
        spread = max(spread, spare)
    counts = Counter(letter for letter in inputs if letter.isalpha())
    if not arrow:
        return terms, _ellipsis(spread) + sorted(x for x in counts if counts[x] == 1)
    before, has_ellipsis, after = _parts(output, equation)
    if len(set(before + after) & set(counts)) != len(before + after):
        raise UsageError(
            f"The result of einsum takes each letter once, from the operands, but got {equation!r}."
        )
    return terms, [*before, *_ellipsis(spread if has_ellipsis else 0), *after]


def _extents(terms: Iterable[_Term], equation: str) -> dict[str, int]:
    """Each label's length. Between operands, a length of 1 broadcasts."""
    extents: dict[str, int] = {}
    for tensor, labels in terms:
        own: dict[str, int] = {}
        for label, extent in zip(labels, tensor.shape, strict=True):
            known = own.get(label, extents.get(label, 1))
            if known != extent and (label in own or 1 not in (known, extent)):
                raise ShapeError(
                    f"In einsum's {equation!r}, {label.rstrip('0123456789')!r} stands for axes of "
                    f"lengths {known} and {extent}. Check the order of the operands' axes."
                )
            own[label] = extent
        extents.update({x: n for x, n in own.items() if n != 1 or x not in extents})
    return extents


def _diagonals(term: _Term) -> _Term:
    """The term with each label once."""
    for label, count in Counter(term.labels).items():
        if count > 1:
            axes = [at for at, own in enumerate(term.labels) if own == label]
            moved = moveaxis(term.tensor, axes, range(count))
            extent, others = moved.shape[0], moved.shape[count:]
            stride = sum(extent**power for power in range(count))
            diagonal = moved.reshape(extent**count, *others)[::stride]
            term = _Term(diagonal, (label, *(x for x in term.labels if x != label)))
    return term


def _summed(term: _Term, needed: set[str]) -> _Term:
    axes = [at for at, label in enumerate(term.labels) if label not in needed]
    tensor = term.tensor.sum(axes) if axes else term.tensor
    return _Term(tensor, tuple(label for label in term.labels if label in needed))


def _contracted(a: _Term, b: _Term, needed: set[str], extents: dict[str, int]) -> _Term:
    batch = [x for x in a.labels if x in b.labels and x in needed]
    summed = [x for x in a.labels if x in b.labels and x not in needed]
    rows, columns = ([x for x in p.labels if x not in q.labels] for p, q in ((a, b), (b, a)))
    left, right = a.arranged(batch, rows, summed), b.arranged(batch, summed, columns)
    if not summed:
        product = left * right
    elif not rows and not columns:
        product = (left[:, 0] * right[..., 0]).sum(1)
    else:
        product = left @ right if batch else left[0] @ right[0]
    labels = (*batch, *rows, *columns)
    return _Term(product.reshape([extents[label] for label in labels]), labels)


@fused
def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """Products and sums over labelled axes, such as "bij,bjk->bik", with NumPy's notation.

    Of several operands, the pair with the smallest product is multiplied first.
    """
    if not isinstance(subscripts, str):
        raise UsageError(
            f"einsum takes a text such as 'ij,jk->ik' first, but got {type(subscripts).__name__}."
        )
    tensors = promote(*operands)
    terms, output = _parse(subscripts, [*map(widened, tensors)])
    extents = _extents(terms, subscripts)
    dtype = tensors[0]._node.dtype
    if dtype not in HALVES:
        terms = [_Term(promote(x, at_least=DType.INT32)[0], labels) for x, labels in terms]
    terms = [_Term(broadcast_to(x, [extents[n] for n in own]), own) for x, own in terms]
    terms = [*map(_diagonals, terms)]

    def needed_without(*left_out: int) -> set[str]:
        others = (term.labels for at, term in enumerate(terms) if at not in left_out)
        return set(output).union(*others)

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        """The size of the pair's product, and then its multiplications."""
        labels = {*terms[pair[0]].labels, *terms[pair[1]].labels}
        kept = labels & needed_without(*pair)
        return math.prod(extents[x] for x in kept), math.prod(extents[x] for x in labels)

    terms = [_summed(term, needed_without(at)) for at, term in enumerate(terms)]
    while len(terms) > 1:
        first, second = min(itertools.combinations(range(len(terms)), 2), key=cost)
        product = _contracted(terms[first], terms[second], needed_without(first, second), extents)
        terms[first] = product
        del terms[second]
    result = terms[0].arranged(*([label] for label in output))
    return cast(result, dtype) if dtype in HALVES or dtype is DType.BOOL else result
