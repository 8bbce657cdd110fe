"""Pools, in passes whose number grows only with the logarithm of the window.

A window is separable, so each axis is pooled by itself. Along one axis, level n + 1 combines four runs of level n, and
so holds a run of 4^(n + 1) taps at every position. A window is then a few such runs. Nothing is ever subtracted, so an
infinity, a NaN or a rounding error reaches only the windows that hold it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import TypeAlias

from ..ir import DType, Monoid, Node, Shape, TensorType
from ..ir.expr import TRUE, Expr, Fold, call, literal, select
from ..ir.index import Affine, Index, atoms, variable, variables
from ..ir.ops import Sliding, Window
from ..ir.sizes import Extent, gcd, high, typical
from ..ir.types import arithmetic_dtype, replaced, round_up
from ..targets import Target
from . import cost
from .builder import KernelBuilder
from .layout import Order

Reader: TypeAlias = Callable[[Index, Expr], Expr]  # From a position and a guard.

_RADIX = 4
_FMAS_PER_TAP = 4  # The time to load one lane of a vector and combine it.
_SMALL = 9  # Taps. A window of no more is unrolled.


@dataclass(frozen=True)
class _Pass:
    """Each element combines `count` taps of the last pass's result, `step` apart, and then the `others`."""

    axis: int
    shape: Shape
    count: int
    step: int
    stride: int = 1
    others: tuple[tuple[int, int], ...] = ()  # Each is how many passes further back its source is, and an offset.

    @property
    def taps(self) -> int:
        return self.count + len(self.others)


