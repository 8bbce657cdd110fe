"""A model as the tuner sees it. The driver makes one, so that the tuner need not know the stages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from ..ir import Array
from ..schedule.lowering import Schedule
from ..targets import Target
from .decisions import Decisions


class Case(NamedTuple):
    """A call on which whole plans are compared and timed."""

    feeds: Mapping[str, Array]
    extents: Mapping[str, int] | None = None  # To time at instead, by dimension: a new state is not a typical one.


@dataclass(frozen=True)
class Subject:
    key: str  # Of the model and the options.
    target: Target
    conv: str
    traffic: int  # The bytes that one run takes through the cache.
    schedule: Callable[[Decisions], Sequence[Schedule]]
    compile: Callable[[Decisions, BinaryIO], tuple[dict[str, Any], Mapping[str, str]]]  # A manifest, and kernels.
    cases: Callable[[], Sequence[Sequence[Case]]]  # For each plan, some of which the first that runs will serve.
    agrees: Callable[[Array, Array], bool]  # Whether an output is near enough to the untuned one.
