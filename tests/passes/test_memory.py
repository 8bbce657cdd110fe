"""The memory planner."""

import random
from itertools import combinations

import pytest

from nncompiler.schedule.memory import Lifetime, peak_bytes, plan_memory


@pytest.mark.parametrize("largest", [1 << 30, 1500])
@pytest.mark.parametrize("seed", range(10))
def test_tensors_alive_together_never_overlap(seed, largest):
    draw = random.Random(seed)
    lifetimes = [Lifetime(draw.choice([8, 64, 200, 512, 2000]), n, n + draw.choice([1, 1, 2, 4, 9])) for n in range(60)]
    arenas = plan_memory(lifetimes, largest)
    placed = list(zip(lifetimes, arenas.places, strict=True))
    for life, (arena, offset) in placed:
        assert offset + life.size <= arenas.sizes[arena] <= max(largest, 2000)
    for (a, (arena_a, at_a)), (b, (arena_b, at_b)) in combinations(placed, 2):
        assert arena_a != arena_b or set(a.steps).isdisjoint(b.steps) or at_a + a.size <= at_b or at_b + b.size <= at_a

    peak = max(sum(life.size for life in lifetimes if step in life.steps) for step in range(70))
    assert peak_bytes(lifetimes) == peak
    assert largest < peak or sum(arenas.sizes) <= 1.3 * peak
