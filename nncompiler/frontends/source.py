"""What every frontend hands to the compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from ..ir import Array, Graph, Node, Port, Shape
from ..ir.decoder import Decoder

Encode = Callable[[Node, str], Node]  # From a matrix and the name of its layer to a smaller one.


class Source(Protocol):
    """A model that has been read but not yet given its input shapes."""

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs that a caller feeds, in the model's order, as declared."""

    @property
    def output_shapes(self) -> Mapping[str, tuple[int | str | None, ...]]:
        """The declared shape of each output that has one."""

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        """The graph for one shape of each input, which may have live extents.

        It is called several times, so weights are read once and shared.
        """


@runtime_checkable
class ReadsShapes(Protocol):
    """A source in whose format a model can read the batch size, and so act on it."""

    def build_for_any_batch(self, shapes: Mapping[str, Shape], batch: int) -> Graph:
        """As `build`, for a prime batch size. Raises CompileError if the model may take another path for another."""


@runtime_checkable
class ReadsValues(Protocol):
    """A source in whose format the values of an input can decide a shape or a branch."""

    def with_values(self, values: Mapping[str, Array]) -> Source:
        """The same model, in which these inputs are constants."""


@runtime_checkable
class Generates(Protocol):
    """A source that is a language model, with the ports that `ir/decoder.py` describes."""

    @property
    def decoder(self) -> Decoder: ...


@dataclass(frozen=True)
class Request:
    """What the user asks of a frontend, besides the model."""

    outputs: Sequence[str] | None = None  # Tensors to compute in place of the model's own outputs.
    weights: Path | None = None
    random_weights: bool = False
    bound: int | None = None  # For an extent or a trip count that depends on data, where the graph implies none.
    context: int | None = None  # The most tokens that a language model is to hold.
    encode: Encode | None = None  # For each matrix of a language model, as soon as it is read.
