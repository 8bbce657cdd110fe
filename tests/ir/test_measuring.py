"""Numbers that depend on data become extents: with which bound, in how few reads, and never cut."""

import gc
import weakref
from functools import partial
from itertools import chain

import numpy as np
import pytest

from nncompiler.ir import CompileError, Monoid, TensorType, build, nn
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.measuring import ANY_SIGN, Measurer, UnboundedError
from nncompiler.ir.sizes import dimension, high, low


def start(dtype, shape=(), bound=None):
    builder = build.GraphBuilder()
    return builder, builder.input("x", TensorType(np.dtype(dtype), shape)), Measurer(bound).at("layer")


def run(builder, measure, extents, x):
    graph = builder.finish({"y": build.constant(extents)}, measure.checked)
    return interpret(graph, {"x": np.array(x, graph.inputs["x"].dtype)})["y"].tolist()


def test_one_number_is_read_once_however_it_is_spelled():
    builder, x, measure = start("i8", (100,), bound=50)

    def longest():
        return build.reduce(Monoid.MAX, x, [0])

    (n,) = measure(longest() + 1, "length")
    shape = build.concat([build.constant([7]), longest(), build.cast(build.cast(longest(), "i4") * 2, "i8")], 0)
    assert measure(build.gather(shape, build.constant([0]), 0), "shape") == [7]
    extents = [n, *measure(shape, "shape")]
    assert len(measure.checked) == 1
    assert run(builder, measure, extents, np.arange(100) % 9) == [9, 7, 8, 16]


def test_a_mask_and_its_opposite_share_a_count():
    builder, x, measure = start("f4", (3, dimension("n", range(1, 99), "--dim").extent))
    inside, outside = build.elementwise("lt", x, 5), build.elementwise("not", build.elementwise("lt", x, 5))
    total = build.reduce(Monoid.SUM, build.cast(build.reshape(inside, [-1]), "i8"), [0])
    extents = [measure.count(outside), measure.count(inside), *measure(total, "length")]
    assert len(measure.checked) == 1
    assert run(builder, measure, extents, np.arange(120).reshape(3, 40)) == [115, 5, 5]


def test_what_cancels_is_not_read():
    _, x, measure = start("i8")
    assert (measure(x + 5 - x, "length"), measure.checked) == ([5], [])


@pytest.mark.parametrize(
    ("dtype", "number", "ends"),
    [
        ("i8", lambda x: nn.clip(x, 2, 30) * 3, (6, 90)),
        ("i4", lambda x: build.elementwise("min", x, 9), (0, 9)),
        ("u1", lambda x: x + 1, (0, 255)),
        ("f4", lambda x: build.elementwise("ceil", nn.clip(x, 0, 1) * 4.5), (0, 5)),
        ("?", lambda x: build.where(x, build.constant(8), 3), (3, 8)),
    ],
)
def test_a_bound_that_follows_from_the_graph_needs_no_flag_and_ignores_one(dtype, number, ends):
    for bound in (None, 4):
        _, x, measure = start(dtype, bound=bound)
        (n,) = measure(number(x), "length")
        assert (low(n), high(n)) == ends


@pytest.mark.parametrize("dtype", ["i4", "i8", "u4", "u8", "f2", "f4"])
def test_the_width_of_a_type_is_no_bound(dtype):
    _, x, measure = start(dtype)
    with pytest.raises(UnboundedError, match="the length of 'layer'"):
        measure(x / 1000, "length")


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("i8", [65, 2**32 + 5, 2**63 - 1]),
        ("u8", [65, 2**63 + 5]),
        ("u4", [2**32 - 1]),
        ("f4", [65, 2.0**32, 1e30, np.inf, np.nan]),
        ("f2", [np.inf, np.nan]),
    ],
)
def test_passing_the_bound_is_refused_and_never_wraps(dtype, values):
    builder, x, measure = start(dtype, bound=64)
    extents = measure(build.cast(x, "i8") if x.dtype.kind == "f" else x, "length")
    assert run(builder, measure, extents, 64) == [64]
    for value in values:
        with pytest.raises(CompileError, match=r"the length of 'layer' is \d+, .* up to 64: .* larger --bound"):
            run(builder, measure, extents, value)


