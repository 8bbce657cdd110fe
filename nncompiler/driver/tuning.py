"""What joins the stages to the tuner: the choices that they offer it, and the model as it sees one."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO, cast

import numpy as np

from ..ir import Array, Graph, Node, Precision
from ..ir.live import dimensions_of
from ..ir.ops import Contraction
from ..ir.printer import format_graph
from ..ir.sizes import typical
from ..ir.stored import stored_bytes
from ..ir.types import format_shape
from ..schedule import algorithms
from ..targets import Target, find_target
from ..tuning.decisions import Decisions
from ..tuning.problems import take_winners, views_of
from ..tuning.subject import Case, Subject
from .check.measures import relative_error
from .check.points import Point, Points
from .check.trials import normal_feeds
from .compilation import Compilation
from .forms import Shared
from .options import Options
from .regimes import split_decoder, split_ranges
from .version import __version__

BackEnd = Callable[["Tuning", Shared], Iterable[Any]]


@dataclass(frozen=True)
class Tuning:
    """Without `own`, which describes the device, every choice is the cost model's."""

    target: Target
    own: Target | None = None
    decisions: Decisions = field(default_factory=Decisions)
    is_for_check: bool = False  # Whether it is for a known product, which must take the kernels that it is to check.

    @classmethod
    def on_device(cls, target: Target, device: str | None) -> "Tuning":
        return cls(target, find_target("auto", device))

    def taking(self, decisions: Decisions) -> "Tuning":
        return replace(self, decisions=decisions)

    def scheduled_target(self) -> Target:
        return self.decisions.amend(self.target, self.own) if self.own else self.target

    def joins(self, nodes: Sequence[Node], is_expected_to_pay: bool) -> bool:
        """Whether one kernel computes these. Layers of the same shapes are decided together."""
        shapes = ([format_shape([*map(typical, x.shape)]) for x in (*node.inputs, node)] for node in nodes)
        parts = (f"{type(node.op).__name__} {' '.join(own)}" for node, own in zip(nodes, shapes, strict=True))
        name = f"join {' and '.join(parts)}" + " after all" * (not is_expected_to_pay)
        return self.decisions.choose(name, is_expected_to_pay, [not is_expected_to_pay])

    def fuses(self, node: Node, *, target: Target, conv: str, precision: Precision) -> bool:
        pays = algorithms.fusion_pays(node, target=target, conv=conv, precision=precision)
        legal = algorithms.candidates(node, target, conv, precision) if self.own else ()
        return self.joins([node], pays) if legal and not any(found.is_needed(target) for found in legal) else pays


def form_on_device(compile: Callable[[Shared], Compilation], device: str | None) -> str | None:
    """The form that a runner would take, and so the one to tune. Only loading a whole bundle can tell."""
    from ..runtime.executable import Executable, open_queue  # Loads OpenCL.

    with NamedTemporaryFile(prefix="nncompile-") as file:
        weights = cast(BinaryIO, file)
        bundle = compile(Shared(lambda: weights)).bundle
        assert bundle
        with Executable(open_queue(device), bundle.manifest, bundle.kernels, weights) as executable:
            return executable.form


def search(
    unit: Compilation, *, tuning: Tuning, options: Options, precision: Precision, back_end: BackEnd
) -> Compilation:
    from ..runtime.devices import select_device  # Loads OpenCL.
    from ..tuning.tuner import find_decisions

    def run(decisions: Decisions, weights: BinaryIO, until: str = "") -> Compilation:
        value = unit
        for current in back_end(tuning.taking(decisions), Shared(lambda: weights)):
            if current.name == until:
                break
            value = current.run(value)
        return value

    def compile(decisions: Decisions, weights: BinaryIO) -> tuple[dict[str, Any], dict[str, str]]:
        bundle = run(decisions, weights).bundle
        assert bundle
        return bundle.manifest, bundle.kernels

    def cases() -> list[list[Case]]:
        split = split_decoder(unit) if unit.language else split_ranges(unit, target=tuning.target)
        return [list(_cases(variant.graph)) for variant in split.variants]

    graphs = [variant.graph for variant in unit.variants]
    identity = (
        __version__,
        list(map(format_graph, graphs)),
        tuning.target.to_json(),
        precision,
        options.conv,
        options.fuse,
    )
    bound = max(precision.for_operands(node.dtype).bound for node in graphs[0].nodes)
    subject = Subject(
        key=hashlib.sha256(repr(identity).encode()).hexdigest(),
        target=tuning.target,
        conv=options.conv,
        traffic=max(map(_traffic, graphs)),
        schedule=lambda decisions: run(decisions, io.BytesIO(), until="tune").plans,
        compile=compile,
        cases=cases,
        agrees=partial(_agrees, bound=bound),
    )
    assert tuning.own
    return replace(unit, decisions=find_decisions(subject, select_device(options.device), tuning.own))


def tune(unit: Compilation, *, tuning: Tuning, conv: str) -> Compilation:
    assert tuning.own
    views = views_of(tuning.target, tuning.own)
    return replace(unit, plans=[take_winners(x, n, tuning.decisions, views, conv) for n, x in enumerate(unit.plans)])


def _traffic(graph: Graph) -> int:
    """All the weights, and the largest layer's input and result."""
    layers = [node for node in graph.nodes if isinstance(node.op, Contraction)]
    weights = sum(stored_bytes(x) for x in {x for node in layers for x in node.inputs})
    return weights + 2 * max((typical(node.type.nbytes) for node in layers), default=0)


def _cases(graph: Graph) -> Iterator[Case]:
    """At the typical extents, and then at some that the model is surer to take. State starts empty."""
    dims = dimensions_of(graph)
    usual: Point = {dim: dim.low if name in graph.state.values() else dim.typical for dim, (name, _) in dims.items()}
    extents = {dim.name: typical(dim.extent) for dim in dims} if graph.state else None
    for point in (usual, *(Points(graph, lambda point: True).chosen()[-1:] if dims else ())):
        feeds = normal_feeds(graph, point)
        yield Case({name: x for name, x in feeds.items() if name not in graph.state.values()}, extents)


def _agrees(actual: Array, expected: Array, *, bound: float) -> bool:
    """Rounding may turn a tie, so as large a share of integers may differ as floats may err by."""
    if expected.dtype.kind in "biu" and actual.shape == expected.shape:
        return bool(np.count_nonzero(actual != expected) <= bound * expected.size)
    widened = (x if x.dtype.kind in "fbiu" else x.astype(np.float32) for x in (actual, expected))
    return relative_error(*widened) <= bound
