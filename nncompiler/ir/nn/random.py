"""Random numbers with no state: each is a hash of its position and a key, made by the kernel that needs it."""

from functools import reduce as fold
from math import pi
from operator import add

import numpy as np

from ..build import cast, constant, elementwise
from ..graph import Node
from ..index import row_major_strides
from ..types import FLOAT32, UINT32, Shape
from .statistics import along

Key = tuple[Node, Node]  # Two uint32 scalars.

_GOLDEN_RATIO = 0x9E3779B9


def _scramble(x: Node) -> Node:
    """MurmurHash3's finaliser: a permutation in which each bit of the input flips about half of the output's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = elementwise("bitxor", x, elementwise("shr", x, shift)) * factor
    return elementwise("bitxor", x, elementwise("shr", x, 16))


def stream(key: Key, number: int) -> Key:
    """The `number`th of the unrelated keys that come from `key`."""
    return key[0], key[1] + number * _GOLDEN_RATIO % (1 << 32)


def uniform(key: Key, shape: Shape) -> Node:
    """float32 in [0, 1)."""
    axes = enumerate(zip(shape, row_major_strides(shape), strict=True))
    steps = (along(np.arange(extent) * step, axis, len(shape), UINT32) for axis, (extent, step) in axes)
    bits = _scramble(elementwise("bitxor", _scramble(fold(add, steps, key[0])), key[1]))
    return cast(elementwise("shr", bits, 8), FLOAT32) * constant(2.0**-24, FLOAT32)


def normal(first: Node, second: Node) -> Node:
    """Standard normal numbers from two sets of uniform ones, by the Box-Muller transform."""
    return elementwise("sqrt", elementwise("log", 1 - first) * -2) * elementwise("cos", second * (2 * pi))
