"""A trace as the graph of a whole step: from a batch and the banks, to a report and the banks' next contents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from ...driver.stages import simplify
from ...frontends.pytorch.graphs import lower_graph, results
from ...frontends.pytorch.operators import Check, Session
from ...frontends.pytorch.symbols import Symbols
from ...frontends.pytorch.tensors import dtype_of
from ...ir import DType, Graph, Monoid, Node, TensorType, build, require
from ...ir.graph import postorder
from ...ir.ops import Input
from ...ir.transform import transform, with_inputs
from ...ir.types import FLOAT32
from ...passes.sparse_gradients import skip_zero_gradients
from ...schedule.layout import row_major
from ..ranges import declare
from ..specialisation import random_key, without_unread_inputs
from .banks import Bank, Member, Role, arrange, natural_order
from .optimisers import WEIGHTS
from .setup import Cohort, Setup
from .tracing import Trace

NUMBERS = "numbers"  # The input that has the loss's scale, and then the numbers of each bank that is trained.
REPORT = "report"  # The output that has the loss, the gradients' norm if that is needed, and whether each check holds.
_CLIP_EPSILON = 1e-6  # That of torch.nn.utils.clip_grad_norm_.


@dataclass(frozen=True)
class StepGraph:
    graph: Graph
    banks: tuple[Bank, ...]
    checks: Sequence[Check]
    reals: Mapping[str, Any]  # The inputs that follow from the sizes, as PyTorch's symbolic numbers.


def batch_port(number: int) -> str:
    return f"batch {number}"


def bank_port(number: int, kind: str) -> str:
    """An input, and if the bank changes an output too."""
    return f"{kind} of bank {number}"


def step_graph(
    trace: Trace,
    setup: Setup,
    symbols: Symbols,
    groups: Sequence[Any],
    *,
    clip_norm: float | None,
    scales_loss: bool,
    most_bytes: int,
) -> StepGraph:
    """The trace is lowered first, as only that shows which tensors change, and how their gradients come."""
    builder, count = build.GraphBuilder(), len(setup.tensors)
    declared, session = declare(builder, *symbols.extents.values()), Session(random_key(builder))
    scale = Input("scale", TensorType(FLOAT32, ()))() if scales_loss else build.constant(1, FLOAT32)
    tensors = [Input(name, _type(x, symbols))() for name, x in zip(setup.names, setup.tensors, strict=True)]
    batch = [builder.input(batch_port(number), _type(x, symbols)) for number, x in enumerate(trace.batch)]
    values = lower_graph(trace.module, [scale, *tensors, *batch], builder, session, symbols)
    loss, *rest = (x and values[x] for x in results(trace.module))
    gradients = {number: gradient for number, gradient in enumerate(rest[:count]) if gradient}
    changed = {number: new for number, new in enumerate(rest[count:]) if not _is_same(new, tensors[number])}
    for number, new in changed.items():
        name = setup.names[number]
        require(number not in setup.cohorts, f"the forward pass changes the parameter {name!r}")
        require(new.type == tensors[number].type, f"the forward pass changes the shape or the type of {name!r}")

    read = set(postorder([loss, *gradients.values(), *changed.values(), *(check.holds for check in session.checks)]))
    used = [n for n, x in enumerate(tensors) if x.size and (x in read or n in gradients or n in changed)]
    banks = arrange([_member(n, tensors[n], gradients.get(n), setup.cohorts, n in changed) for n in used], most_bytes)
    old = [{k: builder.input(bank_port(n, k), bank.type) for k in bank.kinds} for n, bank in enumerate(banks)]
    trained = {n: bank.join(gradients) for n, bank in enumerate(banks) if bank.role.cohort}
    dtype = np.result_type(FLOAT32, loss.dtype, *(x.dtype for x in trained.values()))
    given_scale, numbers = _numbers(builder, banks, groups, dtype)

    factor = 1 / given_scale
    norm = _norm(list(trained.values()), factor) if clip_norm or scales_loss else build.constant(0, dtype)
    if clip_norm:
        factor *= build.elementwise("min", clip_norm / (norm + _CLIP_EPSILON), 1)
    report = [build.reshape(build.cast(x, dtype), [1]) for x in (loss, norm, *(x.holds for x in session.checks))]
    outputs = {REPORT: build.concat(report, 0)}
    for number, bank in enumerate(banks):
        if bank.role.cohort:
            own = build.cast(factor, bank.role.dtype)
            new = bank.role.cohort.rule.apply(old[number], trained[number], own, numbers[number])
        else:
            new = {WEIGHTS: bank.join(changed)} if bank.role.changes else {}
        outputs |= {bank_port(number, kind): node for kind, node in new.items()}
    builder.label("optimiser", outputs.values())

    views = {tensors[n]: x for bank, own in zip(banks, old, strict=True) for n, x in bank.split(own[WEIGHTS]).items()}
    views |= {x: build.constant(np.empty(x.shape, x.dtype)) for x in tensors if not x.size}
    views[scale] = build.cast(given_scale, FLOAT32) if scales_loss else scale
    graph = skip_zero_gradients(builder.finish(outputs), forward=set(postorder([loss, *changed.values()])))
    graph = transform(graph, lambda node, inputs: views.get(node) or with_inputs(node, inputs))
    graph = without_unread_inputs(simplify(replace(graph, is_training=True), fuse=True), but=declared)
    return StepGraph(graph, banks, session.checks, symbols.reals)


def _type(tensor: Any, symbols: Symbols) -> TensorType:
    return TensorType(dtype_of(tensor), tuple(map(symbols.extent, tensor.shape)))


def _is_same(new: Node, old: Node) -> bool:
    return new is old or not old.size


def _member(
    number: int, tensor: Node, gradient: Node | None, cohorts: Mapping[int, Cohort], changes: bool
) -> tuple[Member, Role]:
    """As in PyTorch, a parameter that gets no gradient does not even decay."""
    if gradient is None:
        return Member(number, tensor.shape, row_major(tensor.rank)), Role(tensor.dtype, None, changes)
    return Member(number, tensor.shape, natural_order(gradient)), Role(tensor.dtype, cohorts[number], True)


def _numbers(
    builder: build.GraphBuilder, banks: Sequence[Bank], groups: Sequence[Any], dtype: DType
) -> tuple[Node, list[dict[str, Node]]]:
    """The loss's scale, and the numbers of each bank."""
    names = [own.rule.all_numbers(groups[own.group], 0) if (own := bank.role.cohort) else {} for bank in banks]
    vector = builder.input(NUMBERS, TensorType(dtype, (1 + sum(map(len, names)),)))
    scalars = (build.reshape(build.narrow(vector, 0, at, 1), ()) for at in range(vector.size))
    scale = next(scalars)
    pairs = zip(banks, names, strict=True)
    return scale, [{name: build.cast(next(scalars), bank.role.dtype) for name in own} for bank, own in pairs]


def _norm(gradients: Sequence[Node], factor: Node) -> Node:
    squares = (build.reduce(Monoid.SUM, x * x, [0], keepdims=False) for x in gradients)
    return build.elementwise("sqrt", reduce(add, (build.cast(x, factor.dtype) for x in squares))) * factor
