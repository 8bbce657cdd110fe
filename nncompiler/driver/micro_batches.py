"""On a CPU, serve a large batch in micro-batches whose activations stay in the cache.

The runner already splits any batch over a bundle's plans, so this only has to give it a smaller plan.
"""

from ..ir import Graph
from ..ir.ops import Contraction, Window
from ..ir.sizes import Dimension, Extent, dimension, high, substitute, symbols_of, typical
from ..ir.stored import stored_bytes
from ..targets import Target
from ..tuning.decisions import Decisions
from .compilation import Compilation, Variant

_TRIPS = 3  # Of a tensor that misses the cache: it is fetched to be written, written back, and read.
_NEAR_ENOUGH = 1.3
_LARGEST = 4096


def micro_batch(unit: Compilation, *, target: Target, decisions: Decisions) -> Compilation:
    """Variants whose micro-batches are the same size become one."""
    if not (target.is_cpu and target.has_fitted_costs):
        return unit
    found: dict[object, Variant] = {}
    for variant in unit.variants:
        if variant.resized:
            batch = variant.graph.inputs[variant.batched_inputs[0]].shape[0]
            size = _best_size(variant.graph, batch, target)
            size = decisions.choose(f"micro-batch of {high(batch)}", size, _other_sizes(size, high(batch)))
            variant = variant if size == high(batch) else variant.resized(_narrowed(batch, size))
        found.setdefault(tuple(node.shape for node in variant.graph.inputs.values()), variant)
    return unit.with_variants(list(found.values()))


def _other_sizes(size: int, batch: int) -> list[int]:
    """For the tuner: the divisors on either side, and the whole batch."""
    divisors = [rows for rows in range(1, min(batch, _LARGEST)) if batch % rows == 0]
    return [*[rows for rows in divisors if rows > size][:1], *[rows for rows in divisors if rows < size][-1:], batch]


def _narrowed(batch: Extent, rows: int) -> Extent:
    """A live batch stays live, so that a small one is not padded."""
    symbol = next(iter(symbols_of(batch)), None)
    return dimension(symbol.name, range(1, rows + 1), symbol.flag).extent if isinstance(symbol, Dimension) else rows


def _best_size(graph: Graph, batch: Extent, target: Target) -> int:
    """The largest divisor with about the least traffic to memory. Every micro-batch reads all the weights again.

    A live batch is judged when it is full, and any other live extent at its typical size.
    """
    full = {symbol: symbol.high for symbol in symbols_of(batch)}
    batch = high(batch)
    cache = max(target.shared_cache, 2 * target.cache * target.compute_units)
    layers = [node for node in graph.nodes if isinstance(node.op, Contraction | Window)]
    weights = sum(stored_bytes(x) for node in layers for x in node.inputs)
    counts = {node: typical(substitute(node.size, full)) for node in layers}
    sizes = [count * node.dtype.itemsize for node, count in counts.items() if count % batch == 0]

    def traffic(rows: int) -> float:
        return weights * batch / rows + _TRIPS * sum(size for size in sizes if 2 * size * rows > cache * batch)

    choices = {rows: traffic(rows) for rows in (*range(1, min(batch, _LARGEST)), batch) if batch % rows == 0}
    return max(rows for rows, moved in choices.items() if moved <= _NEAR_ENOUGH * min(choices.values()))
