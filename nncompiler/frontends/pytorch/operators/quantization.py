"""Fake quantisation: values are rounded to a grid of integer levels, but stay floats.

Each step is rounded as eager PyTorch rounds it, since a last bit can move a value by a whole level.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ....ir import Monoid, Node, build, nn, require
from ....ir.build import elementwise, where
from ....ir.types import BOOL, FLOAT32, arithmetic_dtype
from .call import Call, Table, Value, tensor
from .pointwise import is_infinite, truncate

_LEAST_SCALE = 6.1e-5  # About the smallest normal half.
_SCALE_OF_ZEROS = 0.1  # For a tensor that has no range.


@dataclass(frozen=True)
class _Grid:
    """The values (level - zero) * scale, for the levels from `low` to `high`."""

    scale: Node
    zero: Node
    low: int
    high: int

    @classmethod
    def of(cls, x: Node, scale: Value, zero: Value, axis: int | None, low: int, high: int) -> Self:
        """For the whole of `x`, or for each of its channels along `axis`."""
        shape = [1 if other in _pooled_axes(x, axis) else extent for other, extent in enumerate(x.shape)]
        scale, zero = (build.reshape(tensor(value, FLOAT32), shape) for value in (scale, zero))
        return cls(scale, zero, low, high)

    def steps(self, x: Node) -> Node:
        x = build.cast(x, arithmetic_dtype(x.dtype))
        return x * build.cast(1 / self.scale, x.dtype)

    def holds(self, level: Node) -> Node:
        return elementwise("and", elementwise("le", self.low, level), elementwise("le", level, self.high))

    def offset(self, level: Node) -> Node:
        """From zero to the nearest level that there is. NaN takes the lowest."""
        return where(elementwise("le", self.low, level), nn.clip(level, None, self.high), self.low) - self.zero

    def snap(self, x: Node, *, has_whole_zero: bool = True) -> tuple[Node, Node]:
        """The nearest values on the grid, and where they were not clipped, which is where a gradient passes."""
        steps = self.steps(x)
        if has_whole_zero:
            level = build.cast(elementwise("rint", steps), FLOAT32) + self.zero
        else:
            level = build.cast(elementwise("rint", steps + build.cast(self.zero, steps.dtype)), FLOAT32)
        return self.offset(level) * self.scale, self.holds(level)


def _pooled_axes(x: Node, axis: int | None) -> list[int]:
    return [other for other in range(x.rank) if axis is None or other != build.normalize_axis(axis, x.rank)]


def _is_on(flag: Node) -> Node:
    return build.reshape(build.cast(flag, BOOL), ())


def _if_enabled(flag: Node, x: Node, snapped: Node, is_inside: Node) -> tuple[Node, Node]:
    is_on = _is_on(flag)
    return where(is_on, build.cast(snapped, x.dtype), x), elementwise("or", elementwise("not", is_on), is_inside)


def per_tensor(x: Node, scale: Value, zero: Value, low: int, high: int, *, call: Call) -> tuple[Node, Node]:
    return per_channel(x, scale, zero, None, low, high, call=call)


def per_tensor_if(x: Node, scale: Node, zero: Node, enabled: Node, low: int, high: int) -> tuple[Node, Node]:
    return _if_enabled(enabled, x, *_Grid.of(x, scale, zero, None, low, high).snap(x))


def per_channel(
    x: Node, scale: Value, zero: Value, axis: int | None, low: int, high: int, *, call: Call
) -> tuple[Node, Node]:
    grid, is_whole = _Grid.of(x, scale, zero, axis, low, high), not isinstance(zero, Node) or zero.dtype.kind != "f"
    if is_whole:
        call.check(grid.holds(grid.zero), RuntimeError, "zero_point must lie between quant_min and quant_max")
    return grid.snap(x, has_whole_zero=is_whole)


def learnable(x: Node, scale: Node, zero: Node, axis: int | None, low: int, high: int, factor: float = 1) -> Node:
    return _Grid.of(x, scale, nn.clip(elementwise("rint", zero), low, high), axis, low, high).snap(x)[0]


def learnable_backward(
    gradient: Node, x: Node, scale: Node, zero: Node, axis: int | None, low: int, high: int, factor: float = 1
) -> list[Node]:
    """Rounding passes gradients straight through. PyTorch rounds a lone zero point differently on the way back."""
    whole = truncate(zero + 0.5) if axis is None else elementwise("rint", zero)
    grid = _Grid.of(x, scale, nn.clip(whole, low, high), axis, low, high)
    gradient, steps = build.cast(gradient, FLOAT32), build.cast(grid.steps(x), FLOAT32)
    level = elementwise("rint", steps) + grid.zero
    is_inside = grid.holds(level)

    def total(slopes: Node) -> Node:
        return build.reshape(build.reduce(Monoid.SUM, gradient * slopes, _pooled_axes(x, axis)) * factor, [scale.size])

    of_scale, of_zero = grid.offset(level) - where(is_inside, steps, 0), where(is_inside, 0, grid.scale * -1)
    return [gradient * build.cast(is_inside, FLOAT32), total(of_scale), total(of_zero)]


def _quotient(x: Node, scale: Node) -> Node:
    """A number that rounds as the exact `x / scale` does. In a range such as -1 to 1, that is all but a tie."""
    rest = elementwise("rem", x, scale)
    return elementwise("rint", (x - rest) / scale) + (nn.sign(rest * 2 - scale) / 4 + 0.5)


def _fit_range(least: Node, most: Node, low: int, high: int, symmetric: bool) -> tuple[Node, Node]:
    """The scale and zero point of a grid that covers a range and zero, as FBGEMM chooses them."""
    below, above, half = nn.relu(least * -1), nn.relu(most), (high - low) // 2
    is_centred = elementwise("and", elementwise("lt", 0, elementwise("min", below, above)), tensor(symmetric, BOOL))
    centred = elementwise("max", below / (half + 1), above / half) * ((2 * half + 1) / (high - low))
    scale = where(is_centred, centred, (below + above) / (high - low))
    scale = where(elementwise("lt", scale, 1 / float(np.finfo(np.float32).max)), _SCALE_OF_ZEROS, scale)
    down, up = _quotient(below, scale), _quotient(above, scale)
    zero = where(elementwise("lt", down + abs(low), up + abs(high)), low + down, high - up)  # From the smaller terms.
    zero = where(is_centred, (low + high) / 2, zero)
    return nn.clip(scale, _LEAST_SCALE, None), nn.clip(elementwise("rint", zero), low, high)


def observed(
    x: Node,
    observes: Node,
    quantises: Node,
    least: Node,
    most: Node,
    scale: Node,
    zero: Node,
    rate: float,
    low: int,
    high: int,
    axis: int,
    is_per_channel: bool = False,
    symmetric: bool = False,
    *,
    call: Call,
) -> list[Node]:
    """A moving average of the range, a grid that fits it, and `x` on that grid. The new state follows the results."""
    require(least.size, "the observer has yet to size its buffers: run the model once before compiling it")
    channels = axis if is_per_channel else None

    def follow(average: Node, extreme: Monoid) -> Node:
        seen = build.reshape(build.reduce(extreme, tensor(x, average.dtype), _pooled_axes(x, channels)), average.shape)
        return where(_is_on(observes), where(is_infinite(average), seen, average + (seen - average) * rate), average)

    least, most, is_on = follow(least, Monoid.MIN), follow(most, Monoid.MAX), _is_on(quantises)
    has_range = elementwise("or", elementwise("not", is_on), elementwise("le", least, most))
    call.check(has_range, RuntimeError, "the observer has seen NaN, or nothing")
    fitted = _fit_range(tensor(least, FLOAT32), tensor(most, FLOAT32), low, high, symmetric)
    scale, zero = (
        where(is_on, build.reshape(build.cast(new, old.dtype), old.shape), old)
        for new, old in zip(fitted, (scale, zero), strict=True)
    )
    snapped = _Grid.of(x, scale, zero, channels, low, high).snap(x)
    return [*_if_enabled(quantises, x, *snapped), least, most, scale, zero]


OPERATORS: Table = {
    "fake_quantize_per_tensor_affine_cachemask": per_tensor,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": per_tensor_if,
    "fake_quantize_per_channel_affine_cachemask": per_channel,
    "_fake_quantize_learnable_per_tensor_affine": lambda x, scale, zero, *rest: learnable(x, scale, zero, None, *rest),
    "_fake_quantize_learnable_per_tensor_affine_backward": (
        lambda gradient, x, scale, zero, *rest: learnable_backward(gradient, x, scale, zero, None, *rest)
    ),
    "_fake_quantize_learnable_per_channel_affine": learnable,
    "_fake_quantize_learnable_per_channel_affine_backward": learnable_backward,
    "_fused_moving_avg_obs_fq_helper_functional": observed,
}
