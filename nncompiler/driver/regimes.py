"""Give a wide range two plans, since the best kernels for a few rows are not the best for many.

Each is the same graph with other typical extents. The first covers only the lower part of each range, so it takes
little memory. A third plan would gain a few percent, and cost as much to compile and build as another shape.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod

from ..ir import CompileError
from ..ir.decoder import PAST, TOKENS
from ..ir.live import bind, dimensions_of
from ..ir.sizes import Dimension, Extent
from ..passes.canonical import remove_empty
from ..passes.rewrite import rewrite
from ..targets import Target
from .compilation import Compilation, Variant

_NARROW = 8  # A range whose largest work is less than this many times its least gets one plan.
# Where each plan ends and what is typical of it, as shares of the way up in ratio. A CPU is soon as busy as it can be.
_ON_A_GPU = (0.66, 0.48), (1.0, 0.86)
_ON_A_CPU = (0.54, 0.34), (1.0, 0.72)
_PAST_OF_A_STEP, _PAST_OF_A_BLOCK = 512, 16  # What is typical of a language model.


def split_ranges(unit: Compilation, *, target: Target) -> Compilation:
    return unit.with_variants([part for variant in unit.variants for part in _regimes(variant, target)])


def split_decoder(unit: Compilation) -> Compilation:
    """A language model gets a plan for one token, and then one for a block of a prompt, which is usually full."""
    (variant,) = unit.variants
    named = {dim.name: dim for dim in dimensions_of(variant.graph)}
    tokens, past = named[TOKENS], named[PAST]

    def plan(most: int, usual_past: int) -> Variant:
        new = {tokens: tokens.narrowed(1, most, most), past: past.narrowed(0, past.high, usual_past)}
        return _narrowed(variant, new)

    return unit.with_variants([plan(1, _PAST_OF_A_STEP), plan(tokens.high, _PAST_OF_A_BLOCK)])


def _narrowed(variant: Variant, new: Mapping[Dimension, Dimension], when: Extent = 0) -> Variant:
    """Some tensors may be empty all through the new ranges."""
    graph = bind(variant.graph, {old: dim.size for old, dim in new.items()})
    return replace(variant, graph=rewrite(graph, [remove_empty]), when=when)


def _regimes(variant: Variant, target: Target) -> Iterator[Variant]:
    graph = variant.graph
    places = {dim: place for dim, place in dimensions_of(graph).items() if place[0] not in graph.state.values()}
    batches = {dim for dim, (name, axis) in places.items() if axis == 0 and name in variant.batched_inputs}
    least, most = prod(max(dim.low, 1) for dim in places), prod(dim.high for dim in places)
    shares = (_ON_A_CPU if target.is_cpu else _ON_A_GPU) if most >= _NARROW * least else ()
    shares = () if variant.has_one_plan else shares

    def changed(new: Mapping[Dimension, Dimension], when: Extent = 0) -> Iterator[Variant]:
        """Nothing, if the model takes no shape in that part of the ranges."""
        with suppress(CompileError):
            yield _narrowed(variant, new, when)

    if len(places) < len(dimensions_of(graph)) and (steps := [dim for dim in places if 1 in dim.extents]):
        # A cache grows, and most calls add one token to it. Those come after the batch, and before any mask.
        tokens = min(steps, key=lambda dim: places[dim][1] == 0)
        yield from changed({tokens: tokens.narrowed(*[1 // tokens.step] * 3)})
        shares = ()
    for end, usual in shares:
        limit, new = int(least * (most / least) ** end), {}
        for dim in places:
            low = max(dim.low, 1)
            high = dim.high if end == 1 or dim in batches else min(dim.high, limit * low // least)
            new[dim] = dim.narrowed(dim.low, high, round(low * (dim.high / low) ** usual))
        yield from changed(new, limit - prod(dim.size for dim in new.values()) if end < 1 else 0)
    if not shares:
        yield variant
