"""One of AOTAutograd's graphs as one of ours, for one form of each argument, and where each of its results is found."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ..driver.stages import simplify
from ..frontends.pytorch.graphs import lower_graph, placeholders, results
from ..frontends.pytorch.operators import Check, Session
from ..frontends.pytorch.symbols import Symbols
from ..frontends.pytorch.tensors import is_bfloat16, memory_order
from ..ir import Graph, Node, Shape, TensorType, build, require
from ..ir.graph import postorder
from ..ir.index import row_major_strides
from ..ir.nn.random import Key
from ..ir.ops import Transpose
from ..ir.sizes import Extent
from ..ir.types import UINT32
from ..schedule.layout import Order
from .ranges import declare
from .saving import inverse, keep_layouts, strip_views
from .scalars import split_off_scalars
from .values import Form

KEY = "key"  # The input from which random numbers come. The others are named by their position.
CHECKS = "all checks"  # No FX node has a space in its name.


@dataclass(frozen=True)
class Argument:
    position: int


@dataclass(frozen=True)
class Download:
    name: str


@dataclass(frozen=True)
class Saved:
    """An output that stays on the device."""

    name: str
    form: Form
    traced: tuple[Shape, Shape, Any]  # The shape, strides and type that PyTorch knows it by.


@dataclass(frozen=True)
class Alias:
    """A view of another result or of an argument. It must share that tensor's storage, so PyTorch makes it."""

    base: "Result"
    view: Any
    arguments: Sequence[Any]


@dataclass(frozen=True)
class Number:
    value: Any  # It may be symbolic, and so may the arguments of an Alias.


Result = Argument | Download | Saved | Alias | Number


@dataclass(frozen=True)
class Specialisation:
    host: Graph  # What is computed from Python's floats, before `graph` runs.
    graph: Graph
    results: list[Result]
    orders: dict[str, Order]  # Of each output that is downloaded: how eager PyTorch would have laid it out.
    bfloat16: set[str]  # Those of them that PyTorch wants in that type.
    checks: list[Check]
    reals: Mapping[str, Any]  # The inputs that follow from the sizes, as PyTorch's symbolic numbers.


def _is_view(node: Any) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _base(node: Any) -> Any:
    return _base(node.args[0]) if _is_view(node) else node


class _Outputs:
    """The outputs of our graph, gathered as the results of PyTorch's ask for them."""

    def __init__(self, values: dict[Any, Any], arguments: dict[Any, Result], symbols: Symbols) -> None:
        self.values, self.on_host, self.symbols = values, arguments, symbols
        self.nodes: dict[str, Node] = {}
        self.orders: dict[str, Order] = {}
        self.bfloat16: set[str] = set()

    def download(self, name: str, node: Node, order: Order) -> Download:
        self.nodes[name], self.orders[name] = build.transpose(node, order), order
        return Download(name)

    def is_symbolic(self, node: Any) -> bool:
        return isinstance(node, fx.Node) and self.symbols.knows(node.meta.get("val"))

    def numbers(self, nodes: Any) -> Any:
        return fx.node.map_arg(nodes, lambda node: node.meta["val"] if self.is_symbolic(node) else self.values[node])

    def visible(self, node: Any) -> Result:
        """A result that PyTorch will look into."""
        if not isinstance(node, fx.Node) or self.is_symbolic(node) or not isinstance(self.values[node], Node | list):
            return Number(self.numbers(node))
        if _is_view(node) and (_base(node) in self.on_host or _base(node).op != "placeholder"):
            return Alias(self.visible(node.args[0]), node.target, self.numbers(node.args[1:]))
        if node not in self.on_host:
            self.on_host[node] = self.download(node.name, self.values[node], memory_order(node.meta["val"]))
            self.bfloat16.update([node.name] * is_bfloat16(node.meta["val"]))
        return self.on_host[node]


def random_key(builder: build.GraphBuilder) -> Key:
    words = builder.input(KEY, TensorType(UINT32, (2,)))
    first, second = (build.reshape(build.slice_axis(words, 0, at, at + 1), ()) for at in (0, 1))
    return first, second


def draw_key() -> Any:
    """From PyTorch's generator, so that `torch.manual_seed` decides it."""
    return torch.randint(1 << 32, (2,), device="cpu").to(torch.uint32)


def specialise(
    module: Any, arguments: Sequence[Any], on_host: Sequence[bool], first_saved: int | None, sizes: Mapping[str, Extent]
) -> Specialisation:
    """An argument is a Form, a number, or None for a number that follows from `sizes`.

    The results from `first_saved` on are only for the backward pass. One of those that the host has anyway is saved
    as that tensor, so that autograd notices if it is changed.
    """
    builder = build.GraphBuilder()
    declared = declare(builder, *sizes.values())
    session, symbols = Session(random_key(builder)), Symbols(sizes)
    given = [x.over(builder.input(str(at), x.stored)) if isinstance(x, Form) else x for at, x in enumerate(arguments)]
    values = lower_graph(module, given, builder, session, symbols)

    outputs = _Outputs(values, {x: Argument(at) for at, x in enumerate(placeholders(module)) if on_host[at]}, symbols)
    for node in filter(values.__contains__, results(module)):
        is_number = isinstance(values[node], Node) and not isinstance(node.meta["val"], Tensor)
        message = f"{node.name!r} is a Python number that depends on data: keep it as a tensor"
        require(not is_number or outputs.is_symbolic(node), message)

    found = list(map(outputs.visible, results(module)[:first_saved]))
    rest = results(module)[len(found) :]
    tensors = (x for x in rest if _may_stay(values[x]) and not outputs.is_symbolic(x))
    resident = {x: strip_views(values[x]) for x in tensors if _base(x) not in outputs.on_host}
    shown = {x: outputs.visible(x) for x in rest if x not in resident}
    names = {base: f"saved {x.name}" for x, (base, _) in resident.items()}
    outputs.nodes |= {name: base for base, name in names.items()}
    if session.checks:
        outputs.download(CHECKS, build.concat([build.reshape(check.holds, [1]) for check in session.checks], 0), (0,))
    host_inputs = [str(at) for at, is_on_host in enumerate(on_host) if is_on_host]
    host, graph = split_off_scalars(builder.finish(outputs.nodes), {*host_inputs, *outputs.orders})
    graph, orders = keep_layouts(simplify(graph, fuse=True), names.values())

    def saved(x: Any) -> Saved:
        base, views = resident[x]
        name = names[base]
        form = Form(graph.outputs[name].type, (Transpose(inverse(orders[name])), *views))
        shape, order = values[x].shape, memory_order(x.meta["val"])
        outermost_first = row_major_strides([shape[axis] for axis in order])
        strides = tuple(outermost_first[place] for place in inverse(order))
        return Saved(name, form, (shape, strides, x.meta["val"].dtype))

    found += [saved(x) if x in resident else shown[x] for x in rest]
    host, graph = without_unread_inputs(host), without_unread_inputs(graph, but=declared)
    return Specialisation(host, graph, found, outputs.orders, outputs.bfloat16, session.checks, symbols.reals)


def _may_stay(value: Any) -> bool:
    """Whether the device may keep it for the backward pass. The host needs Python's floats there too."""
    return isinstance(value, Node) and (value.size != 1 or value.dtype != np.float64)


def without_unread_inputs(graph: Graph, but: Collection[str] = ()) -> Graph:
    needed = set(postorder(graph.outputs.values()))
    return replace(graph, inputs={name: node for name, node in graph.inputs.items() if node in needed or name in but})
