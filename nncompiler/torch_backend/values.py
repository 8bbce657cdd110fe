"""The tensors going in and out of a compiled graph: PyTorch's own, and tickets for those that stay on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, finalize

import numpy as np
import torch

from ..frontends.pytorch.tensors import dtype_of, memory_order
from ..ir import Node, Op, TensorType, require
from ..ir.ops import Broadcast, Transpose
from .memory import Block
from .saving import inverse

_TICKET_DTYPE = torch.complex64  # No tensor that a graph accepts has it.


class Form(NamedTuple):
    """A tensor as the row-major one that is in memory, and the ops that turn that into it."""

    stored: TensorType
    views: tuple[Op, ...] = ()

    def over(self, stored: Node) -> Node:
        for view in self.views:
            stored = view(stored)
        return stored


class Given(NamedTuple):
    """One of PyTorch's tensors, with a contiguous one that holds its elements."""

    form: Form
    data: Any
    owner: Any


@dataclass(frozen=True)
class Resident:
    form: Form
    block: Block | None  # None if it is empty.


_residents: "WeakValueDictionary[int, Resident]" = WeakValueDictionary()


def ticket_for(resident: Resident) -> Any:
    """A tensor that autograd can save in its place. The resident lives for as long as the ticket's storage does."""
    stub = np.zeros((), np.complex64)
    ticket = torch.from_numpy(stub)
    _residents[ticket.data_ptr()] = resident
    finalize(stub, id, resident)
    return ticket


def resolve(tensor: Any) -> Given | Resident:
    if tensor.dtype == _TICKET_DTYPE and not tensor.ndim:
        resident = _residents.get(tensor.data_ptr())
        require(resident, "a saved activation was copied by a hook, but it must stay on the device")
        assert resident
        return resident
    require(
        tensor.is_cpu, f"a tensor is on {tensor.device}: leave the model on the CPU, and choose a device in options"
    )
    dtype, data = dtype_of(tensor), tensor.detach()
    if data.is_contiguous():
        return Given(Form(TensorType(dtype, tuple(data.shape))), data, tensor)
    distinct = data[tuple(slice(None if stride else 1) for stride in data.stride())]
    order = memory_order(distinct)
    data = distinct.permute(order).contiguous()
    views = Transpose(inverse(order)), Broadcast(tuple(tensor.shape))
    return Given(
        Form(TensorType(dtype, tuple(data.shape)), views[: 1 + (distinct.shape != tensor.shape)]), data, tensor
    )
