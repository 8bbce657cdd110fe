"""The index simplifier, against Python's own integers."""

import random
from itertools import product

import pytest

from nncompiler.ir.expr import FALSE, TRUE, substitute
from nncompiler.ir.index import affine, atoms, ravel, unravel, variable, variables


def random_formula(draw, depth):
    """A function that applies equally to integers and to index expressions."""
    if depth == 0:
        position = draw.randrange(3)
        return lambda values: values[position]
    left, right = random_formula(draw, depth - 1), random_formula(draw, draw.randrange(depth))
    scale, divisor = draw.choice([-3, -1, 1, 2, 4, 6, 8, 12]), draw.choice([1, 2, 3, 4, 6, 8, 24])
    offset = draw.randint(-9, 9)
    return draw.choice(
        [
            lambda values: left(values) * scale + right(values) + offset,
            lambda values: left(values) * scale + right(values),
            lambda values: left(values) // divisor,
            lambda values: left(values) % divisor,
            lambda values: left(values) // divisor * divisor + left(values) % divisor,
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_simplifying_keeps_every_value_within_the_claimed_range(seed):
    draw = random.Random(seed)
    for _ in range(100):
        extents = [draw.choice([2, 3, 4, 7]) for _ in range(3)]
        formula, index, bound = random_formula(draw, 4), variables("i", extents), draw.randint(-8, 24)
        simplified = formula(index)
        for values in product(*map(range, extents)):
            point = dict(zip(atoms(index), map(affine, values), strict=True))
            assert substitute(simplified, point) is affine(formula(values))
            assert simplified.low <= formula(values) <= simplified.high
            assert substitute(simplified < bound, point) is (TRUE if formula(values) < bound else FALSE)


@pytest.mark.parametrize("shape", [(5, 7, 3), (2, 1, 56, 56), (4, 8, 16)])
def test_unravelling_and_ravelling_cancel(shape):
    flat = variable("flat", shape[0] * shape[1] * shape[2] * (shape[3:] or [1])[0])
    assert ravel(unravel(flat, shape), shape) is flat
    index = variables("i", shape)
    assert unravel(ravel(index, shape), shape) == index


def test_lanes_stay_adjacent_through_division():
    row, lane = variable("row", 100), variable("lane", 4)
    position = row * 4 + lane
    assert position // 64 is row // 16
    assert (position % 64).stride(*atoms([lane])) == 1
    assert (position < 64) is (row < 16)
    assert (position % 6).stride(*atoms([lane])) is None
