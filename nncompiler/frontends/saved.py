"""The folder that `--emit ir` writes, as a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..ir import Graph, Port, Shape, blame, require
from ..ir.saving import FORMAT, GRAPH_FILE, WEIGHTS_FILE, load_graph
from ..ir.types import format_shape
from .files import companion
from .limits import LARGEST_SAVED_IR, require_size


def _graph_file(path: Path) -> Path:
    return path / GRAPH_FILE if path.is_dir() else path


def recognizes(path: Path) -> bool:
    if not _graph_file(path).is_file():
        return False
    with _graph_file(path).open("rb") as file:
        head = file.read(256)
    return head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and f'"{FORMAT}"'.encode() in head


@dataclass(frozen=True)
class SavedModel:
    graph: Graph

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(Port(name, node.dtype, node.shape) for name, node in self.graph.inputs.items())

    @property
    def output_shapes(self) -> Mapping[str, Shape]:
        return {name: node.shape for name, node in self.graph.outputs.items()}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        for name, node in self.graph.inputs.items():
            fixed = f"saved IR fixes input {name!r} at {format_shape(node.shape)}"
            require(shapes[name] == node.shape, f"{fixed}: use --batch, or emit it again from the source model")
        return self.graph


def open_model(path: Path, outputs: Sequence[str] | None) -> SavedModel:
    file = _graph_file(path)
    require_size("its graph holds", file.stat().st_size, LARGEST_SAVED_IR)
    if file.with_name(WEIGHTS_FILE).is_symlink():
        with blame(WEIGHTS_FILE):
            companion(file, WEIGHTS_FILE)
    graph = load_graph(file)
    for name in outputs or ():
        require(name in graph.outputs, f"there is no output {name!r}: saved IR names only {list(graph.outputs)}")
    return SavedModel(
        Graph(graph.inputs, {name: graph.outputs[name] for name in outputs or graph.outputs}, graph.layers)
    )
