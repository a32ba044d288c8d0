"""Rematerialisation: makes an activation again in the backward pass, so that it need not be kept.

An activation function's result, or a norm's, is a few maps of its input. The input is kept anyway,
and the kernel that makes its gradient loads it. So that kernel, the *host*, can make the result
again without loading anything large. The result has two kinds of late reader:

- The host itself, as in a gated MLP's gradient, which then loads one tensor less. Or a map near the
  host, which loads the input in place of the result.
- The next layer's weight gradient, which is a product and needs its operand stored. The host then
  stores the result a second time. That is free if it saves the host a load. Otherwise it is done
  only where a product's arithmetic hides most of the store, in a step that is short of memory.

Only fusion knows what is stored and who loads it, so this works from its groups and is no pass.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradloom.compiler.comparisons import must_repeat_exactly
from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.fusion.kinds import Kind, kind_of
from gradloom.compiler.rewriting import substitute
from gradloom.dtypes import FLOATS, DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, Op

_SMALLEST = 2**20  # elements of an activation
# Storing activations again takes a little time. It is for a step that keeps more bytes than a card
# of 4 GiB has free, and only if it saves this share of them.
_MUCH_MEMORY = 7 * 2**29
_SHARE_WORTH_SAVING = 0.05
_SMALL_SHARE = 16  # a source is small if the activation is so many times larger
_MOST_MAPS = 32
_SHORTEST_WAIT = 8  # kernels between an activation's maker and its host
_HOSTS = (Kind.MAP, Kind.ROWS, Kind.MATMUL, Kind.DIRECT)
_RECOMPUTABLE = (MAPS - {Op.CHECK_INDEX}) | ORDER_KEEPING_VIEWS | {Op.BROADCAST}


class _Recomputation(NamedTuple):
    activation: Node
    sources: set[Node]  # the stored tensors that it is made from
    users: list[FusionGroup]  # the late readers that compute it in registers
    products: list[FusionGroup]  # the late readers for which the host stores it
    anchor: Node | None  # a stored result of the host, as large as the activation
    is_free: bool  # it moves no more bytes than keeping the activation does


def _depth(group: FusionGroup) -> int:
    return group.ancestors.bit_count()


def _copied(root: Node, leaves: set[Node], swaps: dict[Node, Node] | None = None) -> Node:
    """New nodes for `root`, as far back as `leaves`. With `swaps`, only those that read them."""
    new = dict(swaps or {})
    for node in topological_order([root], lambda x: x is not root and x in leaves):
        is_inner = node is root or (node.operands and node not in leaves)
        if is_inner and (swaps is None or not new.keys().isdisjoint(node.operands)):
            new[node] = node.with_operands(new.get(x, x) for x in node.operands)
    return new.get(root, root)


class _Search:
    """Goes through the activations in order. One that is not kept is made again by later ones."""

    def __init__(self, results: Sequence[Node], groups: Sequence[FusionGroup]) -> None:
        self._order = topological_order(results)
        self._readers: dict[Node, list[FusionGroup]] = defaultdict(list)
        for group in groups:
            for source in group.reads:
                self._readers[source].append(group)
        self._makers = {x: group for group in groups for x in group.roots if _is_activation(x)}
        for result in results:
            self._makers.pop(result, None)
        self._compared = must_repeat_exactly(self._order)

    def run(self, *, stores_again: bool) -> Iterator[_Recomputation]:
        kept = set(self._readers)
        for node in (x for x in self._order if x in self._makers and x in self._readers):
            found = self._recomputation(node, kept)
            if found and (stores_again or found.is_free) and not self._is_compared(found):
                kept.remove(node)
                yield found

    def _recomputation(self, node: Node, kept: set[Node]) -> _Recomputation | None:
        def is_source(x: Node) -> bool:
            return x is not node and (x in kept or x.op not in _RECOMPUTABLE)

        recipe = topological_order([node], is_source)
        sources = [x for x in recipe if is_source(x) and x.op not in (Op.CONSTANT, Op.IOTA)]
        large = [x for x in sources if _SMALL_SHARE * x.size > node.size]
        if not large or sum(x.op in MAPS for x in recipe) > _MOST_MAPS:
            return None
        remade = [x for x in recipe if not is_source(x)]
        if not must_repeat_exactly(remade).isdisjoint(remade):
            return None  # it would compare a value that is made again with one that was kept
        hosts = [
            group
            for group in self._readers.get(large[0], ())
            if all(x.size == node.size and group.reads.get(x) == {1} for x in large)
        ]
        # The host is the last of them. But one that also loads the activation saves that load.
        host = max(hosts, key=lambda x: (node in x.reads, _depth(x)), default=None)
        if host is None or kind_of(host.leader) not in _HOSTS:
            return None
        # Late readers are those near the host. A product will wait for it, and holds its other
        # operand until then.
        wait = _depth(host) - _depth(self._makers[node])
        late = [x for x in self._readers[node] if 2 * abs(_depth(x) - _depth(host)) < wait]
        early = [x for x in self._readers[node] if x not in late]
        if wait < _SHORTEST_WAIT or not late or not all(host.ancestors & x.bit for x in early):
            return None
        products = [x for x in late if _multiplies(x, node)]
        users = [x for x in late if x not in products]
        is_swap = len(large) == 1 and large[0].dtype.size <= node.dtype.size
        for user in users:
            can_make = user is host or (is_swap and kind_of(user.leader) is Kind.MAP)
            if not can_make or user.reads[node] != {1}:
                return None
        alike = (x for x in host.roots if x.size == node.size and x.dtype in FLOATS)
        anchor = next((x for x in alike if x in kept), None)
        if products and (not anchor or any(x is host or host.ancestors & x.bit for x in products)):
            return None
        is_free = not products or host in users
        if not is_free and kind_of(host.leader) is not Kind.MATMUL:
            return None  # memory already limits the host, so a store would take its full time
        return _Recomputation(node, set(sources), users, products, anchor, is_free)

    def _is_compared(self, found: _Recomputation) -> bool:
        """Whether a late kernel needs the very bits that the forward pass had."""
        if found.activation not in self._compared:
            return False
        groups = [*found.users, *found.products]
        inner = (topological_order(x.roots, x.reads.__contains__) for x in groups)
        late = {node for nodes in inner for node in nodes}
        after = {root for group in groups for root in group.roots}
        for node in self._order:
            if not after.isdisjoint(node.operands):
                after.add(node)
        late = (late - {x for group in groups for x in group.reads}) | after
        return found.activation in must_repeat_exactly(late)


def _is_activation(node: Node) -> bool:
    is_computed = node.op in _RECOMPUTABLE and not node.is_copy
    return node.size >= _SMALLEST and node.dtype in FLOATS and is_computed


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(x.size * x.dtype.size for x in nodes)


def _kept_bytes(groups: Sequence[FusionGroup]) -> int:
    """An estimate of the step's peak: its inputs, and the most that waits for a late reader."""
    last_read = {x: _depth(group) for group in sorted(groups, key=_depth) for x in group.reads}
    changes: Counter[int] = Counter()  # by depth
    for group in groups:
        for root in group.roots:
            if last_read.get(root, 0) - _depth(group) >= _SHORTEST_WAIT:
                changes[_depth(group)] += _bytes([root])
                changes[last_read[root]] -= _bytes([root])
    waiting = itertools.accumulate((changes[depth] for depth in sorted(changes)), initial=0)
    return _bytes(x for x in last_read if x.op is Op.INPUT) + max(waiting)


