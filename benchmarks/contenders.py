"""What the benchmark asks of each runtime that it times."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeAlias

from .graph import Floats
from .networks.inputs import Feeds


class Unavailable(Exception):
    """A peer cannot run on this machine, or cannot run one network."""


@dataclass(frozen=True)
class Network:
    """A network's name, and the ONNX file that holds its graph and weights."""

    name: str
    path: Path


class Inference(Protocol):
    """One network bound to its inputs."""

    def run(self) -> None:
        """Compute the output and wait until it is complete. This is the part that is timed."""

    def output(self) -> Floats:
        """The result of the latest run, on the host."""


Bind: TypeAlias = Callable[[Feeds], Inference]


class HostInference:
    """An inference with NumPy arrays in and out."""

    def __init__(self, function: Callable[[], Floats]) -> None:
        self._function = function

    def run(self) -> None:
        self._y = self._function()

    def output(self) -> Floats:
        return self._y


class Peer(Protocol):
    """Another runtime, in one configuration."""

    @property
    def resident(self) -> bool:
        """Whether its inputs and output stay on the device, in which case ours do too."""

    def describe(self) -> str:
        """Its name and version. Raises Unavailable if it cannot run here."""

    def load(self, network: Network) -> Bind:
        """Raises Unavailable if it does not have this network."""
