"""A cell of a table of results: one network at one batch size."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import onnx

from .arguments import batches, chosen, positive
from .contenders import Network
from .layers import Layers
from .networks import GROUPS, NETWORKS, Architecture, default_batches

WEIGHTS_PER_NODE = 1e6  # So many take about as long to prepare as one more node does.


@dataclass(frozen=True)
class Cell:
    network: str
    batch: int
    architecture: Architecture = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.network}, batch {self.batch}"

    def save(self, folder: Path) -> Network:
        network = Network(self.network, folder / f"{self.network}.onnx")
        onnx.save(self.architecture.build(self.network), network.path)
        return network

    def effort(self) -> tuple[float, int]:
        """A key by which cells sort from the quickest to prepare to the slowest, roughly."""
        nn = _Outline(self.network)
        nodes = self.architecture.write(nn).graph.node
        return sum(node.op_type != "Constant" for node in nodes) + nn.weights / WEIGHTS_PER_NODE, self.batch


class _Outline(Layers):
    """Counts weights without drawing them."""

    weights = 0

    def parameter(self, key: str, shape: tuple[int, ...], low: float, high: float, *, transposed: bool = False) -> str:
        self.weights += prod(shape)
        return key


def add_cells(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--networks",
        type=_networks,
        default="five",
        metavar="A,B",
        help=f"any of {', '.join(NETWORKS)}, or the groups {', '.join(GROUPS)} (default: %(default)s)",
    )
    add("--batch", type=batches, metavar="N,M", help="default: each network's own, up to 16 on a CPU and 64 on a GPU")
    add("--jobs", type=positive, default=1, metavar="N", help="cells to prepare at once (default: %(default)s)")
    add(
        "--limit",
        type=positive,
        default=3600,
        metavar="S",
        help="give up on a cell that takes longer than this to prepare, or to time (default: %(default)s)",
    )


def chosen_cells(arguments: Namespace, gpu: bool) -> list[Cell]:
    return [
        Cell(name, batch, NETWORKS[name])
        for name in arguments.networks
        for batch in arguments.batch or default_batches(name, gpu)
    ]


def starting_order(cells: list[Cell], jobs: int) -> list[Cell]:
    """Side by side, all finish soonest if the slowest start first."""
    return sorted(cells, key=Cell.effort, reverse=True) if jobs > 1 else cells


def _networks(text: str) -> list[str]:
    names = chosen(text, "network", [*NETWORKS, *GROUPS])
    return list(dict.fromkeys(member for name in names for member in GROUPS.get(name, [name])))
