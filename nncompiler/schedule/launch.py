"""A launch: what it runs, on how many work-items, and with which tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

from ..ir import index
from ..ir.sizes import Extent, at_least, is_live, typical
from ..ir.types import ceil_div, round_up
from ..targets import Target
from .approximations import approximate_halves
from .storage import Buffer, Store

_LONGEST_RUN = 64
_FRIENDLY_MULTIPLE = 64

Code = TypeVar("Code", covariant=True)
Other = TypeVar("Other")


@dataclass(frozen=True, eq=False)
class Template:
    """A kernel before it has any text: a file in templates/kernels, and every decision that the file reads."""

    name: str
    context: Mapping[str, Any]
    before_store: Callable[[Store], Store]

    @classmethod
    def of(cls, name: str, target: Target, **context: Any) -> "Template":
        return cls(name, context, approximate_halves if target.matrix_unit else lambda store: store)


class Parameter(NamedTuple):
    name: str
    type: str
    is_written: bool = False
    pixel: int = 0  # Its bytes, if the tensor is read through an image.


class LocalArray(NamedTuple):
    type: str
    name: str
    length: int
    size: int  # Bytes.
    alignment: int


@dataclass(frozen=True)
class Body:
    """The printed statements of a kernel, and all that they need declared around them. Scheduling reads no text."""

    text: str
    tensors: tuple[Parameter, ...]
    scalars: tuple[str, ...]
    arrays: tuple[LocalArray, ...]
    helpers: tuple[tuple[str, str], ...]
    needs_double: bool
    prelude: str = ""  # Statements before `text`, which need nothing of earlier launches.
    sub_group: int = 0  # The size that it requires of Intel's compiler, which otherwise chooses one.
    attributes: tuple[str, ...] = ()  # Of its kernel, for one vendor's compiler.

    @property
    def local_bytes(self) -> int:
        return sum(array.size for array in self.arrays)


@dataclass(frozen=True)
class Grid:
    """A one-dimensional range of work-items. A `work_group` of zero leaves the choice to the driver."""

    items: Extent
    work_group: int

    @property
    def size(self) -> Extent:
        """A driver's choice must divide it, and a live number of items may be a prime."""
        return round_up(self.items, self.work_group or (_FRIENDLY_MULTIPLE if is_live(self.items) else 1))

    def only_if(self, count: Extent) -> "Grid":
        """Empty where `count` is not positive."""
        return Grid(self.items * at_least(count, 1), self.work_group)

    @property
    def groups(self) -> Extent:
        return self.size // (self.work_group or 1)


@dataclass(frozen=True)
class Jobs:
    """Independent jobs. Each work-item loops over a `run` of them. Templates visit them with the macro `each`."""

    count: Extent
    run: tuple[int, ...]  # Nested loops, outermost first.
    grid: Grid
    unrolled: int = 1  # Loops this short are unrolled.
    ragged: tuple[Extent, int] | None = (
        None  # A live extent just outside the run, and how much of it a work-item takes.
    )

    @classmethod
    def distribute(
        cls, extents: list[int], target: Target, longest_run: int = _LONGEST_RUN, unrolled: int = 1
    ) -> "Jobs":
        """One job for each point of `extents`. A run has a loop for each innermost axis, so its indices come free."""
        count = prod(extents)
        most = min(longest_run, typical(count) // (8 * target.compute_units)) if target.is_cpu else 1
        run: list[int] = []
        ragged = None
        for extent in reversed(extents):
            room = most // prod(run)
            if is_live(extent):
                ragged = (extent, room) if room > 1 else None
                break
            run.insert(0, max((n for n in range(1, min(room, extent) + 1) if extent % n == 0), default=1))
            if run[0] < extent:
                break
        items = count // prod(run) if ragged is None else prod(extents[: -len(run) - 1]) * ceil_div(*ragged)
        return cls(count, tuple(n for n in run if n > 1), Grid(items, target.work_group), unrolled, ragged)

    @property
    def stretch(self) -> index.Affine:
        """Where a work-item starts along the ragged extent."""
        assert self.ragged
        return index.variable("item", self.grid.items) % ceil_div(*self.ragged) * self.ragged[1]

    @property
    def number(self) -> index.Affine:
        outer, extent = index.variable("item", self.grid.items), self.grid.items
        if self.ragged:
            outer = outer // ceil_div(*self.ragged) * self.ragged[0] + index.variable("job", self.ragged[0])
        return index.ravel((outer, *index.variables("job", self.run)), (extent, *self.run))


@dataclass(frozen=True)
class Launch(Generic[Code]):
    """Its `code` is a Template, then the Body that is printed from that, and at last the source of a whole kernel."""

    code: Code
    grid: Grid
    stem: str  # Of the kernel's name.
    how: str  # For the comment at its head.
    scalars: Mapping[str, Extent] = field(default_factory=dict)
    flops: Extent = 0  # Useful operations, a multiply-add counting two.
    bytes: Extent = 0  # The least traffic. Unless it is given, printing counts each tensor once.
    ptx: int = 0  # The compute capability that its inline PTX needs.
    registers: int = 0  # About how many a work-item needs, if that is many.
    is_streaming: bool = False  # Whether it keeps the memory so busy that a prefetch of its weights would delay it.
    buffers: Mapping[Buffer, int] = field(default_factory=dict)  # Once printed. Each from the element that it skips to.

    def with_code(self, code: Other, **changes: Any) -> "Launch[Other]":
        fields: dict[str, Any] = vars(self) | changes | {"code": code}
        return Launch(**fields)