def test_a_bound_is_checked_even_if_only_its_range_was_used():
    builder, x, measure = start("i8", bound=64)
    (n,) = measure(x, "length")
    with pytest.raises(CompileError, match="up to 64"):
        run(builder, measure, [int(n < 100)], 200)


def test_a_use_that_clamps_needs_no_bound_and_hides_nothing_from_one_that_does_not():
    builder, x, measure = start("i8", bound=64)
    clamped = measure(x, "end", -9, 8, clamps=True)
    assert measure(x, "end", -9, 8, clamps=True) == clamped
    assert [run(builder, measure, clamped, value) for value in (-(2**40), -3, 2**40)] == [[-9], [-3], [8]]
    assert run(builder, measure, [*clamped, *measure(x, "length", ANY_SIGN)], 50) == [8, 50]


def test_the_next_graph_lets_go_of_the_last_one_and_its_weights():
    _, x, measure = start("i8", (99,), bound=9)
    weight = np.arange(99)
    (n,) = measure(build.reduce(Monoid.MAX, x * build.constant(weight), [0]), "length")
    assert high(2 * n + 1) == 19
    alive = weakref.ref(weight)
    del x, measure, n, weight
    start("i8")
    while gc.collect():
        pass
    assert alive() is None


def random_numbers(random, x):
    """Vectors of three that are computed from `x` and from each other."""

    def halved(a, _):
        return build.cast(build.elementwise("ceil", build.cast(a, "f4") * 0.5), "i8")

    steps = [
        *(partial(build.elementwise, function) for function in ("add", "sub", "mul", "min", "max")),
        *(lambda a, _, function=function: build.elementwise(function, a, 3) for function in ("div", "rem", "sub")),
        lambda a, b: build.where(build.elementwise("lt", a, b), a, 2),
        lambda a, b: build.concat([build.slice_axis(a, 0, 1, 3), build.reduce(Monoid.MAX, b, [0])], 0),
        lambda a, b: build.reduce(Monoid.SUM, build.cast(build.elementwise("le", a, b), "i8"), [0]) + a,
        lambda a, _: build.cast(build.cast(a * 30, "i1"), "i8"),
        lambda a, _: build.cast(build.cast(a, "i4") + 1, "i8"),
        lambda a, _: nn.clip(a, -2, 5),
        halved,
    ]
    numbers = [x, build.constant([2, -1, 0])]
    for _ in range(6):
        numbers.append(steps[random.integers(len(steps))](*(numbers[at] for at in random.integers(-2, 2, 2))))
    return [numbers[at] for at in random.permutation(len(numbers))]


@pytest.mark.parametrize("seed", range(40))
def test_extents_equal_the_numbers_in_any_order_of_use(seed):
    random = np.random.default_rng(seed)
    builder, x, measure = start("i8", (3,), bound=10**6)
    numbers, clamps = random_numbers(random, x), random.random(8) < 0.3
    extents = [
        measure(number, "end", -4, 6, clamps=True) if clamped else measure(number, "length", ANY_SIGN)
        for number, clamped in zip(numbers, clamps, strict=True)
    ]
    plain = builder.finish({"y": build.concat(numbers, 0)})
    for values in random.integers(-6, 7, (4, 3)):
        actual = np.reshape(run(builder, measure, list(chain(*extents)), values), (8, 3))
        expected = interpret(plain, {"x": values})["y"].reshape(8, 3)
        np.testing.assert_array_equal(actual[~clamps], expected[~clamps])
        np.testing.assert_array_equal(actual[clamps].clip(-4, 6), expected[clamps].clip(-4, 6))
