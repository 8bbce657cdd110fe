"""Partition a graph into groups, each computed by one kernel or one algorithm.

A group stores one tensor, its root. Contractions, windows and serial ops first claim the pointwise ops and
rearrangements that follow them, as an epilogue. Then, from the outputs back, every other node is computed inside the
kernels that read it unless that would repeat work.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from ..ir import Graph, Node, ops
from ..ir.fused import Fused
from ..ir.scopes import Scopes
from ..ir.sizes import high
from ..ir.types import BYTES
from .encoded import is_encoded
from .layout import Layout, is_row_major

_MOST_NODES = 48
_MOST_REDUCTIONS = 4
_MOST_COPIES = 16  # Of one view, among all the kernels that read it.

Path = tuple[tuple[Node, int], ...]  # The views between a group's root and a node. One path means one index.


@dataclass(eq=False)
class Group:
    root: Node
    epilogue: list[Node] = field(default_factory=list)  # The anchor, if there is one, and all from it to the root.
    members: list[Node] = field(default_factory=list)
    reductions: list[tuple[Node, Path]] = field(default_factory=list)
    tensors: int = 2  # At most this many are read or written.
    producer: "Group | None" = None  # Computed in the same kernel, on the way to the anchor. Its root is not stored.

    @property
    def anchor(self) -> Node | None:
        return self.epilogue[0] if self.epilogue else None

    @property
    def parts(self) -> list["Group"]:
        return [self.producer, self] if self.producer else [self]

    @property
    def swept_axes(self) -> tuple[int, ...]:
        """The axes of the root along which the results of its reductions are shared, as in a softmax."""
        for node, _ in self.reductions:
            if isinstance(node.op, ops.Reduce) and node.size != self.root.size:
                return node.op.axes
        return ()

    def add(self, node: Node) -> None:
        self.members.append(node)
        self.tensors += _new_tensors(node)


class _Use(NamedTuple):
    group: Group
    path: Path = ()
    needs_strides: bool = False  # Tiled kernels walk their input with pointers.


def _is_lookup(node: Node) -> bool:
    """Whether it decodes rows of a table."""
    return isinstance(node.op, ops.Gather) and is_encoded(node.inputs[0])


def _new_tensors(node: Node) -> int:
    """How many more tensors a kernel reads when it computes `node` instead of loading it. Scalars become literals."""
    promised = 2 * _is_lookup(node)  # Its scales and zero points.
    return sum(not isinstance(x.op, ops.Constant) or x.size > 1 for x in set(node.inputs)) - 1 + promised


def _has_own_kernel(node: Node | None) -> bool:
    """Such a kernel tiles every input, and reads it through whatever views lead to it."""
    return node is not None and isinstance(node.op, Fused) and not isinstance(node.op, ops.Convolution)


def _has_no_kernel(node: Node) -> bool:
    """It is a leaf, or a name for what other kernels have stored."""
    return not node.inputs or isinstance(node.op, ops.InPlaceConcat | ops.Carried | ops.Loop | ops.Exit)


def _widens(node: Node) -> bool:
    return isinstance(node.op, ops.Dequantise) and node.inputs[0].dtype.itemsize < node.dtype.itemsize


def _is_zero_point(node: Node) -> bool:
    """One that is found at run time. A launch of its own would cost more than a cast in each of its readers."""
    return type(node.op) is ops.Cast and node.size == 1 and node.dtype in BYTES


def _is_worth_repeating(node: Node, uses: Iterable[_Use]) -> bool:
    """Whether it is a function of one tensor of its own size, which its readers can load for the same price.

    A backward pass needs many of the forward pass's values again, and they would otherwise all be stored.
    """
    is_stretched = any(high(use.group.root.size) > high(node.size) for use in uses)
    large = {x for x in node.inputs if x.size == node.size and x.dtype.itemsize <= node.dtype.itemsize}
    is_unary = len(large) == 1 and all(x in large or high(x.size) < high(node.size) for x in node.inputs)
    return isinstance(node.op, ops.Pointwise) and node.dtype.kind == "f" and is_unary and not is_stretched


def _is_reread(node: Node, position: int) -> bool:
    """Whether the kernel for `node` tiles or searches this input, and so wants it in memory."""
    reread = {0: ops.Contraction | ops.Sort, 1: ops.Scatter}
    return _has_own_kernel(node) or isinstance(node.op, reread.get(position, ()))


def _reads_in_place(use: _Use) -> bool:
    """Whether it is as a product's weights or as a table, for which nothing encoded is ever stored decoded."""
    reader, position = next(((node, at) for node, at in reversed(use.path) if not is_encoded(node)), (None, 0))
    kinds = {0: ops.Gather, 1: ops.Convolution | ops.MatMul}
    return reader is not None and isinstance(reader.op, kinds.get(position, ()))


