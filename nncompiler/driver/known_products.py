"""The products by which a runner checks what no test has run on its hardware: a matrix unit, or a driver's images.

Each goes through the same stages and templates as a model. Its operands are whole numbers that every precision holds
and sums exactly, and are drawn at random, so a lane that takes or leaves a wrong element changes the result.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..bundle.forms import Check, as_check
from ..ir import Array, DType, Graph, Node, Precision, TensorType, build, nn
from ..ir.ops import Input, IntegerMatMul, IntegerProduct
from ..ir.types import BYTES, FLOAT16, FLOAT32, INT8, INT32
from ..schedule.algorithms import Algorithm, candidates
from ..schedule.algorithms.implicit_gemm import ImplicitGemm
from ..schedule.algorithms.tensor_attention import TensorAttention
from ..schedule.lowering import Schedule
from ..schedule.multiplies.tensor import TensorMultiply
from ..schedule.storage import PackedConstant
from ..schedule.weights import WeightFile
from ..targets import Target
from .compilation import Compilation, UnitUse

Compile = Callable[[Compilation, Target, Precision, WeightFile], Compilation]
_FOR_PIXELS = {8: Precision.BF16, 16: Precision.FP32}  # Four weights fill one. Neither needs anything of a device.
_ROWS, _DEPTH, _COLUMNS = 80, 256, 72  # Several instructions along each, and tiles that are not full.
_KEYS, _CHANNELS = 80, 32


class _Known(NamedTuple):
    operand: Array
    compute: Callable[[Node], Node]  # From that.
    result: Array


def note_unit_uses(unit: Compilation, *, target: Target) -> Compilation:
    """Each kind of product in the schedules that the target's matrix unit takes."""

    def use(schedule: Schedule, node: Node) -> UnitUse:
        if isinstance(node.op, IntegerProduct):
            return UnitUse(Precision.INT8, node.inputs[0].dtype)
        is_attention = isinstance(schedule.algorithms.get(node), TensorAttention)
        return UnitUse(schedule.precisions[node].for_operands(node.dtype), FLOAT32, is_attention)

    assert target.matrix_unit
    found = {use(schedule, node) for schedule in unit.plans for node in schedule.precisions}
    found |= {own._replace(is_attention=False) for own in found}
    taken = (own for own in found if own.precision in target.matrix_unit.operands)
    return replace(unit, unit_uses=sorted(taken, key=str))


def choose_telling_algorithms(schedule: Schedule, *, target: Target) -> Schedule:
    """A known product is small, and the cost model might leave it to a kernel that proves nothing."""

    def is_telling(found: Algorithm) -> bool:
        if isinstance(found, ImplicitGemm):
            return isinstance(found.multiply, TensorMultiply) or not target.matrix_unit
        return isinstance(found, TensorAttention)

    def choose(node: Node) -> Algorithm:
        return max(candidates(node, target, precision=schedule.precisions[node]), key=is_telling)

    return replace(schedule, algorithms={node: choose(node) for node in schedule.precisions})


def checks_for(
    unit: Compilation, target: Target, compile: Compile, new_weights: Callable[[], WeightFile]
) -> Iterator[Check]:
    """One for each use that a form makes of an unproven unit, and for each kind of its images."""

    def check(known: _Known, target: Target, precision: Precision, subject: str) -> Check:
        weights, (operand, compute, result) = new_weights(), known
        x = Input("x", TensorType(operand.dtype, operand.shape))()
        segment, offset = weights.place(PackedConstant(operand, lambda node: node))
        graph = Graph({"x": x}, {"y": compute(x)})
        bundle = compile(Compilation.of(graph), replace(target, chain_groups=0), precision, weights).bundle
        assert bundle
        return as_check(bundle, (segment, offset // operand.itemsize), result.nbytes, zlib.crc32(result.data), subject)

    assert unit.bundle
    for precision, left, is_attention in unit.unit_uses:
        assert target.matrix_unit and target.matrix_unit.operands[precision].gain == 1, "it would be inexact"
        if left in BYTES:
            yield check(_of_bytes(left), target, Precision.FP32, f"its matrix unit, in {left}")
        elif is_attention:
            yield check(_attention(), target, precision, f"its matrix unit, in attention of {precision}")
        else:
            yield check(_of_floats(), target, precision, f"its matrix unit, in {precision}")
    for pixel in sorted({image["pixel"] for image in unit.bundle.manifest["weights"].get("images", ())}):
        subject = f"its images of {pixel}-byte pixels"
        yield check(_of_floats(), replace(target, tensor_cores=""), _FOR_PIXELS[pixel], subject)


def _random(seed: int) -> np.random.RandomState:
    """NumPy keeps the stream of its legacy generator fixed, so a bundle's bytes do not depend on its version."""
    return np.random.RandomState(seed)


def _drawn(values: tuple[int, ...], seed: int, *shape: int) -> Array:
    return np.array(values, FLOAT32)[_random(seed).randint(len(values), size=shape, dtype=np.uint8)]


def _of_bytes(dtype: DType) -> _Known:
    left = _random(0).randint(256, size=(_ROWS, _DEPTH), dtype=np.uint8).view(dtype)
    right = _random(1).randint(256, size=(_DEPTH, _COLUMNS), dtype=np.uint8).view(INT8)
    return _Known(left, lambda x: IntegerMatMul()(x, build.constant(right)), left.astype(INT32) @ right.astype(INT32))


def _of_floats() -> _Known:
    """Each sum has an odd number of odd terms. So none is zero, whose sign would be the device's choice."""
    left, right = _drawn((-3, -1, 1, 3), 0, _ROWS, _DEPTH), _drawn((-1, 1), 1, _DEPTH, _COLUMNS)
    np.fill_diagonal(left, 0)
    return _Known(left, lambda x: build.matmul(x, build.constant(right)), left @ right)


def _attention() -> _Known:
    """Each query is a multiple of one key, which takes all the weight. A half rounds away the rest, and exp's error."""
    keys, values = _drawn((-1, 1), 0, _KEYS, _CHANNELS), _drawn((*range(-15, 0), *range(1, 16)), 1, _KEYS, _CHANNELS)
    order = _random(2).permutation(_KEYS)

    def attend(x: Node) -> Node:
        q, k, v = (build.narrow(x, 0, part, 1) for part in range(3))
        weights = nn.softmax(build.matmul(q, build.transpose(k, (0, 2, 1))), [2])
        return build.cast(build.matmul(weights, v), FLOAT16)

    return _Known(np.stack([4 * keys[order], keys, values]), attend, values[order].astype(FLOAT16))
