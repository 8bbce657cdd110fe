"""The choices that a user makes for one compile."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from numbers import Integral, Real
from pathlib import Path

from ..ir import Precision, Shape, require
from .shapes import ShapeFlags

CONV_ALGORITHMS = ("auto", "direct", "gemm", "winograd")
EMITS = ("bundle", "ir")
PRECISIONS = tuple(precision.value for precision in Precision if precision is not Precision.EXACT)


def sizes(what: str, given: int | Iterable[int], least: int = 1) -> tuple[int, ...]:
    values = tuple(given) if isinstance(given, Iterable) else (given,)
    is_valid = all(isinstance(value, Integral) and not isinstance(value, bool) and value >= least for value in values)
    require(is_valid, f"{what} must be whole numbers of at least {least}, not {given!r}")
    return tuple(map(int, values))


def reals(what: str, given: float | Iterable[float]) -> tuple[float, ...]:
    values = tuple(given) if isinstance(given, Iterable) else (given,)
    is_valid = all(isinstance(value, Real) and isfinite(value) for value in values)
    require(is_valid, f"{what} must be finite numbers, not {given!r}")
    return tuple(map(float, values))


def names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))


@dataclass(frozen=True)
class Options:
    """The flags of `nncompile`, under their own names."""

    fuse: bool = True
    batch: Sequence[int] = ()
    shape: Mapping[str, Shape] = field(default_factory=dict)
    dim: Mapping[str, Sequence[int]] = field(default_factory=dict)
    precision: Precision = Precision.FP32  # Or its name.
    conv: str = "auto"
    tune: bool = False
    target: str = "auto"
    device: str | None = None
    weights: Path | None = None
    random_weights: bool = False
    name: str = "model"
    outputs: Sequence[str] | None = None
    image: Sequence[str] = ()
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()
    argmax: Mapping[str, int | None] = field(default_factory=dict)  # The axis for each output, if one was given.
    emit: str = "bundle"
    check: bool = False
    check_inputs: Path | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "check", self.check or self.check_inputs is not None)
        for name, choices in (("precision", PRECISIONS), ("conv", CONV_ALGORITHMS), ("emit", EMITS)):
            value = getattr(self, name)
            require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
        object.__setattr__(self, "precision", Precision(self.precision))
        require(not (self.weights and self.random_weights), "give a weights file or random weights, not both")
        require(all(self.dim.values()), "each dimension needs at least one size")
        require(self.image or not (self.mean or self.scale), "--mean and --scale need --image to name their input")
        for axis in self.argmax.values():
            require(axis is None or isinstance(axis, Integral), f"an argmax axis must be a whole number, not {axis!r}")
        require(not (self.check and self.emit == "ir"), "there is no bundle to check when emitting IR")

    @property
    def shapes(self) -> ShapeFlags:
        return ShapeFlags(self.batch, self.shape, self.dim)
