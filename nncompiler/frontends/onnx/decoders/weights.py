"""Make an exported decoder a float32 graph, whose weights take no more room than they did in its file."""

from dataclasses import replace
from functools import cache

import numpy as np

from ....ir import Array, Graph, Node, build, nn
from ....ir.ops import Cast, Constant, Decode, Extents, Gather, MatMul, Slice
from ....ir.sizes import high, is_live
from ....ir.stored import FEWEST_ENCODED
from ....ir.transform import transform, with_inputs
from ....ir.types import FLOAT16, FLOAT32, UINT8


def _encoded(matrix: Array) -> Node:
    """As it lies in memory, so that nothing is copied and tied embeddings have the same codes."""
    order = (0, 1) if matrix.flags.c_contiguous else (1, 0)
    unscaled = np.ones((1, 1), FLOAT32), np.zeros((1, 1), UINT8)
    return build.transpose(nn.decode(matrix.dtype.name, matrix.transpose(order), *unscaled, (1, 1)), order)


def encode_matrices(graph: Graph) -> Graph:
    """A Decode has one layout for prompts, steps and embeddings."""

    def encoded(x: Node) -> Node:
        is_matrix = x.dtype in (FLOAT16, FLOAT32) and x.rank > 1 and set(x.shape[:-2]) <= {1}
        if not (is_matrix and isinstance(x.op, Constant) and x.size >= FEWEST_ENCODED):
            return x
        return build.cast(build.reshape(_encoded(x.op.value.reshape(x.shape[-2:])), x.shape), x.dtype)

    def encode(old: Node, inputs: list[Node]) -> Node:
        match old.op:
            case MatMul():
                return with_inputs(old, [inputs[0], encoded(inputs[1])])
            case Gather(axis=0):
                return with_inputs(old, [encoded(inputs[0]), inputs[1]])
        return with_inputs(old, inputs)

    return transform(graph, encode)


def trim_tables(graph: Graph) -> Graph:
    """A table by position, such as of rotary angles, may be many times longer than the context."""

    def trim(old: Node, inputs: list[Node]) -> Node:
        match old:
            case Node(Slice(axis, start, 1, count), (Node(Constant()),)) if is_live(start, count):
                return old.op(build.slice_axis(inputs[0], axis, 0, high(start + count)))
        return with_inputs(old, inputs)

    return transform(graph, trim)


def widen_halves(graph: Graph) -> Graph:
    """What the bundle holds in half precision is then up to `--precision`, as it is for any language model."""
    widened = cache(lambda x: build.cast(x, FLOAT32) if x.dtype == FLOAT16 else x)

    def widen(old: Node, inputs: list[Node]) -> Node:
        match old.op:
            case Decode():
                return with_inputs(old, inputs)
            case Cast(dtype):
                return build.cast(inputs[0], FLOAT32 if dtype == FLOAT16 else dtype)
            case Extents(elements, type) if type.dtype == FLOAT16:
                return Extents(elements, replace(type, dtype=FLOAT32))()
        return with_inputs(old, list(map(widened, inputs)))

    return transform(graph, widen)
