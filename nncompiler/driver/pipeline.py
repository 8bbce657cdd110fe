"""Every pass, in order. With NNCOMPILER_DEBUG set, the graph is verified and printed after each."""

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ..ir import Graph, Node
from ..ir.printer import format_graph
from ..ir.verifier import verify
from ..passes.attention import fuse_attention, widen_weights
from ..passes.canonical import canonicalise, fold_constants
from ..passes.legalise import concat_in_place, separate_outputs, split_reductions
from ..passes.merge import merge_layers
from ..passes.narrowing import narrow_integers
from ..passes.pooling import fuse_max_pools
from ..passes.sensitivity import round_correctly
from ..passes.sharing import share_equal_nodes
from ..passes.siblings import merge_siblings
from ..passes.trimming import trim_to_slices
from ..schedule import algorithms
from ..schedule.algorithms import Algorithm
from ..schedule.builder import KernelBuilder
from ..schedule.groups import Group, partition
from ..schedule.layout import Layout, choose_layout
from ..schedule.limits import BYTES_PER_TENSOR, fit_launches
from ..schedule.pairing import pair_groups
from ..schedule.plan import Plan, assign_storage, make_plan
from ..schedule.rounding import EXACT, Rounding, choose_rounding
from ..targets import Target
from .options import Options

_SPARE_TENSORS = 4  # For the scratch space and packed weights that an algorithm adds.


def simplify(graph: Graph, options: Options) -> Graph:
    """The passes that hold for every batch size and every target."""
    return _run(graph, [merge_layers, trim_to_slices, merge_siblings] if options.fuse else [canonicalise])


def lower_all(graphs: Iterable[Graph], target: Target, options: Options) -> list[Plan]:
    """A plan for each graph."""
    schedules = [schedule(graph, target, options) for graph in graphs]
    precisions = {node: precision for found in schedules for node, precision in found.rounding.products.items()}
    producers = {group.anchor: group.producer.anchor for found in schedules for group in found.groups if group.producer}
    winners: dict[Node, Algorithm] = {}
    if options.tune:
        from ..tuning import tune  # Loads OpenCL.

        tuned = {node: precision for node, precision in precisions.items() if precision != EXACT}
        winners = tune([builder for found in schedules for builder in found.builders(target)], tuned, options)

    def choose(node: Node) -> Algorithm:
        if first := producers.get(node):
            return winners.get(node) or algorithms.pairs(first, node, target, precisions[node])[0]
        return winners.get(node) or algorithms.choose(node, target, options.conv, precisions[node])

    plans = (make_plan(s.graph, s.layout, s.groups, target, choose, s.rounding.halves) for s in schedules)
    return [fit_launches(plan, target) for plan in plans]


@dataclass(frozen=True)
class Schedule:
    """A graph with everything decided but the algorithms."""

    graph: Graph
    layout: Layout
    rounding: Rounding
    groups: list[Group]

    def builders(self, target: Target) -> list[KernelBuilder]:
        stored = assign_storage(self.graph, self.layout, self.groups, self.rounding.halves)
        return [KernelBuilder(group, stored, target) for group in self.groups]


def schedule(graph: Graph, target: Target, options: Options) -> Schedule:
    """The passes for one plan."""
    graph = _run(graph, [fold_constants] if target.has_long else [fold_constants, narrow_integers])
    if options.fuse:
        accepts = partial(algorithms.attention_pays, target=target, precision=options.precision)
        pays = partial(algorithms.pooling_pays, target=target, conv=options.conv, precision=options.precision)
        fusions = partial(fuse_attention, accepts=accepts), partial(fuse_max_pools, pays=pays)
        graph = _run(graph, [share_equal_nodes, *fusions])
    graph = _run(graph, [partial(widen_weights, has_tensor_cores=bool(target.tensor_cores)), round_correctly])
    graph = _run(graph, [split_reductions, partial(concat_in_place, fuse=options.fuse), separate_outputs])
    verify(graph)
    rounding = choose_rounding(graph, options.precision)
    layout = choose_layout(graph)
    most_tensors = min(target.max_argument_bytes // BYTES_PER_TENSOR - _SPARE_TENSORS, 32)
    groups = partition(graph, layout, fuse=options.fuse, most_tensors=most_tensors)
    if options.fuse and options.conv == "auto":
        groups = pair_groups(graph, groups, rounding.products, target, most_tensors)
    return Schedule(graph, layout, rounding, groups)


def _run(graph: Graph, passes: Iterable[Callable[[Graph], Graph]]) -> Graph:
    for run in passes:
        graph = run(graph)
        if os.environ.get("NNCOMPILER_DEBUG"):
            print(f"# after {getattr(run, 'func', run).__name__}\n{format_graph(graph)}\n", file=sys.stderr)
            verify(graph)
    return graph
