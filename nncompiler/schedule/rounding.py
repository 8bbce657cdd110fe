"""Choose what may be rounded: how far each product's operands, and which tensors `fp16` and `bf16` store as halves.

Like layout, half precision is a property of storage: kernels compute in float whatever they load, but for the short
sums of a product on a device with half arithmetic. The graph keeps its types, no conversion is ever a node, and the
inputs and outputs that a caller sees stay as they are.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from ..ir import DType, Graph, Monoid, Node, Precision
from ..ir.ops import (
    Cast,
    Constant,
    Contraction,
    Convolution,
    Elementwise,
    Extents,
    InPlaceConcat,
    IntegerProduct,
    Reduce,
    Reshape,
    Slice,
    View,
    Window,
)
from ..ir.ops.encoded import is_decode
from ..ir.stored import Stored
from ..ir.types import FLOAT16, FLOAT32, HALVES
from ..passes.magnitudes import (
    LARGEST_HALF,
    LEAST_ACTIVATION,
    Peaks,
    estimate_peaks,
    stored_fit_half,
    sums_fit_half,
    weights_fit_half,
)
from ..passes.sensitivity import find_demands


@dataclass(frozen=True)
class Rounding:
    products: Mapping[Node, Precision]  # The precision of each contraction.
    halves: Mapping[Node, DType]  # The tensors that are stored in 16 bits, and as what.


def choose_rounding(graph: Graph, precision: Precision, *, half_arithmetic: bool = False) -> Rounding:
    """`precision` is the roughest that the user allows. A value's range, or what consumes it, may call for more."""
    demanded = find_demands(graph, precision).keys()
    may_overflow = precision.storage == FLOAT16 and not graph.is_training  # Training scales its loss, and watches.
    peaks = estimate_peaks(graph) if may_overflow else {}
    unfit = _find_unfit(peaks)

    def allowed(node: Node) -> Precision:
        if isinstance(node.op, IntegerProduct):
            return Precision.INT8
        if graph.is_training:
            return precision
        if node in demanded or not unfit.isdisjoint(_factors(node)):
            return Precision.EXACT if node in demanded else Precision.TF32
        fits = half_arithmetic and peaks and sums_fit_half(peaks[node], *(peaks[x] for x in _factors(node)))
        return Precision.HALF_SUMS if fits else precision

    products = {node: allowed(node) for node in graph.nodes if isinstance(node.op, Contraction)}
    wanted = _near_products(graph, products, unfit) if precision.storage in HALVES else set()
    return Rounding(products, dict.fromkeys(_whole_buffers(graph, wanted, unfit | demanded), precision.storage))


def halve_caches(graphs: Sequence[Graph], precision: Precision) -> list[Graph]:
    """Store in halves the state that grows in place, if every plan reads it only in products that round it."""
    names = graphs[0].in_place if precision.storage in HALVES else frozenset()
    for graph in (graph for graph in graphs if graph.state):
        names = frozenset(name for name in names if _is_cache(graph.outputs[name], graph))
        if names:
            halves = choose_rounding(replace(graph, in_halves=names), precision).halves
            names = frozenset(name for name in names if graph.outputs[name] in halves)
    return [replace(graph, in_halves=names & graph.in_place) for graph in graphs]


def _is_cache(join: Node, graph: Graph) -> bool:
    def is_only_multiplied(node: Node) -> bool:
        return all(
            user not in graph.results and is_only_multiplied(user)
            if isinstance(user.op, View)
            else isinstance(user.op, Contraction) and node not in user.inputs[user.op.factors :]
            for user in graph.users[node]
        )

    return isinstance(join.op, InPlaceConcat) and graph.users[join.inputs[0]] == [join] and is_only_multiplied(join)


def _factors(product: Node) -> tuple[Node, ...]:
    assert isinstance(product.op, Contraction)
    return product.inputs[: product.op.factors]


def _is_statistic(node: Node) -> bool:
    return isinstance(node.op, Reduce) or (isinstance(node.op, Window) and node.op.monoid is not Monoid.MAX)


def _moves_elements(node: Node) -> bool:
    return isinstance(node.op, View | Window) and not _is_statistic(node)


