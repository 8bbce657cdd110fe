"""Rules that merge neighbouring layers algebraically. Batch norm arrives as a multiply and an add."""

from dataclasses import replace
from itertools import pairwise
from math import prod
from operator import le

import numpy as np

from ..ir import Graph, Monoid, Node, build
from ..ir.nn.indexing import take
from ..ir.ops import (
    Concat,
    Constant,
    Contraction,
    Conv,
    ConvTranspose,
    Elementwise,
    Expect,
    Gather,
    MatMul,
    Pad,
    Reshape,
    Slice,
    Sliding,
    Transpose,
    Window,
)
from ..ir.sizes import high, is_live, typical
from ..ir.stored import Stored, is_weight
from ..ir.types import FLOAT32, FLOAT64
from . import canonical
from .canonical import is_constant
from .encoded import move_encoded_right
from .rewrite import Rule, Uses, rewrite

_FEWEST_IN_PATCH = 128


def _channel_values(value: Node, y: Node) -> Node | None:
    """One value for each output channel of the contraction `y`, if `value` is such a constant and is finite."""
    axis = y.rank - 1 if isinstance(y.op, MatMul) else 1
    if is_live(y.shape[axis]):
        return None
    if isinstance(value.op, Constant) and value.size == value.shape[axis] and value.size in (1, y.shape[axis]):
        values = value.op.value.reshape(-1)
        if y.dtype in (FLOAT32, FLOAT64) and np.isfinite(values).all():
            return build.constant(np.broadcast_to(values, y.shape[axis]))
    return None


def _scaled_scales(w: Node, factors: Node) -> Node | None:
    """Encoded weights take factors only into float32 scales that they already have. An epilogue has them for free."""
    if not ((stored := Stored.of(w)) and stored.scales.dtype == FLOAT32 and (each := stored.for_each_block(factors))):
        return None
    return stored.scaled(factors) if all(map(le, each.shape, stored.scales.shape)) else None


