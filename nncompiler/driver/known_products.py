"""The products by which a runner checks what no test has run on its hardware: a matrix unit, or a driver's images.

Each goes through the same stages and templates as a model. Its operands are whole numbers that every precision holds
and sums exactly, and are drawn at random, so a lane that takes or leaves a wrong element changes the result.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..bundle.forms import Check, as_check
from ..ir import Array, DType, Graph, Precision, TensorType, build
from ..ir.ops import Input, IntegerMatMul, IntegerProduct
from ..ir.types import BYTES, FLOAT32, INT8, INT32
from ..schedule.storage import PackedConstant
from ..schedule.weights import WeightFile
from ..targets import Target
from .compilation import Compilation, Operands

Compile = Callable[[Compilation, Target, Precision, WeightFile], Compilation]
_FOR_PIXELS = {8: Precision.BF16, 16: Precision.FP32}  # Four weights fill one. Neither needs anything of a device.
_ROWS, _DEPTH, _COLUMNS = 80, 256, 72  # Several instructions along each, and tiles that are not full.


def note_operands(unit: Compilation, *, target: Target) -> Compilation:
    """Those of the schedules' products that the target's matrix unit takes."""
    assert target.matrix_unit
    found = {
        Operands(Precision.INT8, node.inputs[0].dtype)
        if isinstance(node.op, IntegerProduct)
        else Operands(precision.for_operands(node.dtype), FLOAT32)
        for schedule in unit.plans
        for node, precision in schedule.precisions.items()
    }
    taken = (own for own in found if own.precision in target.matrix_unit.operands)
    return replace(unit, unit_operands=sorted(taken, key=str))


def checks_for(
    unit: Compilation, target: Target, compile: Compile, new_weights: Callable[[], WeightFile]
) -> Iterator[Check]:
    """One for each kind of operands that the form gives to an unproven unit, and for each kind of its images."""
    assert unit.bundle
    alone = replace(target, chain_groups=0)
    for operands in unit.unit_operands:
        assert target.matrix_unit and target.matrix_unit.operands[operands.precision].gain == 1, "it would be inexact"
        kind = operands.left if operands.left in BYTES else operands.precision
        yield _check(operands, alone, compile, new_weights(), f"its matrix unit, in {kind}")
    for pixel in sorted({image["pixel"] for image in unit.bundle.manifest["weights"].get("images", ())}):
        operands = Operands(_FOR_PIXELS[pixel], FLOAT32)
        yield _check(
            operands, replace(alone, tensor_cores=""), compile, new_weights(), f"its images of {pixel}-byte pixels"
        )


def _check(operands: Operands, target: Target, compile: Compile, weights: WeightFile, subject: str) -> Check:
    is_integer = operands.left in BYTES
    left, right = _bytes(operands.left) if is_integer else _small_floats()
    product = (left.astype(np.int64) @ right.astype(np.int64)).astype(INT32 if is_integer else FLOAT32)
    x, w = Input("x", TensorType(left.dtype, left.shape))(), build.constant(right)
    graph = Graph({"x": x}, {"y": IntegerMatMul()(x, w) if is_integer else build.matmul(x, w)})
    segment, offset = weights.place(PackedConstant(left, lambda node: node))
    bundle = compile(
        Compilation.of(graph), target, Precision.FP32 if is_integer else operands.precision, weights
    ).bundle
    assert bundle
    return as_check(bundle, (segment, offset // left.itemsize), product.nbytes, zlib.crc32(product.data), subject)


def _random_bytes(seed: int, *shape: int) -> Array:
    """NumPy keeps the stream of its legacy generator fixed, so a bundle's bytes do not depend on its version."""
    return np.random.RandomState(seed).randint(256, size=shape, dtype=np.uint8)


def _bytes(left: DType) -> tuple[Array, Array]:
    return _random_bytes(0, _ROWS, _DEPTH).view(left), _random_bytes(1, _DEPTH, _COLUMNS).view(INT8)


def _small_floats() -> tuple[Array, Array]:
    """Each sum has an odd number of odd terms. So none is zero, whose sign would be the device's choice."""
    left = np.array([-3, -1, 1, 3], FLOAT32)[_random_bytes(0, _ROWS, _DEPTH) % 4]
    np.fill_diagonal(left, 0)
    return left, np.array([-1, 1], FLOAT32)[_random_bytes(1, _DEPTH, _COLUMNS) % 2]
