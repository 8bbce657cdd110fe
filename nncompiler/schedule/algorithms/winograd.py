"""Winograd's minimal filtering: transform tiles, multiply them as a batch of matrices, and transform back.

The transforms mix a tile's pixels, so each output errs in proportion to the largest of them, in its window or not. A
tile where that would show, as beside a fill value or a masked region, is computed by definition instead.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from math import gcd, prod
from typing import Any, ClassVar, Self

import numpy as np

from ...ir import Array, DType, Monoid, Node, Precision, Shape, build
from ...ir.expr import Expr, Fold, both, call, literal, padded
from ...ir.index import ZERO, Affine, Index, atoms, clamp, row_major_strides, variable, variables
from ...ir.interpreter import static_value
from ...ir.ops import Constant, Conv, ConvTranspose
from ...ir.sizes import high, is_live, maximum, minimum, opaque, typical
from ...ir.types import FLOAT32, ceil_div
from ...targets import Target
from .. import cost
from ..builder import KernelBuilder
from ..encoded import is_encoded
from ..launch import Jobs
from ..multiplies import Edges, Gemm, Multiply, multiplies, plain
from ..multiplies.scratch import decoding_seconds
from ..samples import Resize
from ..storage import Store, Tensor
from .algorithm import Algorithm
from .loaders import loader_for

_POINTS = (0, 1, -1, 2, -2)
_OUTPUTS = {3: (2, 4), 5: (2,)}  # By kernel size. Larger tiles would need points that cost too much accuracy.
_FEWEST_TILES = 192  # In a chunk, so that reading the weights again for each chunk stays cheap.
_MOST_LIVE_CHUNKS = 24

# How many times larger than the values in its window an output's tile may be. Up to here the error stays within
# fp32's bound, and the activations of trained networks lie well inside.
_DYNAMIC_RANGE = 64


@dataclass(frozen=True)
class Transforms:
    """output @ ((filter @ g) * (input @ d)) is the correlation of d with g."""

    input: Array
    filter: Array
    output: Array


@cache
def transforms(outputs: int, kernel: int) -> Transforms:
    """The Toom-Cook construction, over the first few of `_POINTS` and infinity."""
    size = outputs + kernel - 1
    points = np.array(_POINTS[: size - 1], float)
    others = [np.delete(points, number) for number in range(size - 1)]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    scales = np.array([*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1.0])
    roots = [*(np.append(np.poly(rest)[::-1], 0.0) for rest in others), np.poly(points)[::-1]]
    return Transforms(np.array(roots), powers(kernel) / scales[:, None], powers(outputs).T)


def combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    """A linear combination that spends nothing on zeros and ones."""

    def accumulate(total: Expr, term: tuple[float, Expr]) -> Expr:
        return call("add" if term[0] > 0 else "sub", total, scaled(abs(term[0]), term[1]))

    def scaled(factor: float, value: Expr) -> Expr:
        return value if factor == 1 else call("mul", value, literal(factor, value.dtype))

    first, *rest = sorted(((c, x) for c, x in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1)
    return reduce(accumulate, rest, scaled(*first))


@dataclass(frozen=True)
class Winograd(Algorithm):
    """Each tile yields `outputs` x `outputs` pixels. Tiles go through in chunks, which bounds the scratch space."""

    name = "winograd"
    precision: ClassVar[Precision] = Precision.FP32
    op: Conv | ConvTranspose
    outputs: int
    multiply: Multiply

    @classmethod
    def candidates(cls, node: Node, target: Target, precision: Precision) -> Iterator[Self]:
        op = node.op
        if not (isinstance(op, Conv | ConvTranspose) and node.dtype == FLOAT32 and op.groups == 1):
            return
        if node.rank != 4 or any((a.size, a.stride) != (op.kernel[0], 1) for a in op.window):
            return
        if any(a.dilation > 1 for a in op.window) and not (target.is_cpu and _splits_into_phases(node, op)):
            return
        if any(max(pads) >= op.kernel[0] for pads in _padding(op)):  # A window of nothing but padding holds no probe.
            return
        if op.kernel[0] in _OUTPUTS and _is_partly_blind(node):
            return
        for outputs in _OUTPUTS.get(op.kernel[0], ())[: 1 if _is_being_trained(node) else None]:
            if outputs % op.pool_size:
                continue
            gemm, _ = chunks(node, op, outputs, target, cls.precision)
            yield from (cls(node, op, outputs, multiply) for multiply in multiplies(gemm, target))

    def resized(self, resize: Resize, target: Target) -> Self | None:
        node = resize(self.node)
        assert isinstance(node.op, Conv | ConvTranspose)
        if is_live(*(amount for pads in _padding(node.op) for amount in pads)):
            return None
        if any(axis.dilation > 1 for axis in node.op.window) and is_live(*node.shape[2:]):
            return None
        multiply = self.multiply.resized(chunks(node, node.op, self.outputs, target, self.precision)[0], target)
        return replace(self, node=node, op=node.op, multiply=multiply) if multiply else None

    @property
    def size(self) -> int:
        return self.outputs + self.op.kernel[0] - 1

    @property
    def grid(self) -> tuple[int, int, int]:
        return _tile_grid(self.node, self.op, self.outputs)

    def _phases(self, image: Affine) -> Index:
        """Pixels that are a dilation apart form an image of their own. This gives its sample, and its first pixel."""
        down, across = (axis.dilation for axis in self.op.window)
        return image // (down * across), image // across % down, image % across

    def _spread(self, image: Affine, channel: Affine, row: Affine, column: Affine) -> Index:
        """From a position in such an image to one in the tensor."""
        (sample, top, left), (down, across) = self._phases(image), self.op.window
        return sample, channel, top + row * down.dilation, left + column * across.dilation

    @property
    def probes(self) -> range:
        """Rows of a tile, and so columns, such that every window holds one of them."""
        last = self.op.kernel[0] - 1
        return range(last, max(last + 1, self.outputs))

    @property
    def transforms(self) -> Transforms:
        return transforms(self.outputs, self.op.kernel[0])

    @property
    def how(self) -> str:
        return f"F({self.outputs}x{self.outputs}, {self.op.kernel[0]}x{self.op.kernel[0]})"

    def seconds(self, target: Target) -> float:
        gemm = self.multiply.gemm
        count = ceil_div(prod(self.grid), gemm.m)
        moves = (
            cost.activation_seconds(4 * tensor.size / count, target)
            + cost.activation_seconds(4 * scratch, target)
            + cost.fma_seconds(scratch * (2 * self.size + 4), target)
            for tensor, scratch in ((self.node.inputs[0], gemm.a_size), (self.node, gemm.c_size))
        )
        each = sum(moves) + 2 * cost.launch_seconds(target) + self.multiply.seconds(target)
        return count * each + self._filter_seconds(target)

    def _filter_seconds(self, target: Target) -> float:
        if isinstance(self.node.inputs[1].op, Constant):
            return 0.0
        gemm = self.multiply.gemm
        filters = cost.weight_seconds(4 * gemm.b_size, target), cost.fma_seconds(4 * gemm.b_size * self.taps, target)
        decoding = decoding_seconds(self.node.inputs[1], FLOAT32, target)
        return cost.launch_seconds(target) + cost.overlap(*filters) + decoding

    @property
    def taps(self) -> int:
        return prod(self.op.kernel)

    @property
    def _filter_transform(self) -> Array:
        """[points, taps]. A transposed convolution meets its taps in the opposite order."""
        matrix = self.transforms.filter
        return np.kron(matrix, matrix)[:, :: 1 if isinstance(self.op, Conv) else -1].astype(FLOAT32)

    def _transform_weights(self, w: Node) -> Node:
        gemm, taps = self.multiply.gemm, build.reshape(loader_for(self.node, Precision.FP32).right(w), (self.taps, -1))
        points = build.matmul(build.constant(self._filter_transform), taps)
        return self.multiply.packing.pack(build.reshape(points, (gemm.batch, gemm.k, gemm.n)))

    def _panels(self, builder: KernelBuilder, exact: Edges) -> Tensor:
        """The transformed weights. Those that arrive at run time are made from the panels that `exact` has packed."""
        if isinstance(self.node.inputs[1].op, Constant):
            return builder.packed(self.node.inputs[1], self._transform_weights)
        gemm, (_, count, _, width) = self.multiply.gemm, exact.packed.shape
        panels, tap = builder.scratch((gemm.batch, count, gemm.k, width)), variable("tap", self.taps)
        point, panel, channel, column = index = variables("i", panels.shape)
        factor = builder.read(build.constant(self._filter_transform), (point, tap))
        term = call("mul", exact.packed.load((ZERO, panel, tap * gemm.k + channel, column)), factor)
        total = Fold(Monoid.SUM, atoms([tap]), term, FLOAT32)
        builder.loop("winograd_filter", (panel, channel, point, column), panels.store(index, total))
        return panels

    def _gains(self, w: Node) -> Node:
        """The largest weight for each input channel, which makes channels in different units comparable."""
        magnitudes = build.elementwise("abs", w)
        return build.reduce(Monoid.MAX, magnitudes, (int(not isinstance(self.op, Conv)), 2, 3), keepdims=False)

    def _prepare(self, builder: KernelBuilder) -> tuple[Tensor, dict[str, Any], dict[str, Any]]:
        """The transformed weights, and what else the templates of the input and the output need."""
        gemm, x, window = self.multiply.gemm, builder.operand(self.node.inputs[0]), self.op.window
        (above, _), (left, _) = _padding(self.op)
        exact = loader_for(self.node, Precision.FP32).edges(builder, self.multiply.packing)
        panels, known = self._panels(builder, exact), _known_weights(self.node)
        gains = None if known is None else builder.packed(self._gains(build.constant(known)), lambda same: same)

        def weight(channel: Affine, row: Affine, column: Affine, filter: Affine) -> Expr:
            ahead = row * window[0].size + column
            tap = ahead if isinstance(self.op, Conv) else ahead * -1 + self.taps - 1
            return exact.b(ZERO, tap * gemm.k + channel, filter)

        def probe(sample: Affine, channel: Affine, row: Affine, column: Affine) -> Expr:
            """In place of padding it takes the nearest pixel, which the same windows hold."""
            sample, *phases = self._phases(sample)
            dilations, pixel = [axis.dilation for axis in window], (row - above, column - left)
            return x((sample, channel, *map(_nearest, dilations, phases, pixel, x.shape[2:])))

        def finish(index: Index, value: Expr) -> Store:
            index = self._spread(*index)
            axes = zip(window, index[2:], self.node.shape[2:], strict=True)
            return builder.finish(index, value).when(both(*(at < end for axis, at, end in axes if axis.dilation > 1)))

        def weighed(value: Expr, channel: Affine) -> Expr:
            return call("mul", value, gains.load((channel,))) if gains else value

        testing = {"probe": probe, "weighed": weighed, "dynamic_range": _DYNAMIC_RANGE}
        return panels, testing, {"weight": weight, "finish": finish}

    def lower(self, builder: KernelBuilder) -> None:
        gemm, x = self.multiply.gemm, builder.operand(self.node.inputs[0])
        spread, products = (staggered(builder, (gemm.batch, gemm.m, n), gemm.dtype) for n in (gemm.k, gemm.n))
        (above, _), (left, _) = _padding(self.op)

        def source(sample: Affine, channel: Affine, row: Affine, column: Affine) -> Expr:
            sample, channel, row, column = self._spread(sample, channel, row - above, column - left)
            inside = row.within(x.shape[2]) & column.within(x.shape[3])
            return padded(x((sample, channel, row, column), inside), inside)

        def transform(direction: str, channels: int, template: str = "", width: int = 0, **context: Any) -> None:
            width = width or gcd(channels, builder.target.vector_width if builder.target.is_cpu else 2)
            jobs = Jobs.distribute([gemm.m, channels // width], builder.target)
            builder.launch(
                template or f"winograd/{direction}",
                jobs.grid,
                f"winograd_{direction}",
                f"{self.how}, {gemm.m} tiles at a time",
                scalars={"first": 0},
                flops=2 * self.size * gemm.batch * gemm.m * channels,
                bytes=4 * (gemm.batch + self.outputs**2) * gemm.m * channels,
                tile=self,
                tiles=prod(self.grid),
                jobs=jobs,
                extents=(gemm.m, channels // width),
                width=width,
                matrix=getattr(self.transforms, direction).tolist(),
                combine=combine,
                source=source,
                **context,
            )

        panels, for_input, for_output = self._prepare(builder)
        once, builder.launches = builder.launches, []
        transform("input", gemm.k, spread=spread, **for_input)
        edges = Edges(
            gemm, plain(spread), self.multiply.packing, panels, lambda g, m, n, y: products.store((g, m, n), y)
        )
        self.multiply.lower(builder, edges, "winograd_gemm")
        transform("output", gemm.n, products=products, **for_output)

        _, count = chunks(self.node, self.op, self.outputs, builder.target, self.precision)
        builder.launches = once + [
            replace(
                launch, grid=launch.grid.only_if(prod(self.grid) - first), scalars=dict.fromkeys(launch.scalars, first)
            )
            for first in (number * gemm.m for number in range(count))
            for launch in builder.launches
        ]


def staggered(builder: KernelBuilder, shape: Shape, dtype: DType) -> Tensor:
    """Scratch space. On a CPU a job's points would share a set of the cache, so a spare line follows each."""
    if not builder.target.is_cpu:
        return builder.scratch(shape, dtype=dtype)
    room = builder.scratch((shape[0], prod(shape[1:]) + 16), dtype=dtype)
    return Tensor(room.buffer, shape, (room.strides[0], *row_major_strides(shape[1:])))


