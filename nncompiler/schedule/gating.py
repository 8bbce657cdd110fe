"""Find gated activations, whose gate and up are two products of one input or the halves of one, and make each a group.

Nothing here knows an activation by name. A group is a gate if the only sums that its value loads are such a pair.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ..ir import Graph, Node, Precision, TensorType
from ..ir.expr import walk
from ..ir.graph import Layers
from ..ir.index import variables
from ..ir.ops import Concat, Constant, MatMul, Reshape
from ..ir.scopes import Scopes
from ..ir.sizes import is_live, typical
from ..ir.types import FLOAT32, replaced
from ..targets import Target
from . import algorithms, cost
from .algorithms.gated import Gate, GatedGemm
from .builder import KernelBuilder
from .encoded import is_encoded
from .groups import Group
from .limits import most_tensors
from .lowering import Schedule
from .samples import typical_node
from .storage import Buffer, Load, Space, Tensor

_FINALISTS = 8


@dataclass(frozen=True)
class _Offer:
    producer: Group
    reader: Group
    algorithm: GatedGemm | None  # None if the two groups are predicted to be faster.
    plain_layers: Layers  # Those whose weights it packs anew. Encoded ones are decoded at each call anyway.


def form_gates(schedules: Sequence[Schedule], target: Target) -> list[Schedule]:
    """Plans share their weights, so they interleave a layer's only if all of them gain."""
    offers = [list(_offers(schedule, target)) if target.matrix_unit else [] for schedule in schedules]
    declined = {layer for own in offers for offer in own if not offer.algorithm for layer in offer.plain_layers}
    return [
        _merged(schedule, [offer for offer in own if declined.isdisjoint(offer.plain_layers)])
        for schedule, own in zip(schedules, offers, strict=True)
    ]


def _merged(schedule: Schedule, offers: Sequence[_Offer]) -> Schedule:
    storage, chosen = dict(schedule.storage), dict(schedule.algorithms)
    new: dict[Group, Group | None] = {}
    for offer in offers:
        producer, reader, product = offer.producer, offer.reader, offer.producer.epilogue[0]
        if offer.algorithm and producer not in new and reader not in new:
            members, tensors = [*producer.members, *reader.members], producer.tensors + reader.tensors - 2
            new |= {producer: None, reader: Group(reader.root, [product], members, tensors=tensors)}
            chosen[product] = offer.algorithm
            del storage[producer.root]
    groups = [found for group in schedule.groups if (found := new.get(group, group))]
    return replace(schedule, groups=groups, storage=storage, algorithms=chosen)


def _offers(schedule: Schedule, target: Target) -> Iterator[_Offer]:
    graph = schedule.graph
    for producer, reader in _neighbours(graph, schedule.groups):
        products = [group.epilogue[0] for group in (producer, reader) if group.anchor]
        whole = _side_by_side(*products) if reader.anchor else products[0]
        fits = producer.tensors + reader.tensors - 2 <= most_tensors(target)
        fits &= len({schedule.precisions[x] for x in products}) == 1
        if not (fits and whole and whole.size == 2 * reader.root.size):
            continue
        storage = {x: tensor for x, tensor in schedule.storage.items() if x is not producer.root}
        if gate := _gate(whole, products, reader, storage, target):
            plain = graph.layers_of(x for x in products if not is_encoded(x.inputs[1]))
            yield _Offer(producer, reader, _algorithm(whole, products, gate, schedule, target), plain)


def _neighbours(graph: Graph, groups: Sequence[Group]) -> Iterator[tuple[Group, Group]]:
    """Each dense layer that only one group reads, and that group, if it is pointwise or another dense layer."""
    homes = Scopes(graph).of
    readers: dict[Node, set[Group]] = {}
    for group in groups:
        for x in (x for part in group.parts for node in part.members for x in node.inputs):
            readers.setdefault(x, set()).add(group)
    for producer in filter(_is_dense, groups):
        root = producer.root
        if root not in graph.results and len(found := readers.get(root, set()) - {producer}) == 1:
            (reader,) = found
            is_private = all(user in reader.members for user in graph.users[root])
            is_plain = _is_dense(reader) or not (reader.anchor or reader.reductions)
            if is_private and is_plain and homes[reader.root] is homes[root]:
                yield producer, reader


def _is_dense(group: Group) -> bool:
    product = group.anchor
    if product is None or type(product.op) is not MatMul or product.dtype.kind != "f":
        return False
    w = product.inputs[1]
    return (isinstance(w.op, Constant) or is_encoded(w)) and set(w.shape[:-2]) <= {1} and not is_live(*w.shape)


def _side_by_side(first: Node, second: Node) -> Node | None:
    """Two products as the halves of one."""

    def source(x: Node) -> object:
        return x.inputs[0] if isinstance(x.op, Reshape) else x, x.shape

    (x, v), (y, w) = first.inputs, second.inputs
    are_plain = isinstance(v.op, Constant) and isinstance(w.op, Constant)
    return first.op(x, Concat(w.rank - 1)(v, w)) if are_plain and source(x) == source(y) and v.type == w.type else None


def _gate(
    whole: Node, products: Sequence[Node], reader: Group, storage: Mapping[Node, Tensor], target: Target
) -> Gate | None:
    """Generate the reader's store as if the sums of `whole` were in memory, and see which of them it loads."""
    root, axis, width = reader.root, whole.rank - 1, whole.shape[-1] // 2
    if whole.shape[-1] % 2:
        return None
    sums, half = Tensor.over(Buffer(Space.ARENA, TensorType(FLOAT32, whole.shape))), replaced(whole.shape, axis, width)
    parts = {x: sums.part(axis, number * width, x.shape) for number, x in enumerate(products)}
    builder, index = KernelBuilder(reader, {**storage, **parts}, target), variables("gate", half)
    place = Reshape(root.shape).destination(index, whole.type.with_shape(half))
    store = builder.result.store(place, builder.compute(root, place))
    first, second = (sums.part(axis, start, half).load(index) for start in (0, width))
    loads = {x for x in walk(store) if isinstance(x, Load) and x.buffer is sums.buffer}
    return Gate(index, (first, second), store) if loads == {first, second} else None


def _algorithm(
    whole: Node, products: Sequence[Node], gate: Gate, schedule: Schedule, target: Target
) -> GatedGemm | None:
    """The best, if it is predicted to beat the two groups, of which the second reads back what the first stored."""
    precision, apart = schedule.precisions[products[0]], [schedule.algorithms[x] for x in products]
    if any(x.stages_left for x in apart):  # The product after it computes such a row as it stages it.
        return None
    kept = GatedGemm.over(apart[0], gate) if apart[0].node is whole else None
    best = kept or _fastest(whole, gate, precision, target)
    traffic = typical(products[0].size) * precision.storage.itemsize
    seconds = sum(x.expected_seconds(target) for x in apart) + cost.activation_seconds(traffic, target)
    seconds += cost.launch_seconds(target, bool(target.chain_groups)) if len(apart) == 1 else 0
    return best if best and best.expected_seconds(target) < seconds else None


def _fastest(whole: Node, gate: Gate, precision: Precision, target: Target) -> GatedGemm | None:
    """The candidates are for the typical shape, as all of the best few for a live one may be unable to take a gate."""
    legal = (GatedGemm.over(x, gate) for x in algorithms.candidates(typical_node(whole), target, precision=precision))
    finalists = islice(filter(None, (x.resized(lambda _: whole, target) for x in legal if x)), _FINALISTS)
    return min(finalists, key=lambda x: x.expected_seconds(target), default=None)
