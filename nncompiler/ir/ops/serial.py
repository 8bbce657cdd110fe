"""Ops that work their way along one axis, so that no element of the result has a formula of its own."""

from dataclasses import dataclass

import numpy as np

from ..errors import require
from ..graph import Node, Op
from ..scalar import FUNCTIONS, Monoid
from ..sizes import Extent, assume, assume_same, minimum
from ..types import FLOAT32, FLOAT64, INT32, Array, TensorType, arithmetic_dtype, replaced, spell_shape
from .pointwise import broadcast_shape, common_dtype


@dataclass(frozen=True)
class Serial(Op):
    """Each line along `axis` is treated alone. There is no `element`: each of these has a kernel of its own."""

    axis: int

    def carry(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == self.axis else axis

    def _check(self, x: TensorType, monoid: Monoid | None = None) -> None:
        require(0 <= self.axis < x.rank, f"axis {self.axis} is out of range for a tensor of rank {x.rank}")
        if monoid:
            require(x.dtype.kind in FUNCTIONS[monoid].kinds, f"{monoid.name.lower()} does not apply to {x.dtype}")


@dataclass(frozen=True)
class Scan(Serial):
    """Combine each element with all those before it."""

    monoid: Monoid

    def infer(self, x: TensorType) -> TensorType:
        self._check(x, self.monoid)
        return x

    def evaluate(self, x: Array) -> Array:
        return self.monoid.ufunc.accumulate(x, self.axis, FLOAT64 if x.dtype.kind == "f" else x.dtype)


@dataclass(frozen=True)
class Sort(Serial):
    """The int32 positions of the first `count` elements in sorted order.

    Equal elements keep their order, NaN is greater than any number, and true is greater than false.
    """

    count: Extent
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        self._check(x)
        extent = x.shape[self.axis]
        assume(minimum(self.count, extent - self.count), "an axis of ", extent, " has no ", self.count, " elements")
        return TensorType(INT32, (*x.shape[: self.axis], self.count, *x.shape[self.axis + 1 :]))

    def evaluate(self, x: Array) -> Array:
        if self.descending:
            order = x.shape[self.axis] - 1 - np.flip(np.flip(x, self.axis).argsort(self.axis, stable=True), self.axis)
        else:
            order = x.argsort(self.axis, stable=True)
        return np.asarray(order.take(np.arange(self.count), self.axis))


@dataclass(frozen=True)
class Scatter(Serial):
    """The first input, with each update combined into the position that its index names, from first to last.

    With no monoid an update replaces what is there. An index outside [0, extent) drops its update. Updates match the
    first input on every other axis, and indices stretch to match the updates.
    """

    monoid: Monoid | None = None

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        self._check(x, self.monoid)
        require(indices.dtype.kind == "i", "scattering needs signed indices")
        shapes = "indices ", *spell_shape(indices.shape), " and updates ", *spell_shape(updates.shape)
        message = *shapes, " do not fit ", *spell_shape(x.shape)
        assume(0 if x.rank == indices.rank == updates.rank else -1, *message)
        wanted = replaced(x.shape, self.axis, indices.shape[self.axis])
        assume_same(updates.shape, wanted, *message)
        assume_same(
            indices.shape, [1 if n == 1 else own for n, own in zip(indices.shape, wanted, strict=True)], *message
        )
        return TensorType(common_dtype(x, updates), x.shape)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        targets = np.broadcast_to(indices, updates.shape)
        sources = np.nonzero((targets >= 0) & (targets < x.shape[self.axis]))
        places = (*sources[: self.axis], targets[sources], *sources[self.axis + 1 :])
        result = x.astype(arithmetic_dtype(x.dtype))
        if self.monoid:
            self.monoid.ufunc.at(result, places, updates[sources])
        else:
            result[places] = updates[sources]
        return result


@dataclass(frozen=True)
class Suppress(Serial):
    """Non-maximum suppression: the int32 positions of the first `count` boxes that are picked, and then -1.

    The best score that is left is picked, or the first of equal ones, and never a NaN. That removes every box whose
    intersection over union with it exceeds `overlap`. The other inputs stretch to match the scores: the two lower
    coordinates of each box, its two upper ones, and the overlap, which is the same along a line.
    """

    count: Extent

    def infer(self, scores: TensorType, *others: TensorType) -> TensorType:
        self._check(scores)
        require(len(others) == 5 and common_dtype(scores, *others) == FLOAT32, "suppression takes six float32 tensors")
        stretched = broadcast_shape([x.shape for x in (scores, *others)])
        message = "the boxes do not fit scores ", *spell_shape(scores.shape)
        assume_same((*stretched, others[4].shape[self.axis]), (*scores.shape, 1), *message)
        assume(minimum(self.count, scores.shape[self.axis] - self.count), "it cannot pick ", self.count, " boxes")
        return TensorType(INT32, (*scores.shape[: self.axis], self.count, *scores.shape[self.axis + 1 :]))

    def evaluate(self, *arrays: Array) -> Array:
        scores, *corners, overlap = (np.moveaxis(x, self.axis, -1) for x in np.broadcast_arrays(*arrays))
        picks = np.full((*scores.shape[:-1], self.count), -1, INT32)
        for line in np.ndindex(scores.shape[:-1]):
            lows, highs = np.reshape([corner[line] for corner in corners], (2, 2, -1))
            areas = (highs - lows).prod(0)
            left = np.argsort(-scores[line], stable=True)[: np.count_nonzero(~np.isnan(scores[line]))]
            for number in range(self.count):
                if not left.size:
                    break
                best, left = left[:1], left[1:]
                picks[line][number] = best[0]
                sides = np.minimum(highs[:, left], highs[:, best]) - np.maximum(lows[:, left], lows[:, best])
                shared = sides.prod(0)
                ratios = shared / (areas[left] + areas[best] - shared)
                left = left[~((sides > 0).all(0) & (ratios > overlap[line][0]))]
        return np.moveaxis(picks, -1, self.axis)