def _levels(monoid: Monoid, sliding: Sliding, axis: int, shape: Shape, depth: int, multiple: int) -> list[_Pass]:
    """The passes that give `shape` by way of `depth` levels, each of whose lines is a `multiple` of elements."""
    size, dilation, run = sliding.size, sliding.dilation, _RADIX**depth
    others: list[tuple[int, int]] = []
    if depth and monoid in (Monoid.MAX, Monoid.MIN):  # Runs may overlap.
        others += [(0, (size - run) * dilation)] * bool(size % run)
    else:
        for level in reversed(range(depth)):
            done, own = size - size % _RADIX ** (level + 1), _RADIX**level
            others += [(depth - level, at * dilation) for at in range(done, size - own + 1, own)]
    passes = [_Pass(axis, shape, size // run, run * dilation, sliding.stride, tuple(others))]
    extent = (shape[axis] - 1) * sliding.stride + (size - run) * dilation + 1
    for level in reversed(range(depth)):
        extent, step = round_up(extent, multiple), _RADIX**level * dilation
        passes.insert(0, _Pass(axis, replaced(shape, axis, extent), _RADIX, step))
        extent += (_RADIX - 1) * step
    return passes


def _reach(passes: Sequence[_Pass]) -> Extent:
    """How much of the padded line the passes along one axis read."""
    first = passes[0]
    return (first.shape[first.axis] - 1) * first.stride + (first.count - 1) * first.step + 1


@dataclass(frozen=True)
class _Pool:
    op: Window
    x: TensorType
    shape: Shape
    order: Order
    target: Target

    @property
    def dtype(self) -> DType:
        return arithmetic_dtype(self.x.dtype)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def inner(self) -> int:
        """The axis along which vectors lie."""
        return next((axis for axis in reversed(self.order) if high(self.x.shape[axis]) > 1), self.order[-1])

    def seconds(self, shape: Shape, taps: int, is_vector: bool) -> float:
        size, target = typical(prod(shape)), self.target
        width = self.lanes if not target.is_cpu else gcd(shape[self.inner], self.lanes) if is_vector else 1
        compute = cost.fma_seconds(size * taps * _FMAS_PER_TAP * self.lanes / width, target)
        traffic = cost.activation_seconds(2 * size * self.dtype.itemsize, target)
        return cost.launch_seconds(target, bool(target.chain_groups)) + compute + traffic

    def seconds_of(self, passes: Sequence[_Pass]) -> float:
        return sum(self.seconds(own.shape, own.taps, own.axis != self.inner or own.stride == 1) for own in passes)

    def in_passes(self) -> Iterator[list[_Pass]]:
        """For each axis. The one along which vectors lie is first, unless its stride would spoil them.

        Its lines are then copied with their padding, since lanes that differ in their guards are loaded one by one.
        """
        window, shape = self.op.window, self.x.shape
        axes = [axis for axis in self.order if window[axis] != Sliding()]
        if window[self.inner].stride == 1:
            axes.sort(key=lambda axis: axis != self.inner)
        for axis in axes:
            multiple = self.lanes if axis == self.inner else 1
            shape = self.shape if axis == axes[-1] else replaced(shape, axis, round_up(self.shape[axis], multiple))
            depths = (depth for depth in range(window[axis].size.bit_length()) if _RADIX**depth <= window[axis].size)
            choices = (_levels(self.op.monoid, window[axis], axis, shape, depth, multiple) for depth in depths)
            passes = min(choices, key=self.seconds_of)
            if axis == self.inner and window[axis].stride == 1 and _reach(passes) != self.x.shape[axis]:
                passes.insert(0, _Pass(axis, replaced(shape, axis, round_up(_reach(passes), multiple)), 1, 1))
            yield passes

    def gains_from(self, passes: Sequence[_Pass]) -> bool:
        taps, along = prod(sliding.size for sliding in self.op.window), self.op.window[self.inner]
        is_vector = along.stride == 1 and not (along.before or along.after)
        return (taps > _SMALL or not is_vector) and self.seconds_of(passes) < self.seconds(self.shape, taps, is_vector)

    def padded(self, source: Reader, axis: int) -> Reader:
        """`source`, with positions along `axis` counted from the start of its padding, which may go on for ever."""
        identity = literal(self.op.monoid.identity(self.dtype), self.dtype)

        def read(index: Index, when: Expr) -> Expr:
            position = index[axis] - self.op.window[axis].before
            inside = position.within(self.x.shape[axis])
            return select(inside, source(replaced(index, axis, position), when & inside), identity)

        return read

    def element(self, own: _Pass, sources: Sequence[Reader], index: Index) -> Expr:
        def tap(back: int, offset: Affine | int) -> Expr:
            return sources[-1 - back](replaced(index, own.axis, index[own.axis] * own.stride + offset), TRUE)

        if own.count > _SMALL:
            number = variable("r", own.count)
            terms: list[Expr] = [Fold(self.op.monoid, atoms([number]), tap(0, number * own.step), self.dtype)]
        else:
            terms = [tap(0, number * own.step) for number in range(own.count)]
        return reduce(partial(call, self.op.monoid.value), [*terms, *(tap(*other) for other in own.others)])


def lower(builder: KernelBuilder, node: Node, order: Order) -> None:
    """Add the launches of a pool whose input lies in `order`: one by its definition, unless passes would be faster."""
    assert isinstance(node.op, Window)
    pool = _Pool(node.op, node.inputs[0].type, node.shape, order, builder.target)
    axes = list(pool.in_passes())
    if not axes or not pool.gains_from([own for passes in axes for own in passes]):
        builder.loop_over_anchor("window", order)
        return
    source: Reader = partial(builder.read, node.inputs[0])
    for passes in axes:
        sources = [pool.padded(source, passes[0].axis)]
        for own in passes:
            index = variables("i", own.shape)
            rows, value = tuple(index[axis] for axis in order), pool.element(own, sources, index)
            if own is axes[-1][-1]:
                builder.loop("window", rows, builder.finish(index, value))
            else:
                level = builder.scratch(own.shape, order, pool.dtype)
                builder.loop("window_pass", rows, level.store(index, value))
                source = level.load
                sources.append(source)