def chunks(
    node: Node, op: Conv | ConvTranspose, outputs: int, target: Target, precision: Precision
) -> tuple[Gemm, int]:
    """The product for one chunk of tiles, and the most chunks that there can be.

    Each has launches of its own, so a live number of tiles gets few. Beyond those the chunks grow instead.
    """
    channels, filters = node.inputs[0].shape[1] // (2 if precision is Precision.PAIRS else 1), node.shape[1]
    points, tiles = (outputs + op.kernel[0] - 1) ** 2, prod(_tile_grid(node, op, outputs))
    budget, tile_bytes = (
        target.shared_cache // 4 if target.is_cpu else 8 * target.shared_cache,
        4 * points * (channels + filters),
    )
    most = max(min(budget, target.max_allocation) // tile_bytes, _FEWEST_TILES)
    chunk = ceil_div(tiles, maximum(ceil_div(tiles, most), 1))
    if is_live(tiles):
        wanted = min(ceil_div(high(tiles), most), 2 * ceil_div(typical(tiles), most), _MOST_LIVE_CHUNKS)
        count = max(wanted, ceil_div(high(tiles), max(target.max_allocation // tile_bytes, most)))
        chunk = (
            tiles
            if count == 1
            else opaque(maximum(minimum(opaque(chunk, "even"), most), ceil_div(tiles, count)), "some")
        )
    else:
        count = ceil_div(tiles, chunk)
    return Gemm(points, chunk, filters, 1, channels, points * chunk * channels, precision), count


def _is_being_trained(node: Node) -> bool:
    """Then only the smallest tile serves, which is as accurate as a plain sum.

    A larger error would flip the sign of more activations near zero, and each flip changes a gradient by a whole term.
    """
    return isinstance(node.op, Conv) and _known_weights(node) is None


def _known_weights(node: Node) -> Array | None:
    """Their values, unless they arrive at run time."""
    weights = node.inputs[1]
    return static_value(weights) if isinstance(weights.op, Constant) or is_encoded(weights) else None


def _padding(op: Conv | ConvTranspose) -> list[tuple[int, int]]:
    """Before and after each axis of the input, for the plain convolution that does the same."""
    if isinstance(op, Conv):
        return [(axis.before // axis.dilation, axis.after // axis.dilation) for axis in op.window]
    return [(axis.size - 1 - axis.before, axis.size - 1 - axis.after) for axis in op.window]


def _splits_into_phases(node: Node, op: Conv | ConvTranspose) -> bool:
    """Whether a dilated convolution is a plain one on each phase, all of which have pixels and the same padding."""
    axes = zip(op.window, node.inputs[0].shape[2:], strict=True)
    is_even = all(a.before % a.dilation == a.after % a.dilation == 0 and a.dilation <= extent for a, extent in axes)
    return isinstance(op, Conv) and op.pool_size == 1 and is_even


def _nearest(dilation: int, phase: Affine, at: Affine, extent: int) -> Affine:
    """The pixel of a phase that is nearest to its position `at`. The later phases may be one shorter."""
    pixel = phase + clamp(at, ceil_div(extent, dilation)) * dilation
    return pixel if extent % dilation == 0 else clamp(pixel - pixel // extent * dilation, extent)


def _is_partly_blind(node: Node) -> bool:
    """Whether its filters ignore whole taps or most channels, as masked and hand-made ones do.

    A large value in the window then says nothing of the output's size, so the test of a tile's range would not hold.
    """
    weights = _known_weights(node)
    if weights is None or weights.all():
        return False
    used = (weights if isinstance(node.op, Conv) else weights.swapaxes(0, 1)) != 0
    used = used[used.any((1, 2, 3))][:, used.any((0, 2, 3))]  # What is pruned altogether does no harm.
    is_blind = ~used.any(1).all((1, 2)) | (2 * used.any((2, 3)).sum(1) <= used.shape[1])
    return bool(8 * is_blind.sum() > len(used))


def _tile_grid(node: Node, op: Conv | ConvTranspose, outputs: int) -> tuple[int, int, int]:
    kept, (down, across) = outputs // op.pool_size, (axis.dilation for axis in op.window)
    return node.shape[0] * down * across, ceil_div(node.shape[2], kept * down), ceil_div(node.shape[3], kept * across)