def _multiplies(group: FusionGroup, node: Node) -> bool:
    is_product = kind_of(group.leader) in (Kind.MATMUL, Kind.DIRECT)
    return is_product and node in map(behind_views, group.leader.operands)


def _after(value: Node, anchor: Node) -> Node:
    """`value`, as a map that also reads `anchor`, so fusion puts it into the kernel of that."""
    operands = (build.constant(True, value.shape, DType.BOOL), value)
    return Node(Op.WHERE, (*operands, build.reshape(anchor, value.shape)), value.shape, value.dtype)


def recompute_activations(results: Sequence[Node], groups: Sequence[FusionGroup]) -> list[Node]:
    """The same results, from a graph that keeps less. `groups` are those that fusion made of it."""
    if not any(_is_activation(root) for group in groups for root in group.roots):
        return list(results)
    search = _Search(results, groups)
    chosen = list(search.run(stores_again=True))
    saved, kept = _bytes(x.activation for x in chosen if not x.is_free), _kept_bytes(groups)
    if saved and (kept < _MUCH_MEMORY or saved < _SHARE_WORTH_SAVING * kept):
        chosen = list(search.run(stores_again=False))
    swaps: dict[FusionGroup, dict[Node, Node]] = defaultdict(dict)
    for activation, sources, users, products, anchor, _ in chosen:
        for user in users:
            swaps[user][activation] = _copied(activation, sources)
        if products and anchor:
            stored = _after(_copied(activation, sources), anchor)
            for product in products:
                swaps[product][activation] = stored
    replacements = {}
    for group, own in swaps.items():
        for root in group.roots:
            if (new := _copied(root, {*group.reads, *group.roots}, own)) is not root:
                replacements[root] = new
    return substitute(results, replacements)
