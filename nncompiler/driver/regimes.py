"""Give a wide range a few plans, since the best kernels for a few rows are not the best for many.

Each is the same graph with other typical extents. All but the last cover only the lower part of each range, so they
take little memory.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from ..ir.live import bind, dimensions_of
from ..ir.sizes import Dimension
from ..targets import Target
from .compilation import Compilation, Variant

# For a range whose largest work is at least so many times its least: where each plan ends, and what is typical of it,
# as shares of the way up in ratio.
_ON_A_GPU = {64: ((0.5, 0.38), (0.76, 0.65), (1.0, 0.9)), 8: ((0.6, 0.4), (1.0, 0.85))}
_ON_A_CPU = {64: ((0.6, 0.45), (1.0, 0.85))}


def split_ranges(unit: Compilation, *, target: Target) -> Compilation:
    return unit.with_variants([part for variant in unit.variants for part in _regimes(variant, target)])


def _regimes(variant: Variant, target: Target) -> Iterator[Variant]:
    graph = variant.graph
    places = {dim: place for dim, place in dimensions_of(graph).items() if place[0] not in graph.state.values()}
    batches = {dim for dim, (name, axis) in places.items() if axis == 0 and name in variant.batched_inputs}
    least, most = prod(max(dim.low, 1) for dim in places), prod(dim.high for dim in places)
    table = _ON_A_CPU if target.is_cpu else _ON_A_GPU
    shares = next((shares for ratio, shares in table.items() if most >= ratio * least), ())

    def changed(new: Mapping[Dimension, Dimension]) -> Variant:
        return replace(variant, graph=bind(graph, {old: dim.size for old, dim in new.items()}))

    if len(places) < len(dimensions_of(graph)) and (steps := [dim for dim in places if 1 in dim.extents]):
        tokens = max(steps, key=lambda dim: dim.high)  # A cache grows, and most calls add one row to it.
        yield changed({tokens: tokens.narrowed(*[1 // tokens.step] * 3)})
        shares = shares[1:] if len(shares) > 2 else ()
    for end, usual in shares:
        limit, new = int(least * (most / least) ** end), {}
        for dim in places:
            low = max(dim.low, 1)
            high = dim.high if end == 1 or dim in batches else min(dim.high, limit * low // least)
            new[dim] = dim.narrowed(dim.low, high, round(low * (dim.high / low) ** usual))
        yield replace(changed(new), when=limit - prod(dim.size for dim in new.values()) if end < 1 else 0)
    if not shares:
        yield variant
