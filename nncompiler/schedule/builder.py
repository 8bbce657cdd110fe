"""One group as an algorithm sees it: generated loads and stores at the edges, and the means to add launches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..ir import DType, Node, Shape, TensorType, build
from ..ir.expr import FALSE, TRUE, Expr, literal
from ..ir.graph import Operand
from ..ir.index import Index, dot, row_major_strides, variable, variables
from ..ir.ops import Constant, Gather, Input, Pointwise, Rearrangement
from ..ir.ops.pointwise import broadcast_index
from ..ir.sizes import Extent
from ..ir.types import FLOAT32, INT32
from ..targets import Target
from .encoded import Encoded, is_encoded
from .groups import Group
from .launch import Grid, Launch, Template
from .loops import loop_launch
from .storage import ALIGNMENT, Buffer, Load, PackedConstant, Rearrange, Space, Store, Tensor
from .tabulating import as_lookup

_LAUNCH_FIELDS = ("scalars", "flops", "bytes", "ptx", "registers", "is_streaming")


class KernelBuilder:
    def __init__(self, group: Group, stored: Mapping[Node, Tensor], target: Target) -> None:
        self.group, self.target = group, target
        self.launches: list[Launch[Template]] = []
        self._stored = stored
        self._constants: dict[Node, Tensor] = {}
        self._tables: dict[Node, Node] = {}
        self._encoded: dict[Node, Encoded] = {}
        self._values: dict[tuple[Node, Index, Expr], Expr] = {}

    def fresh(self) -> "KernelBuilder":
        """The same group with no launches yet."""
        return KernelBuilder(self.group, self._stored, self.target)

    @property
    def producer(self) -> "KernelBuilder":
        assert self.group.producer
        found = KernelBuilder(self.group.producer, self._stored, self.target)
        found.launches = self.launches
        return found

    @property
    def result(self) -> Tensor:
        return self._stored[self.group.root]

    def read(self, node: Node, index: Index, when: Expr = TRUE) -> Expr:
        """An element of any node that the group may read: loaded if the node is stored, and otherwise computed."""
        if when is FALSE:
            return literal(0, node.dtype)
        if isinstance(node.op, Constant):
            if node.size == 1:
                return literal(node.op.value.item(), node.dtype)
            if node not in self._constants:
                self._constants[node] = self.packed(node, lambda x: x)
            return self._constants[node].load(index, when)
        if node in self._encoded:
            g, k, n = index
            return self._encoded[node].element(g, k, n, when)
        return self._stored[node].load(index, when) if node in self._stored else self.compute(node, index, when)

    def compute(self, node: Node, index: Index, when: Expr = TRUE) -> Expr:
        key = node, index, when
        if key not in self._values:
            if isinstance(node.op, Gather):
                self._values[key] = self._gathered(node.op, index, self._table(node), node.inputs[1], when)
            else:
                self._values[key] = node.op.element(index, *(self.operand(x, when) for x in node.inputs))
        return self._values[key]

    def _gathered(self, op: Gather, index: Index, x: Node, indices: Node, when: Expr) -> Expr:
        """Constant indices need no care for negative ones, and those that only repeat each position need no table."""
        source = self.operand(x, when)
        if not isinstance(indices.op, Constant) or indices.dtype != INT32 or (indices.op.value < 0).any():
            return op.element(index, source, self.operand(indices, when))
        known = indices.op.value
        repeats = max(int((known == 0).sum()), 1)
        if np.array_equal(known, np.arange(known.size) // repeats):
            return op.pick(index, source, indices.shape, lambda which: which[0] // repeats)
        return op.pick(index, source, indices.shape, lambda which: self.read(indices, which, when))

    def decoded(self, matrices: Encoded) -> Node:
        """A node that this builder reads from the layout of encoded matrices, and not from the Decode's own inputs."""
        node = Input("", TensorType(FLOAT32, matrices.shape))()
        self._encoded[node] = matrices
        return node

    def _table(self, gather: Node) -> Node:
        """An encoded table lies as it would for a product by its transpose, so tied embeddings are stored once."""
        assert isinstance(gather.op, Gather)
        table, axis = gather.inputs[0], gather.op.axis
        if gather not in self._tables and is_encoded(table) and table.size:
            rows = build.move_axis(table, axis, -1)
            if (matrices := Encoded.of(build.reshape(rows, (1, -1, table.shape[axis])))) and matrices.is_dense:
                rows = build.reshape(build.cast(self.decoded(matrices), table.dtype), rows.shape)
                self._tables[gather] = build.move_axis(rows, -1, axis)
        return self._tables.setdefault(gather, table)

    def operand(self, node: Node, when: Expr = TRUE) -> Operand:
        return Operand(node.type, lambda index, guard: self.read(node, index, when & guard))

    def finish(self, index: Index, value: Expr) -> Store:
        """Given an element of the anchor, apply the epilogue and store the result."""
        anchor, *rest = self.group.epilogue
        values = {anchor: value}
        for node in rest:
            if isinstance(node.op, Rearrangement):
                index, values[node] = node.op.destination(index, node.inputs[0].type), values[node.inputs[0]]
            else:
                assert isinstance(node.op, Pointwise)
                operands = (values.get(x) or self.read(x, broadcast_index(index, x.shape)) for x in node.inputs)
                values[node] = node.op.combine(*operands)
        return self.result.store(index, values[self.group.root])

    def scratch(self, shape: Shape, order: Sequence[int] | None = None, dtype: DType = FLOAT32) -> Tensor:
        return Tensor.over(Buffer(Space.ARENA, TensorType(dtype, shape)), order)

    def packed(self, node: Node, packing: Rearrange) -> Tensor:
        """`node` rearranged by `packing`: at compile time if it is a constant, and otherwise by one more launch."""
        if isinstance(node.op, Constant):
            return Tensor.of(PackedConstant(node.op.value, packing))
        view = packing(node)
        tensor, index = self.scratch(view.shape, dtype=view.dtype), variables("i", view.shape)
        self.loop("pack", index, tensor.store(index, self.read(view, index)))
        return tensor

    def in_place(self, view: Node) -> Tensor | None:
        """Where a view lies, if it is a whole run of a tensor in memory that starts as a buffer would."""
        index, strides = variables("i", view.shape), row_major_strides(view.shape)
        found = self.fresh().read(view, index)
        if type(found) is not Load or found.guard is not TRUE or found.buffer.constant or found.dtype != view.dtype:
            return None
        start = found.offset - dot(index, strides)
        is_run = not start.terms and start.offset * view.dtype.itemsize % ALIGNMENT == 0
        return Tensor(found.buffer, view.shape, tuple(strides), start.offset) if is_run else None

    def rearranged(self, node: Node, order: Sequence[int], dtype: DType, excess: Extent = 0) -> Operand:
        """`node`, read from a packed copy that has its axes in `order`, and `excess` zeros after the last of them."""
        pads = [*[(0, 0)] * (node.rank - 1), (0, excess)]
        tensor = self.packed(node, lambda x: build.pad(build.transpose(build.cast(x, dtype), order), pads))
        return Operand(node.type, lambda index, when: tensor.load((index[axis] for axis in order), when))

    def launch(self, template: str, grid: Grid, stem: str, how: str, **context: Any) -> None:
        """Keywords that are fields of a Launch describe it, and the others go to the template."""
        own = {name: context.pop(name) for name in _LAUNCH_FIELDS if name in context}
        self.launches.append(Launch(Template.of(template, self.target, **context), grid, stem, how, **own))

    def loop(self, stem: str, rows: Index, store: Store, ptx: int = 0) -> None:
        launch = loop_launch(stem, rows, store, self.target)
        self.launches.append(replace(launch, ptx=max(launch.ptx, ptx)))

    def loop_over_anchor(self, stem: str, order: Sequence[int], element: Callable[[Index], Expr] | None = None) -> None:
        """One loop kernel for the anchor, by its plain lowering unless another is given, and the epilogue."""
        anchor = self.group.epilogue[0]
        index = variables("i", anchor.shape)
        value = (element or partial(self.compute, anchor))(index)
        self.loop(stem, tuple(index[axis] for axis in order), self.finish(index, value))

    def loop_over_root(self, stem: str) -> None:
        """One loop kernel for a group with no anchor. Swept axes take the variables that its reductions use."""
        root, swept = self.group.root, self.group.swept_axes
        index = tuple(variable(f"{'r' if axis in swept else 'i'}{axis}", n) for axis, n in enumerate(root.shape))
        tensor, lookup = self._stored[root], as_lookup(self.group) if self.target.is_cpu else None
        rows = tuple(index[axis] for axis in tensor.order if axis not in swept)
        self.loop(stem, rows, tensor.store(index, self.compute(lookup or root, index)))
