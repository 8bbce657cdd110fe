"""Random numbers with no state: each is a hash of its position and a key, made by the kernel that needs it."""

from dataclasses import replace
from functools import reduce as fold
from math import pi
from operator import add

from ..build import cast, constant, elementwise, positions, reshape, slice_axis
from ..errors import require
from ..graph import KEY, Graph, Node
from ..index import row_major_strides
from ..ops import Input
from ..types import FLOAT32, UINT32, Shape, TensorType, replaced

Key = tuple[Node, Node]  # Two uint32 scalars.
KEY_TYPE = TensorType(UINT32, (3,))  # The low and the high half of the seed, and the number of calls so far.

_WORDS = Input(KEY, KEY_TYPE)
_GOLDEN_RATIO = 0x9E3779B9
_ROUNDS = 4


def _scramble(x: Node) -> Node:
    """MurmurHash3's finaliser: a permutation in which each bit of the input flips about half of the output's."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = elementwise("bitxor", x, elementwise("shr", x, shift)) * factor
    return elementwise("bitxor", x, elementwise("shr", x, 16))


def stream(key: Key, number: int) -> Key:
    """The `number`th of the unrelated keys that come from `key`."""
    return key[0], key[1] + number * _GOLDEN_RATIO % (1 << 32)


def mixed(key: Key, word: Node) -> Key:
    """A key that is unrelated to those from any other key or uint32 word, however near: a Feistel network."""
    left, right = key
    for number in range(1, _ROUNDS + 1):
        left, right = right, elementwise("bitxor", left, _scramble(right + word + number * _GOLDEN_RATIO % (1 << 32)))
    return left, right


def key_of_call() -> Key:
    """It differs from call to call. A graph may have one, and must then go through `with_key`."""
    words = _WORDS()
    low, high, calls = (reshape(slice_axis(words, 0, at, at + 1), ()) for at in range(3))
    return mixed((low, high), calls)


def with_key(graph: Graph) -> Graph:
    """With the state behind `key_of_call` as its last input and output, if it draws at all."""
    require(KEY not in (*graph.inputs, *graph.outputs), f"the name {KEY!r} is reserved")
    words = next((node for node in graph.nodes if node.op == _WORDS), None)
    if words is None:
        return graph
    advanced = words + constant([0, 0, 1], UINT32)
    return replace(
        graph,
        inputs={**graph.inputs, KEY: words},
        outputs={**graph.outputs, KEY: advanced},
        layers={**graph.layers, advanced: (KEY,)},
        state={**graph.state, KEY: KEY},
    )


def uniform(key: Key, shape: Shape) -> Node:
    """float32 in [0, 1). Each element follows from the key and from its row-major position alone."""
    steps = (
        reshape(cast(positions(extent), UINT32) * step, replaced((1,) * len(shape), axis, extent))
        for axis, (extent, step) in enumerate(zip(shape, row_major_strides(shape), strict=True))
    )
    bits = _scramble(elementwise("bitxor", _scramble(fold(add, steps, key[0])), key[1]))
    return cast(elementwise("shr", bits, 8), FLOAT32) * constant(2.0**-24, FLOAT32)


def normal(first: Node, second: Node) -> Node:
    """Standard normal numbers from two sets of uniform ones, by the Box-Muller transform."""
    return elementwise("sqrt", elementwise("log", 1 - first) * -2) * elementwise("cos", second * (2 * pi))