def _find_unfit(estimates: Mapping[Node, Peaks]) -> set[Node]:
    """The float tensors that are expected to leave the range of float16, in whole or in part."""
    unfit: set[Node] = set()
    for node, peaks in estimates.items():
        if node.dtype != FLOAT32:
            continue
        if isinstance(node.op, Constant):
            fits = weights_fit_half(node.op.value) or not node.op.value.any()
        elif is_decode(node) and (stored := Stored.of(node)):
            fits = stored_fit_half(stored)
        elif _moves_elements(node) or node.op == Elementwise("sqrt"):  # A magnitude may be as far out as its square.
            fits = unfit.isdisjoint(node.inputs)
        else:
            fits = all(LEAST_ACTIVATION <= peak <= LARGEST_HALF or not peak for peak in peaks)
        unfit.update(() if fits else [node])
    return unfit


def _find_pools(graph: Graph, products: Mapping[Node, Precision]) -> set[Node]:
    """The sums that only go into rounded products, as in squeeze-excitation. Nothing is centred or scaled by them."""
    leading: set[Node] = set()  # Each reader is such a product, or moves, divides or sums it on the way to one.

    def leads_on(node: Node, user: Node) -> bool:
        if user in products:
            return products[user].storage in HALVES and node not in user.inputs[len(_factors(user)) :]
        is_mean = user.op in (Elementwise("div"), Elementwise("mul")) and _is_count(user.inputs[1])
        return user in leading and (is_mean or isinstance(user.op, View) or _is_sum(user))

    for node in reversed(graph.nodes):
        if node not in graph.results and all(leads_on(node, user) for user in graph.users[node]):
            leading.add(node)
    return set(filter(_is_sum, leading))


def _is_sum(node: Node) -> bool:
    return isinstance(node.op, Reduce | Window) and node.op.monoid is Monoid.SUM


def _is_count(node: Node) -> bool:
    while isinstance(node.op, Cast | Reshape):
        node = node.inputs[0]
    return isinstance(node.op, Constant | Extents)


def _near_products(graph: Graph, products: Mapping[Node, Precision], unfit: Container[Node]) -> set[Node]:
    """The activations on their way to a product, which would round them anyway.

    What a sum or a norm reads or yields is not among them unless a product reads it directly, because a mean is
    about to be taken from it. The same goes for the factors of an `unfit` square, which may be large themselves. Nor
    is anything after the last product among them. A pool on the way to a product is as good as a part of its sum.
    Training rounds an image that a batch norm reads too, as autocast does.
    """
    pools = _find_pools(graph, products)
    multiplied: set[Node] = set()  # A product reads its very elements.
    upstream: set[Node] = set()  # A product comes after it.
    summed: set[Node] = set()  # A statistic or a square reads it before any product does.
    for node in reversed(graph.nodes):
        if node in products:
            upstream.update(node.inputs)
            multiplied.update(_factors(node) if products[node].storage in HALVES else ())
            summed.update(node.inputs[len(_factors(node)) :])
        else:
            upstream.update(node.inputs if node in upstream else ())
            multiplied.update(node.inputs if node in multiplied and _moves_elements(node) else ())
            needs_float = (_is_statistic(node) and node not in pools) or (
                node.op == Elementwise("mul") and node in unfit
            )
            summed.update(node.inputs if needs_float or (node in summed and node not in multiplied) else ())

    activations: set[Node] = set()  # A rounded product comes before it, with no statistic between.
    images: set[Node] = set()  # In training, that product is a convolution.
    for node in graph.nodes:
        inherits = not _is_statistic(node) and not activations.isdisjoint(node.inputs)
        if products[node] != Precision.EXACT if node in products else inherits:
            activations.add(node)
            is_image = isinstance(node.op, Convolution) or (node not in products and not images.isdisjoint(node.inputs))
            images.update([node] * (is_image and graph.is_training))
    summed -= images
    return {node for node in multiplied | ((activations & upstream) - summed) if node.dtype == FLOAT32}


def _whole_buffers(graph: Graph, wanted: set[Node], barred: set[Node]) -> set[Node]:
    """Those of `wanted` of which no part needs float: as an output, a slice for other uses, or a part of a join."""
    floats = set(graph.results) - {graph.outputs[name] for name in graph.in_halves}
    for node in reversed(graph.nodes):
        if (node in floats and _moves_elements(node)) or (isinstance(node.op, Slice) and node not in wanted):
            floats.update(node.inputs)
    floats |= barred
    for node in graph.nodes:
        if isinstance(node.op, InPlaceConcat) and not floats.isdisjoint(node.inputs):
            floats.add(node)
        is_peak = graph.is_training and isinstance(node.op, Window)  # Its gradient looks for it among the inputs.
        if is_peak and (node.inputs[0] in floats or node.inputs[0] not in wanted):
            floats.add(node)
    return wanted - floats