def _scaled(y: Node, scale: Node, uses: Uses) -> Node | None:
    """y * scale with the scale moved into the weights of the contraction `y`."""
    if not (isinstance(y.op, Contraction) and uses.is_private(y) and is_weight(y.inputs[1])):
        return None
    factors = _channel_values(scale, y)
    if factors is None:
        return None
    x, w = y.inputs
    if isinstance(y.op, Conv):
        factors = build.reshape(factors, (-1,) + (1,) * (w.rank - 1))
    match y.op:
        case Conv() | MatMul() if not is_constant(w):
            scaled = _scaled_scales(w, factors)
            return scaled and y.op(x, scaled)
        case Conv() | MatMul():
            w *= factors
        case ConvTranspose(groups=groups) if is_constant(w):
            grouped = build.reshape(w, (groups, w.shape[0] // groups, w.shape[1], -1))
            w = build.reshape(grouped * build.reshape(factors, (groups, 1, -1, 1)), w.shape)
        case _:
            return None
    return y.op(x, w)


def fold_scale_into_weights(node: Node, uses: Uses) -> Node | None:
    """(conv(x, w) + b) * s == conv(x, w * s) + b * s when s varies only by output channel."""
    match node:
        case Node(Elementwise("mul"), (Node(Elementwise("add"), (y, bias)) as biased, scale)):
            if uses.is_private(biased) and is_constant(bias) and (scaled := _scaled(y, scale, uses)):
                return scaled + bias * scale
        case Node(Elementwise("mul"), (y, scale)):
            return _scaled(y, scale, uses)
    return None


def merge_biases(node: Node, uses: Uses) -> Node | None:
    """(conv(x, w) + a) + b == conv(x, w) + (a + b)."""
    match node:
        case Node(Elementwise("add"), (Node(Elementwise("add"), (Node(Contraction()) as y, a)) as biased, b)):
            if uses.is_private(biased) and _channel_values(a, y) and _channel_values(b, y):
                return y + (a + b)
    return None


def absorb_padding(node: Node, uses: Uses) -> Node | None:
    """Explicit padding joins a window's own, if its value is the one that the window ignores."""

    def widen(window: tuple[Sliding, ...], pads: tuple[tuple[int, int], ...]) -> tuple[Sliding, ...]:
        pairs = zip(window, pads, strict=True)
        return tuple(Sliding(a.size, a.stride, a.dilation, a.before + pad[0], a.after + pad[1]) for a, pad in pairs)

    match node:
        case Node(Conv(window) as op, (Node(Pad(((0, 0), (0, 0), *pads)), (x, Node(Constant(fill)))), w)):
            if fill == Monoid.SUM.identity(x.dtype):
                return replace(op, window=widen(window, tuple(pads)))(x, w)
        case Node(Window(monoid, window), (Node(Pad(all_pads), (x, Node(Constant(fill)))),)):
            if fill == monoid.identity(x.dtype):
                return Window(monoid, widen(window, all_pads))(x)
    return None


def gather_patches(node: Node, uses: Uses) -> Node | None:
    """A convolution that cuts an image into patches is a pointwise one, on an image with a channel for each tap.

    That costs a copy. It pays where the channels are too few for a product to fetch them as vectors.
    """
    match node:
        case Node(Conv(window, 1) as op, (x, w)) if all(axis == Sliding(axis.size, axis.size) for axis in window):
            (samples, channels, *extents), (filters, *pixels) = x.shape, node.shape[1:]
            cut = [count for pair in zip(pixels, op.kernel, strict=True) for count in pair]
            if (
                high(channels) < 8
                and w.size >= _FEWEST_IN_PATCH * filters
                and prod(cut) == prod(extents)
                and is_weight(w)
            ):
                order = (0, 1, *range(3, 2 + len(cut), 2), *range(2, 2 + len(cut), 2))
                patches = build.transpose(build.reshape(x, (samples, channels, *cut)), order)
                flat = build.reshape(w, (filters, w.size // filters, *[1] * len(window)))
                return replace(op, window=(Sliding(),) * len(window))(
                    build.reshape(patches, (samples, flat.shape[1], *pixels)), flat
                )
    return None


def drop_identity(node: Node, uses: Uses) -> Node | None:
    """A window of one element changes nothing, and neither does a factor of one. Adaptive pooling leaves both."""
    match node:
        case Node(Window(_, window), (x,)) if set(window) == {Sliding()}:
            return x
        case Node(Elementwise("mul" | "div"), (x, Node(Constant(factor)))) if factor.size == 1 and factor == 1:
            return x
    return None


def merge_rearrangements(node: Node, uses: Uses) -> Node | None:
    """Two reshapes are one, and so are two transposes."""
    match node:
        case Node(Reshape(shape), (Node(Reshape() as inner, (x,)),)) if Expect not in (type(node.op), type(inner)):
            return build.reshape(x, shape)
        case Node(Transpose(second), (Node(Transpose(first), (x,)),)):
            return build.transpose(x, (first[axis] for axis in second))
    return None


def gather_as_slice(node: Node, uses: Uses) -> Node | None:
    """One constant index is a slice, which any kernel can read in place."""
    match node:
        case Node(Gather(axis, 0), (x, Node(Constant(index)) as indices)) if index.size == 1:
            if -high(x.shape[axis]) <= index.item() < high(x.shape[axis]):
                return take(x, indices, axis)
    return None


def rejoin_slices(node: Node, uses: Uses) -> Node | None:
    """Neighbouring slices of one tensor that are joined again are one slice, and often the whole tensor."""
    for number, pair in enumerate(pairwise(node.inputs) if isinstance(node.op, Concat) else ()):
        match node.op, *pair:
            case Concat(axis), Node(Slice(own, start, 1, count), (x,)), Node(Slice() as second, (other,)):
                if other is x and own == axis and second == Slice(axis, start + count, 1, second.count):
                    whole = Slice(axis, start, 1, count + second.count)
                    both = x if whole == Slice(axis, 0, 1, x.shape[axis]) else build.apply(whole, x)
                    return build.concat([*node.inputs[:number], both, *node.inputs[number + 2 :]], axis)
    return None


def average_before_mixing(node: Node, uses: Uses) -> Node | None:
    """An average over pixels commutes with a 1x1 convolution, which then has fewer pixels to work on."""
    match node:
        case Node(
            Elementwise("div"), (Node(Window(Monoid.SUM, window), (Node(Conv() as op, (x, w)) as y,)) as sums, count)
        ):
            is_spatial = set(window[:2]) == set(op.window) == {Sliding()} and count.shape[:2] in ((), (1, 1))
            is_cheaper = typical(sums.size) < typical(y.size) and typical(x.size) <= 4 * typical(y.size)
            if is_spatial and is_cheaper and _is_average(count) and uses.is_private(y) and uses.is_private(sums):
                return op(sums.op(x) / count, w)
    return None


def _is_average(count: Node) -> bool:
    return isinstance(count.op, Constant) and count.dtype.kind == "f" and bool(np.all(count.op.value >= 1))


RULES: list[Rule] = [
    rejoin_slices,
    gather_as_slice,
    fold_scale_into_weights,
    merge_biases,
    absorb_padding,
    gather_patches,
    drop_identity,
    average_before_mixing,
    merge_rearrangements,
    move_encoded_right,
]


def merge_layers(graph: Graph) -> Graph:
    return rewrite(graph, canonical.RULES + RULES)
