"""Tensors made from nothing, random ones, and assertions."""

import math
from typing import Any

import numpy as np

from ....ir import Node, build, nn, require
from ....ir.nn import random
from ....ir.sizes import is_live, maximum
from ....ir.types import BOOL, FLOAT32, INT64, UINT8, ceil_div
from .call import Call, Ints, Table, Value, filled, tensor


def full(shape: Ints, value: Value, *, call: Call) -> Node:
    return filled(shape, value, call.dtype)


def full_like(x: Node, value: Value, *, call: Call) -> Node:
    return filled(x.shape, value, call.dtype)


def empty(shape: Ints, layout: Ints = (), *, call: Call) -> Node:
    return filled(shape, 0, call.dtype)


def arange(start: Any, end: Any, step: float = 1) -> Node:
    if is_live(start, end):
        require(isinstance(step, int), "a range to a live extent must have a whole step")
        span = end - start if step > 0 else start - end
        return iota(maximum(ceil_div(span, abs(int(step))), 0), start, int(step))
    return build.constant(start + step * np.arange(math.ceil((end - start) / step)))


def iota(length: int, start: int, step: int) -> Node:
    return build.cast(build.positions(length), INT64) * step + start


def rand(shape: Ints, *, call: Call) -> Node:
    """Rounding to a narrower type must not reach one."""
    gap = 2.0**-8 if call.is_bfloat16 else max(float(np.finfo(call.dtype).epsneg), 2.0**-24)
    return nn.clip(call.uniform(tuple(shape)), None, 1 - gap)


def randn(shape: Ints, *, call: Call) -> Node:
    return random.normal(call.uniform(tuple(shape)), call.uniform(tuple(shape)))


def randint(low: int, high: int, shape: Ints, *, call: Call) -> Node:
    require(high - low <= 1 << 16, "random integers may span at most 65,536 values")
    return build.cast(build.elementwise("floor", call.uniform(tuple(shape)) * (high - low)), call.dtype) + low


def normal(mean: Value, deviation: Value = 1, shape: Ints = (), *, call: Call) -> Node:
    center, spread = tensor(mean, FLOAT32), tensor(deviation, FLOAT32)
    return randn(build.broadcast(center + spread, shape).shape, call=call) * spread + center


def exponential(x: Node, rate: float = 1, *, call: Call) -> Node:
    """Never zero, because the Gumbel trick takes its logarithm."""
    return build.elementwise("log", nn.clip(call.uniform(x.shape), 2.0**-25, None)) / -rate


def bernoulli(x: Node, p: Value | None = None, *, call: Call) -> Node:
    numbers = call.uniform(x.shape)
    return build.elementwise("lt", numbers, tensor(x if p is None else p, numbers.dtype))


def dropout(x: Node, p: float, train: bool | None, *, call: Call) -> tuple[Node, Node]:
    if train is False:
        return x, filled(x.shape, True, BOOL)
    is_kept = build.cast(bernoulli(x, 1 - p, call=call), UINT8)  # Bytes are stored in vectors, and booleans are not.
    return x * build.cast(is_kept, x.dtype) * (1 / (1 - p) if p < 1 else 0), is_kept


def assert_tensor(holds: Node, message: str = "an assertion failed", *, call: Call) -> None:
    call.check(build.cast(holds, BOOL), RuntimeError, message)


def assert_scalar(holds: Value, message: str, *, call: Call) -> None:
    assert_tensor(tensor(holds, BOOL), message, call=call)


OPERATORS: Table = {
    "full": full,
    "full_like": full_like,
    "fill": full_like,
    "scalar_tensor": lambda value, *, call: tensor(value, call.dtype),
    "empty": empty,
    "_efficientzerotensor": empty,
    "empty_strided": empty,
    "empty_permuted": empty,
    "new_empty_strided": lambda _, shape, strides, *, call: empty(shape, call=call),
    "arange.default": lambda end: arange(0, end),
    "arange": arange,
    "prims.iota": iota,
    "rand": rand,
    "rand_like": lambda x, *, call: rand(x.shape, call=call),
    "randn": randn,
    "randn_like": lambda x, *, call: randn(x.shape, call=call),
    "randint.default": lambda high, shape, *, call: randint(0, high, shape, call=call),
    "randint.low": randint,
    "uniform": lambda x, low=0, high=1, *, call: rand(x.shape, call=call) * (high - low) + low,
    "normal_functional": lambda x, mean=0, std=1, *, call: normal(mean, std, x.shape, call=call),
    "normal": normal,
    "exponential": exponential,
    "randperm": lambda count, *, call: build.argsort(call.uniform((count,)), 0, count),
    "bernoulli": bernoulli,
    "native_dropout": dropout,
    "_assert_async": assert_tensor,
    "_assert_scalar": assert_scalar,
    "_assert_tensor_metadata": lambda *_, **__: None,
}
