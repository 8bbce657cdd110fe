"""Tensors laid end to end in a few flat buffers. One launch then updates all the parameters of a cohort."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import gcd, prod
from typing import Any, NamedTuple

from ...ir import DType, Node, Shape, TensorType, build
from ...ir.ops import FilterGradient, Pointwise, Transpose
from ...schedule.algorithms.parts import filters_last
from ...schedule.layout import Order, row_major
from ..saving import inverse
from .optimisers import WEIGHTS
from .setup import Cohort

_WIDEST_VECTOR = 64  # Elements.


class Member(NamedTuple):
    """One of a setup's tensors."""

    number: int
    shape: Shape
    order: Order

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)


class Role(NamedTuple):
    dtype: DType
    cohort: Cohort | None  # If it is trained.
    changes: bool


@dataclass(frozen=True)
class Bank:
    """Tensors of one role. Each of its `kinds` is a buffer: their own elements, or a part of the optimiser's state."""

    role: Role
    members: tuple[Member, ...]

    @property
    def kinds(self) -> tuple[str, ...]:
        return WEIGHTS, *(self.role.cohort.rule.state if self.role.cohort else ())

    @property
    def type(self) -> TensorType:
        return TensorType(self.role.dtype, (sum(member.size for member in self.members),))

    def _placed(self) -> Iterator[tuple[Member, int]]:
        return zip(self.members, accumulate((member.size for member in self.members), initial=0), strict=False)

    def split(self, flat: Node) -> dict[int, Node]:
        """Each member by its number, as a view."""
        runs = {x: build.reshape(build.narrow(flat, 0, start, x.size), x.stored_shape) for x, start in self._placed()}
        return {member.number: build.transpose(run, inverse(member.order)) for member, run in runs.items()}

    def split_tensor(self, flat: Any) -> dict[int, Any]:
        """The same, of one of PyTorch's tensors."""
        runs = {x: flat[start : start + x.size].view(x.stored_shape) for x, start in self._placed()}
        return {member.number: run.permute(inverse(member.order)) for member, run in runs.items()}

    def join(self, parts: Mapping[int, Node]) -> Node:
        return build.concat([build.reshape(build.transpose(parts[x.number], x.order), [-1]) for x in self.members], 0)


def natural_order(gradient: Node) -> Order:
    """That in which its kernel writes it fastest. Products pack their weights anyway, so a parameter lies so too."""
    match gradient.op:
        case Transpose(order):
            return tuple(map(order.index, natural_order(gradient.inputs[0])))
        case FilterGradient():
            return filters_last(gradient.rank)
        case Pointwise() if gradient.rank > 2:
            return natural_order(max(gradient.inputs, key=lambda x: x.shape == gradient.shape))
    return row_major(gradient.rank)


def arrange(members: Sequence[tuple[Member, Role]], most_bytes: int) -> tuple[Bank, ...]:
    """Members of odd sizes come last, so that the others start at whole vectors with no gaps between them."""
    runs: dict[Role, list[list[Member]]] = defaultdict(lambda: [[]])
    for member, role in sorted(members, key=lambda pair: -gcd(pair[0].size, _WIDEST_VECTOR)):
        run = runs[role][-1]
        if run and (sum(x.size for x in run) + member.size) * role.dtype.itemsize > most_bytes:
            runs[role].append([])
        runs[role][-1].append(member)
    return tuple(Bank(role, tuple(run)) for role, own in runs.items() for run in own)
