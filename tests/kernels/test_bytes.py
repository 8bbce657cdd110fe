"""Bytes, and int32 beside them, in vectors and in their tails, against NumPy."""

import numpy as np
import pytest
from onnx import helper

from tests.compiled import compile_model, needs_oclgrind, run_compiled
from tests.devices.test_simulated_ranges import simulate
from tests.kernels.quantised import levels
from tests.passes.quantised_models import Net

UNARY = {"Abs": np.abs, "BitwiseNot": np.invert, "Sign": np.sign}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
}
DIVISIONS = {"Div": lambda a, b: np.trunc(a / b.astype(float)).astype(np.int64), "Mod": np.mod}
TESTS = {"Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal}
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 2**23 + 1, -0.0, 1e-40, 0.25, 0.75, -0.25])


def cast(n, x, dtype):
    return n("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def functions(n, a, b):
    """Of two tensors, each a name and a value."""
    (x, left), (y, right), number = a, b, a[1].dtype.type
    for op, function in UNARY.items():
        yield n(op, x), function(left)
    for op, function in BINARY.items():
        yield n(op, x, y), function(left, right)
    for op, test in TESTS.items():
        yield n("Where", n(op, x, y), x, n("BitwiseNot", y)), np.where(test(left, right), left, ~right)
    divisor = n("BitwiseOr", n("BitwiseAnd", y, ~number(1)), number(2))  # Neither 0 nor -1.
    for op, function in DIVISIONS.items():
        yield n(op, x, divisor), function(left, right & ~number(1) | number(2))
    if left.dtype.kind == "i":
        yield n("Neg", x), -left
    else:
        count = n("BitwiseAnd", y, number(7))
        yield n("BitShift", x, count, direction="LEFT"), left << (right & 7)
        yield n("BitShift", x, count, direction="RIGHT"), left >> (right & 7)
        yield n("BitShift", x, number(3), direction="RIGHT"), left >> 3
    for dtype in np.int8, np.uint8, np.int16, np.uint32, np.bool_:
        yield cast(n, x, dtype), left.astype(dtype)
    yield n("BitwiseXor", x, ~number(77)), left ^ ~number(77)


def hashed(n, results):
    """A few results in each int32 output, which shows bits that should be gone. The odd multiplier hides none."""
    results = list(results)
    for start in range(0, len(results), 6):
        total = levels(n.random, np.uint8, results[0][1].size)  # Only a kernel that moves bytes has integer vectors.
        name = cast(n, n.feed(total), np.int32)
        for x, value in results[start : start + 6]:
            name = n("Add", n("Mul", name, np.int32(1021)), cast(n, x, np.int32))
            total = total * np.int32(1021) + value.astype(np.int32)
        yield name, total


def arithmetic(n, dtype, size):
    values = [levels(n.random, dtype, size) for _ in range(2)]
    ends = np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1
    values[0][:16], values[1][:16] = np.repeat(ends, 4), np.tile(ends, 4)
    a, b = ((n.feed(value), value) for value in values)
    yield from hashed(n, functions(n, a, b))
    factor = levels(n.random, np.int32, size)
    wide = ((n("Mul", cast(n, x, np.int32), factor), value * factor) for x, value in (a, b))
    yield from hashed(n, functions(n, *wide))
    for real in np.float32, np.float16:
        yield cast(n, a[0], real), a[1].astype(real)
    yield cast(n, n("Mul", cast(n, a[0], np.float32), 0.7), dtype), (a[1] * np.float32(0.7)).astype(dtype)
    yield cast(n, n("Mul", cast(n, a[0], np.int32), factor), np.float32), (a[1] * factor).astype(np.float32)
    yield n("Slice", a[0], np.int64([3]), np.int64([size - 5])), a[1][3:-5]
    yield n("Pad", a[0], np.int64([5, 3]), dtype(ends[1])), np.pad(a[1], (5, 3), constant_values=ends[1])
    yield n("ReduceMax", n.feed(np.stack(values)), np.int64([0]), keepdims=0), np.maximum(*values)
    yield n("ReduceSum", cast(n, a[0], np.int32)), a[1].sum(keepdims=True, dtype=np.int32)


def quantisation(n, dtype, size):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    value = np.float32(n.random.integers(4 * (least - most), 4 * (most - least), size) / 8)
    value[: len(SPECIAL)] = value[-len(SPECIAL) :] = SPECIAL
    x, zeros = n.feed(value), levels(n.random, dtype, size)
    for scale, zero in (0.5, dtype(least + 37)), (np.full(size, -0.3, np.float32), zeros):
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(np.rint(value / np.float32(scale)), nan=-1e9)
        expected = np.clip(steps.astype(float) + zero, least, most)
        real = np.float32(expected - zero) * np.float32(scale)
        yield n.q(x, scale, zero, axis=0), expected.astype(dtype)
        yield n.qdq(n.feed(value), scale, zero, axis=0), real
        yield n.dq(n.feed(expected.astype(dtype)), scale, zero, axis=0), real


def check(generate, dtype, size, run):
    n = Net()
    expected = dict(generate(n, dtype, size))
    actual = run(n.model(list(expected)), n.feeds)
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("generate", "dtype", "size"),
    [
        (arithmetic, np.int8, 1000),
        (quantisation, np.uint8, 1000),
        (quantisation, np.int8, 1003),
    ],
)
def test_on_the_device(generate, dtype, size, tmp_path):
    check(generate, dtype, size, lambda model, feeds: run_compiled(model, feeds, tmp_path))


@needs_oclgrind
@pytest.mark.parametrize(
    ("generate", "dtype", "size"),
    [(arithmetic, np.uint8, 96), (quantisation, np.int8, 96), (quantisation, np.int16, 98)],
)
def test_as_a_gpu_spells_them(generate, dtype, size, tmp_path, monkeypatch):
    monkeypatch.setenv("OCLGRIND_BUILD_OPTIONS", "-cl-opt-disable")  # It cannot run all that its optimiser makes.

    def run(model, feeds):
        compile_model(model, tmp_path, target="nvidia,chain_groups=0")
        return simulate(tmp_path, [feeds])[0]

    check(generate, dtype, size, run)
