"""Every pass, in order. With NNCOMPILER_DEBUG set, the graph is verified and printed after each."""

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial

from .codegen import algorithms
from .codegen.plan import Plan, make_plan
from .ir import Graph
from .ir.printer import format_graph
from .ir.verifier import verify
from .options import Options
from .passes.canonical import canonicalise, fold_constants
from .passes.fuse import partition
from .passes.layout import choose_layout
from .passes.legalise import assemble_in_place, separate_outputs, split_reductions
from .passes.merge import merge_layers
from .targets import Target

_BYTES_PER_TENSOR = 16  # A pointer and an offset, with padding.
_SPARE_TENSORS = 4  # For the scratch space and packed weights that an algorithm adds.


def simplify(graph: Graph, options: Options) -> Graph:
    """The passes that hold for every batch size and every target."""
    return _run(graph, [merge_layers if options.fuse else canonicalise])


def lower_all(graphs: Iterable[Graph], target: Target, options: Options) -> list[Plan]:
    return [lower(graph, target, options) for graph in graphs]


def lower(graph: Graph, target: Target, options: Options) -> Plan:
    """The passes for one plan."""
    graph = _run(
        graph, [fold_constants, split_reductions, partial(assemble_in_place, fuse=options.fuse), separate_outputs]
    )
    verify(graph)
    layout = choose_layout(graph)
    most_tensors = min(target.max_argument_bytes // _BYTES_PER_TENSOR - _SPARE_TENSORS, 32)
    groups = partition(graph, layout, fuse=options.fuse, most_tensors=most_tensors)
    return make_plan(graph, layout, groups, target, partial(algorithms.choose, target=target, conv=options.conv))


def _run(graph: Graph, passes: Iterable[Callable[[Graph], Graph]]) -> Graph:
    for run in passes:
        graph = run(graph)
        if os.environ.get("NNCOMPILER_DEBUG"):
            print(f"# after {getattr(run, 'func', run).__name__}\n{format_graph(graph)}\n", file=sys.stderr)
            verify(graph)
    return graph
