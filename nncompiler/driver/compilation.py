"""The value that goes from stage to stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..bundle.decoder import Language
from ..bundle.forms import Check
from ..bundle.manifest import Bundle
from ..ir import Array, DType, Graph, Node, Port, Precision
from ..ir.sizes import Extent, is_live
from ..passes.compression import Loss
from ..tuning.decisions import Decisions


@dataclass(frozen=True)
class Trial:
    """Inputs for --check, state included."""

    name: str
    feeds: dict[str, Array]
    is_extreme: bool = False  # The model may never have been meant for such inputs.


@dataclass(frozen=True)
class Variant:
    """The model at one set of input shapes, or a range of them. The named inputs and outputs have independent rows."""

    graph: Graph
    layers: int = 0  # In the source model, not counting those that fold to constants.
    imported: Graph | None = None  # Before any pass. It is kept only for --check, as it holds a copy of the weights.
    batched_inputs: tuple[str, ...] = ()
    batched_outputs: tuple[str, ...] = ()
    resized: "Callable[[Extent], Variant] | None" = None  # The same for a smaller batch.
    trials: Sequence[Trial] = ()  # The user's own.
    when: Extent = 0  # Negative where another plan for the same ranges is faster.
    has_one_plan: bool = False  # However wide its ranges are.


class UnitUse(NamedTuple):
    """A way to use a matrix unit that has instructions, or exchanges between lanes, of its own."""

    precision: Precision
    left: DType  # Bytes may have either sign.
    is_attention: bool = False


@dataclass(frozen=True)
class Compilation:
    inputs: Sequence[Port]  # As the model declares them.
    outputs: Sequence[Port]
    variants: Sequence[Variant]
    plans: Sequence[Any]  # What each variant has become: a Graph, a Schedule, a Plan, and then a PlacedPlan.
    bundle: Bundle | None = None
    unit_uses: Sequence[UnitUse] = ()  # Of a matrix unit that is unproven.
    checks: Sequence[Check] = ()
    forms: "Mapping[str, Compilation]" = field(default_factory=dict)  # Each as it ended, if the bundle names any.
    checked: tuple[str, float] | None = None  # The device and any form, and the largest error.
    prebuilt_for: str | None = None  # The device.
    loss: Loss | None = None  # Of --quantize.
    language: Language | None = None
    decisions: Decisions = field(default_factory=Decisions)  # Of --tune.

    @classmethod
    def of(cls, graph: Graph, *, has_one_plan: bool = False) -> "Compilation":
        def port(name: str, node: Node) -> Port:
            return Port(name, node.dtype, tuple(None if is_live(extent) else extent for extent in node.shape))

        inputs, outputs = ([port(*pair) for pair in side.items()] for side in (graph.inputs, graph.outputs))
        return cls(inputs, outputs, [Variant(graph, has_one_plan=has_one_plan)], [graph])

    def with_variants(self, variants: Sequence[Variant]) -> "Compilation":
        return replace(self, variants=variants, plans=[variant.graph for variant in variants])
