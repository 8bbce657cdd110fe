"""Live extents, and indices over them, mean what plain integers would at every point of their ranges."""

import itertools
import operator
import random

import numpy as np
import pytest

from nncompiler.ir import CompileError, TensorType, build, index, sizes
from nncompiler.ir.expr import FALSE, TRUE
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.types import FLOAT32, ceil_div

N, M = sizes.dimension("n", range(7), "--dim n"), sizes.dimension("m", range(3, 12, 2), "--dim m")
POINTS = [{N: n, M: m} for n, m in itertools.product(range(N.low, N.high + 1), range(M.low, M.high + 1))]
OPERATIONS = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (sizes.maximum, max),
    (sizes.minimum, min),
    (sizes.at_least, lambda a, b: int(a >= b)),
    (lambda a, b: a // sizes.maximum(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: a % sizes.maximum(b, 1), lambda a, b: a % max(b, 1)),
    (lambda a, b: a // 4, lambda a, b: a // 4),
]


@pytest.mark.parametrize("seed", range(20))
def test_arithmetic_and_bounds_hold_at_every_point(seed):
    draw = random.Random(seed)
    for _ in range(10):
        pool = [(a, [sizes.substitute(a, point) for point in POINTS]) for a in (N.extent, M.extent, 2, -3, 6)]
        for _ in range(6):
            (live, plain), (a, xs), (b, ys) = draw.choice(OPERATIONS), draw.choice(pool[-3:]), draw.choice(pool)
            result, expected = live(a, b), list(map(plain, xs, ys))
            assert [sizes.substitute(result, point) for point in POINTS] == expected
            assert sizes.low(result) <= min(expected) and max(expected) <= sizes.high(result)
            pool.append((result, expected))


def test_the_usual_identities_are_seen():
    n, m = N.extent, M.extent
    assert (n * m * 12) // (n * 4) == 3 * m
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert ceil_div(n, 4) * 4 >= n
    assert ceil_div(n, 4) == (n + 3) // 4
    assert sizes.minimum(n, m) <= m
    assert sizes.high(sizes.minimum(n * m, 20)) == 20
    assert m % 2 == 1


def test_what_the_range_does_not_decide_is_refused():
    for ask in (lambda n: n < 3, range, lambda n: n / 2, lambda n: max(n, 2)):
        with pytest.raises(sizes.UndecidedError):
            ask(N.extent)


def value_of(expr, point, at):
    match expr:
        case index.Affine(terms, offset):
            scaled = (value_of(atom, point, at) * sizes.substitute(scale, point) for atom, scale in terms)
            return sum(scaled) + sizes.substitute(offset, point)
        case index.Variable(name):
            return at[name]
        case index.Division(numerator, divisor):
            top = value_of(numerator, point, at)
            assert top >= 0
            return divmod(top, sizes.substitute(divisor, point))[isinstance(expr, index.Remainder)]
        case index.Below(position, bound):
            return value_of(position, point, at) < sizes.substitute(bound, point)
    return {TRUE: True, FALSE: False}[expr]


@pytest.mark.parametrize("seed", range(20))
def test_indices_with_live_scales_and_divisors(seed):
    draw, n, m = random.Random(seed), N.extent + 1, M.extent
    numbers = [1, 2, 4, n, m, 2 * n, n * m, m - 1, (m + 1) // 4]
    for _ in range(10):
        shape = draw.choices(numbers, k=3)
        expr, steps = index.ravel(index.variables("i", shape), shape), []
        for _ in range(3):
            steps.append(
                (draw.choice([operator.floordiv, operator.mod, operator.sub, operator.mul]), draw.choice(numbers))
            )
        steps.append((draw.choice([operator.lt, operator.add]), draw.choice(numbers)))
        for operation, operand in steps:
            expr = operation(expr, operand)
        for point in draw.choices(POINTS, k=30):
            extents = [sizes.substitute(extent, point) for extent in shape]
            at = [draw.choice([0, extent - 1, draw.randrange(extent)]) for extent in extents]
            expected = int(np.ravel_multi_index(at, extents))
            for operation, operand in steps:
                expected = operation(expected, sizes.substitute(operand, point))
            assert value_of(expr, point, {f"i{axis}": i for axis, i in enumerate(at)}) == expected


def test_a_live_shape_is_raveled_back_with_no_division():
    shape = N.extent, M.extent, N.extent + 2, 8
    flat = index.variable("flat", 8 * N.extent * M.extent * (N.extent + 2))
    assert index.ravel(index.unravel(flat, shape), shape) is flat


def run(make, *arrays, shapes):
    builder = build.GraphBuilder()
    inputs = {str(at): builder.input(str(at), TensorType(FLOAT32, shape)) for at, shape in enumerate(shapes)}
    return interpret(builder.finish({"y": make(*inputs.values())}), dict(zip(inputs, arrays, strict=True)))["y"]


@pytest.mark.parametrize("step", [1, 2, -1, -3, 2**40])
def test_slices_follow_pythons_rules(step):
    for start, stop, n in itertools.product([None, -9, -2, 0, 3], [None, -(2**63), -1, 2, 2**63 - 1], range(7)):
        x = np.arange(n, dtype=np.float32)
        y = run(lambda x, ends=(start, stop): build.slice_axis(x, 0, *ends, step), x, shapes=[(N.extent,)])
        np.testing.assert_array_equal(y, x[start:stop:step])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_follows_numpy(mode):
    for n in range(1, 7):
        x = np.arange(n, dtype=np.float32) + 1
        y = run(lambda x: build.pad(x, [(4, N.extent)], mode), x, shapes=[(N.extent,)])
        np.testing.assert_array_equal(y, np.pad(x, (4, n), mode))


def test_live_extents_broadcast_if_one_turns_out_to_be_one():
    shapes = [(N.extent,), (sizes.dimension("k", range(7), "--dim k").extent,)]
    for n, k in itertools.product(range(4), repeat=2):
        a, b = np.arange(n, dtype=np.float32), np.arange(k, dtype=np.float32) * 10 + 5
        if n == k or 1 in (n, k):
            np.testing.assert_array_equal(run(operator.add, a, b, shapes=shapes), a + b, strict=True)
        else:
            with pytest.raises(CompileError, match="cannot broadcast"):
                run(operator.add, a, b, shapes=shapes)
