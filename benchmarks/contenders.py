"""What the benchmark asks of each runtime that it times."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from .layers import Floats


class Unavailable(Exception):
    """A peer cannot run on this machine."""


@dataclass(frozen=True)
class Network:
    """A network's name in torchvision, and the ONNX file that holds its graph and weights."""

    name: str
    path: Path


class Inference(Protocol):
    """One network bound to one input."""

    def run(self) -> None:
        """Compute the output and wait until it is complete. This is the part that is timed."""

    def output(self) -> Floats:
        """The result of the latest run, on the host."""


Bind: TypeAlias = Callable[[Floats], Inference]


class HostInference:
    """An inference with NumPy arrays in and out."""

    def __init__(self, function: Callable[[Floats], Floats], x: Floats) -> None:
        self._function, self._x = function, x

    def run(self) -> None:
        self._y = self._function(self._x)

    def output(self) -> Floats:
        return self._y


class Peer(Protocol):
    """Another runtime, in one configuration."""

    @property
    def resident(self) -> bool:
        """Whether its input and output stay on the device, in which case ours do too."""

    def describe(self) -> str:
        """Its name and version. Raises Unavailable if it cannot run here."""

    def load(self, network: Network) -> Bind: ...
