"""The operators that draw random numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from hashlib import blake2b
from typing import Any

import numpy as np

from ....ir import DType, Node, Shape, build, nn, require
from ....ir.build import cast, constant, elementwise, where
from ....ir.interpreter import static_value
from ....ir.nn import random
from ....ir.scalar import Monoid
from ....ir.sizes import Extent
from ....ir.types import INT32, INT64, UINT32, arithmetic_dtype
from ..tensors import element_type
from .arguments import Table
from .signatures import forwards_to


@dataclass(frozen=True)
class Noise:
    """The random numbers of one node.

    They follow from its place in the model and not from the order of lowering, so they stay the same whether a loop
    is unrolled, a branch is decided or the graph is cut.
    """

    key: random.Key
    place: tuple[tuple[str, ...], ...]  # The names of its outputs, after those of each node that it lies in.
    trips: tuple[Extent, ...]  # How far each loop around it has come.

    def uniform(self, shape: Shape, seed: float | None, draw: int = 0) -> Node:
        digest = blake2b(ascii((self.place, seed, draw)).encode(), digest_size=8).digest()
        first, second = (constant(word, UINT32) for word in np.frombuffer(digest, "<u4"))
        first, second = reduce(random.mixed, (constant(trip, UINT32) for trip in self.trips), (first, second))
        return random.uniform((self.key[0] + first, self.key[1] + second), shape)


def _real(dtype: DType) -> DType:
    require(dtype.kind == "f", f"its result cannot be of type {dtype}")
    return dtype


def _uniform(shape: Shape, dtype: DType, *, noise: Noise, low: float, high: float, seed: float | None = None) -> Node:
    """Rounding never reaches `high`."""
    require(max(abs(low), abs(high), high - low) <= float(np.finfo(dtype).max), f"its range is too wide for {dtype}")
    require(low <= high, f"its 'low' of {low:g} is above its 'high' of {high:g}")
    spread = cast(noise.uniform(shape, seed), arithmetic_dtype(dtype)) * (high - low) + low
    return cast(elementwise("min", spread, float(np.nextafter(dtype.type(high), dtype.type(low)))), dtype)


def _normal(shape: Shape, dtype: DType, *, noise: Noise, mean: float, scale: float, seed: float | None = None) -> Node:
    standard = random.normal(noise.uniform(shape, seed), noise.uniform(shape, seed, 1))
    return cast(cast(standard, arithmetic_dtype(dtype)) * scale + mean, dtype)


def _with_like_form(name: str, draw: Callable[..., Node]) -> Table:
    @forwards_to(draw)
    def shaped(*, shape: Sequence[int], dtype: int, **others: Any) -> Node:
        require(min(shape, default=0) >= 0, f"its shape {shape} has a negative extent")
        return draw(tuple(shape), _real(element_type(dtype)), **others)

    @forwards_to(draw)
    def like(x: Node, *, dtype: int = 0, **others: Any) -> Node:
        return draw(x.shape, _real(element_type(dtype) if dtype else x.dtype), **others)

    return {name: shaped, f"{name}Like": like}


def bernoulli(chance: Node, *, noise: Noise, dtype: int = 0, seed: float | None = None) -> Node:
    """The body in its schema gives 1 with the opposite chance."""
    wide = nn.widen(chance)
    is_hit = elementwise("lt", cast(noise.uniform(chance.shape, seed), wide.dtype), wide)
    return cast(is_hit, element_type(dtype) if dtype else chance.dtype)


def multinomial(logits: Node, *, noise: Noise, dtype: int, sample_size: int, seed: float | None = None) -> Node:
    """The first class at which the running sum of the odds passes a draw. Rounding never leads to a masked one."""
    require(logits.rank == 2, f"its input must be a matrix, not {logits.type}")
    require(sample_size > 0, f"its 'sample_size' must be positive, not {sample_size}")
    require(element_type(dtype) in (INT32, INT64), f"its result cannot be of type {element_type(dtype)}")
    wide = build.unsqueeze(nn.widen(logits), [1])
    odds = elementwise("exp", wide - build.reduce(Monoid.MAX, wide, [2]))
    sums, classes, is_possible = build.scan(Monoid.SUM, odds, 2), nn.positions(odds, 2), elementwise("ne", odds, 0)
    drawn = cast(noise.uniform((logits.shape[0], sample_size, 1), seed), wide.dtype) * nn.total(odds, [2])
    last = build.reduce(Monoid.MAX, where(is_possible, classes, 0), [2])
    is_past = elementwise("and", is_possible, elementwise("lt", drawn, sums))
    return cast(build.reduce(Monoid.MIN, where(is_past, classes, last), [2], keepdims=False), element_type(dtype))


def dropout(
    x: Node, ratio: Node | None = None, training: Node | None = None, *, noise: Noise, seed: int | None = None
) -> list[Node]:
    """Both the ratio and the mode may be fed."""
    is_training = build.reshape(training or constant(False), ())
    if _is_zero(is_training):
        return dropout_at_inference(x)
    share = cast(build.reshape(ratio or constant(0.5), ()), nn.widen(x).dtype)
    if (fixed := static_value(share)) is not None:
        require(0 <= fixed < 1, f"its 'ratio' must be at least 0 and below 1, not {fixed:g}")
    if _is_zero(share):
        return dropout_at_inference(x)
    share = where(is_training, share, 0)
    is_kept = elementwise("le", share, cast(noise.uniform(x.shape, seed), share.dtype))
    return [cast(nn.widen(x) * cast(is_kept, share.dtype) / (1 - share), x.dtype), is_kept]


def _is_zero(scalar: Node) -> bool:
    value = static_value(scalar)
    return value is not None and not value


def dropout_at_inference(x: Node) -> list[Node]:
    return [x, build.broadcast(constant(True), x.shape)]


def dropout_with_float_mask(x: Node) -> list[Node]:
    return [x, build.broadcast(constant(1, x.dtype), x.shape)]


OPERATORS: Table = {
    **_with_like_form("RandomNormal", _normal),
    **_with_like_form("RandomUniform", _uniform),
    "Bernoulli": bernoulli,
    "Dropout": {7: dropout_with_float_mask, 10: dropout_at_inference, 12: dropout},
    "Multinomial": multinomial,
}