class _Partition:
    def __init__(self, graph: Graph, layout: Layout, fuse: bool, most_tensors: int) -> None:
        self.graph, self.layout, self.fuse, self.most_tensors = graph, layout, fuse, most_tensors
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.homes = Scopes(graph).of
        self.claimed: dict[Node, Group] = {}
        self.uses: dict[Node, dict[_Use, None]] = {node: {} for node in graph.nodes}

    def groups(self) -> list[Group]:
        for node in self.graph.nodes:
            if isinstance(node.op, ops.Contraction | ops.Window | ops.Serial):
                self._claim_epilogue(node)
        groups = []
        for node in reversed(self.graph.nodes):
            if node in self.claimed:
                group = self.claimed[node]
            elif _has_no_kernel(node) or self._inline(node):
                continue
            else:
                group = Group(node)
                self._join(node, _Use(group))
            if node is group.root and node.size:
                groups.append(group)
        turn = {node: number for number, node in enumerate(self.homes)}
        return sorted(groups, key=lambda group: turn[group.root])

    def _has_room(self, group: Group, node: Node) -> bool:
        fits = len(group.members) < _MOST_NODES and group.tensors + _new_tensors(node) <= self.most_tensors
        return fits and (self.fuse or self.graph.layers.get(node) == self.graph.layers.get(group.root))

    def _claim_epilogue(self, anchor: Node) -> None:
        """Grow as far as possible, then keep the longest prefix of which only the last node is needed elsewhere."""
        trial = Group(anchor)
        trial.add(anchor)
        waiting = {anchor: self.graph.users[anchor]}
        length, is_widened = 1, False
        while (last := trial.members[-1]) not in self.graph.results:
            readers = {user for users in waiting.values() for user in users}
            node = min(readers, key=self.position.__getitem__)
            is_pointwise = isinstance(node.op, ops.Pointwise) and node.shape == last.shape
            is_view = isinstance(node.op, ops.Rearrangement) and len(waiting) == len(readers) == 1
            is_free = node not in self.claimed and self.homes[node] is self.homes[anchor]
            if not (is_free and (is_pointwise or is_view) and self._has_room(trial, node)):
                break
            trial.add(node)
            waiting = {x: rest for x, users in waiting.items() if (rest := [u for u in users if u is not node])}
            is_widened = _widens(node) or (is_widened and is_view)  # Whatever reads it can widen it again.
            length = length if waiting or (is_widened and node not in self.graph.results) else len(trial.members)
            waiting[node] = self.graph.users[node]

        group = Group(trial.members[length - 1], trial.members[:length])
        path: Path = ()
        for node in group.epilogue:
            group.add(node)
            self.claimed[node] = group
            path = (*path, (node, 0)) if isinstance(node.op, ops.View) else path
            for position, x in enumerate(node.inputs):
                use = _Use(group, ((node, position),) if node is anchor else path, _is_reread(node, position))
                self.uses[x][use] = None

    def _inline(self, node: Node) -> bool:
        uses = self.uses[node]
        is_part = any(isinstance(user.op, ops.InPlaceConcat) for user in self.graph.users[node])
        must_store = is_part or node in self.graph.results or isinstance(node.op, ops.Handover)
        is_cheap = isinstance(node.op, ops.View | ops.Decode) or _widens(node) or _is_zero_point(node)
        is_cheap |= self.graph.is_training and _is_worth_repeating(node, uses)
        most = _MOST_COPIES if is_cheap and not _is_lookup(node) else 1
        optional = [use for use in uses if not (is_encoded(node) and _reads_in_place(use))]
        if must_store or len(optional) > most or not all(self._accepts(use, node) for use in optional):
            return False
        for use in uses:
            self._join(node, use)
        return True

    def _accepts(self, use: _Use, node: Node) -> bool:
        is_view = isinstance(node.op, ops.View | ops.Decode)
        is_repeated = self.homes[node] is not self.homes[use.group.root] and not is_view
        if is_repeated or not self._has_room(use.group, node):
            return False
        if _has_own_kernel(use.group.anchor) and use.needs_strides:
            return isinstance(node.op, ops.Rearrangement | ops.Slice | ops.Broadcast)
        if use.needs_strides:
            return self._has_strides(node)
        return not isinstance(node.op, ops.Reduce) or self._accepts_reduction(use, node)

    def _has_strides(self, view: Node) -> bool:
        """Whether each axis of `view` is a constant step through the tensor beneath it."""
        if not isinstance(view.op, ops.Reshape):
            return isinstance(view.op, ops.Transpose | ops.Slice | ops.Broadcast)
        x = view.inputs[0]
        if set(accumulate(x.shape, mul)) <= {1, *accumulate(view.shape, mul)}:  # It merges no axes.
            return True
        return not isinstance(x.op, ops.View) and is_row_major(x, self.layout[x])

    @staticmethod
    def _accepts_reduction(use: _Use, node: Node) -> bool:
        """A kernel works row by row: its reductions all run over the same rows, and each is computed once."""
        group, x = use.group, node.inputs[0]
        if group.anchor or len(group.reductions) == _MOST_REDUCTIONS:
            return False
        if group.reductions:
            first, path = group.reductions[0]
            assert isinstance(first.op, ops.Reduce) and isinstance(node.op, ops.Reduce)
            return (path, first.op.axes, first.inputs[0].shape) == (use.path, node.op.axes, x.shape)
        is_rearranged = all(isinstance(view.op, ops.Rearrangement) for view, _ in use.path)
        return (is_rearranged and node.size == group.root.size) or (not use.path and x.shape == group.root.shape)

    def _join(self, node: Node, use: _Use) -> None:
        use.group.add(node)
        if isinstance(node.op, ops.Reduce):
            use.group.reductions.append((node, use.path))
        for position, x in enumerate(node.inputs):
            path = (*use.path, (node, position)) if isinstance(node.op, ops.View) else use.path
            self.uses[x][use._replace(path=path)] = None


def partition(graph: Graph, layout: Layout, *, fuse: bool, most_tensors: int) -> list[Group]:
    """The groups in the order in which they run. Without `fuse`, no group spans two source layers."""
    return _Partition(graph, layout, fuse, most_tensors).groups()
