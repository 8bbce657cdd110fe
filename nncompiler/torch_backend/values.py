"""The tensors going in and out of a compiled graph: PyTorch's own, and tickets for those that stay on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
import pyopencl as cl
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ..frontends.pytorch.tensors import TORCH_DTYPES, array, dtype_of, memory_order, widened
from ..ir import Array, Graph, Node, Op, Shape, TensorType, build, require
from ..ir.interpreter import interpret
from ..ir.live import bind
from ..ir.ops import Broadcast, Transpose
from ..ir.sizes import Extent, symbols_of
from .memory import Block, Memory
from .saving import inverse

_Method = TypeVar("_Method")
_Value = TypeVar("_Value")


class Form(NamedTuple):
    """A tensor as the row-major one that is in memory, and the ops that turn that into it."""

    stored: TensorType
    views: tuple[Op, ...] = ()

    def over(self, stored: Node) -> Node:
        for view in self.views:
            stored = view(stored)
        return stored


class Point(NamedTuple):
    """The sizes of one call, by their symbols, and the extents that stand for them in the program that serves it."""

    sizes: Mapping[str, int]
    extents: Mapping[str, Extent]

    def fixed(self, value: _Value) -> _Value:
        """With the sizes in place of the extents."""
        values = {symbol: self.sizes[symbol.name] for symbol in symbols_of(*self.extents.values())}
        return bind(value, values) if values else value


class Given(NamedTuple):
    """One of PyTorch's tensors, with a contiguous one that holds its elements."""

    form: Form
    data: Any
    owner: Any

    def form_for(self, shape: Shape) -> Form:
        """That of a tensor which lies in the same way, but has another shape."""
        stored, views = self.form
        if not views:
            return Form(stored.with_shape(shape))
        assert isinstance(views[0], Transpose)
        pairs = zip(stored.shape, inverse(views[0].order), strict=True)
        extents = (1 if own == 1 and views[1:] else shape[axis] for own, axis in pairs)
        return Form(stored.with_shape(extents), (views[0], Broadcast(shape))[: len(views)])


@dataclass(frozen=True)
class Resident:
    form: Form
    block: Block | None  # None if it is empty.
    memory: Memory
    point: Point  # Of the call that made it. Its form may have those extents.

    @property
    def fixed_form(self) -> Form:
        return Form(self.point.fixed(self.form.stored), self.point.fixed(self.form.views))

    def download(self) -> Array:
        form = self.fixed_form
        stored = np.empty(form.stored.shape, form.stored.dtype)
        if self.block and stored.size:
            with self.memory.lock:
                cl.enqueue_copy(self.memory.queue, stored, self.block.buffer)
        return interpret(Graph({}, {"": form.over(build.constant(stored))}), {})[""]


def _untraced(method: _Method) -> _Method:
    """PyTorch may call it from inside a compiled region, where dynamo takes every frame for the user's."""
    return cast(_Method, torch.compiler.disable(method))


class Ticket(torch.Tensor):  # type: ignore[misc]
    """What autograd saves in place of a resident, which is downloaded only if PyTorch itself reads it.

    Hooks on saved tensors do, and so does compiled autograd, which traces a ticket as a wrapper around its `contents`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    resident: Resident | None

    def __new__(cls, resident: Resident | None, shape: Shape, strides: Shape, dtype: Any) -> Self:
        ticket: Self = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device="cpu")
        ticket.resident = resident
        return ticket

    def __repr__(self) -> str:
        """PyTorch's own would read the elements, which a traced ticket does not have."""
        return f"Ticket({tuple(self.shape)}, {self.dtype})"

    @cached_property
    @_untraced
    def contents(self) -> Any:
        assert self.resident
        with _disable_current_modes():
            tensor = torch.empty_strided(self.shape, self.stride(), dtype=TORCH_DTYPES[dtype_of(self)], device="cpu")
            array(tensor)[...] = self.resident.download()
            return tensor.to(self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        return self.contents.numpy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.contents.__reduce_ex__(protocol)

    @classmethod
    @_untraced
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default and (ticket := arguments[0]).resident:
            return cls(ticket.resident, ticket.shape, ticket.stride(), ticket.dtype)
        arguments, keywords = tree_map_only(cls, attrgetter("contents"), (arguments, keywords or {}))
        return operator(*arguments, **keywords)

    @_untraced
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["contents"], None

    @staticmethod
    @_untraced
    def __tensor_unflatten__(parts: dict[str, Any], _: None, shape: Shape, strides: Shape) -> "Ticket":
        ticket = Ticket(None, shape, strides, parts["contents"].dtype)
        ticket.contents = parts["contents"]
        return ticket


def resolve(tensor: Any) -> Given | Resident:
    if isinstance(tensor, Ticket):
        return tensor.resident or resolve(tensor.contents)
    require(
        tensor.is_cpu, f"a tensor is on {tensor.device}: leave the model on the CPU, and choose a device in options"
    )
    dtype, data = dtype_of(tensor), widened(tensor.detach().resolve_neg())
    if data.is_contiguous():
        return Given(Form(TensorType(dtype, tuple(data.shape))), data, tensor)
    distinct = data[tuple(slice(None if stride else 1) for stride in data.stride())]
    order = memory_order(distinct)
    data = distinct.permute(order).contiguous()
    views = Transpose(inverse(order)), Broadcast(tuple(tensor.shape))
    return Given(
        Form(TensorType(dtype, tuple(data.shape)), views[: 1 + (distinct.shape != tensor.shape)]), data, tensor
    )
