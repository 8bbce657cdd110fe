"""The folder that `--emit ir` writes, as a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...ir import Graph, Port, Shape, blame, build, require
from ...ir.graph import COUNTS
from ...ir.saving import FORMAT, GRAPH_FILE, PENDING, WEIGHTS_FILE, load_graph
from ...ir.types import INT32, format_shape
from ..common.files import head, sidecar
from ..common.limits import LARGEST_SAVED_IR, require_size
from ..source import Request


def _files(path: Path) -> tuple[Path, Path]:
    """The graph and its weights. A compile moves its files into place one by one, and until then they override."""
    if not path.is_dir() and path.name != GRAPH_FILE:
        return path, path.with_name(WEIGHTS_FILE)
    folder = path if path.is_dir() else path.parent
    graph, weights = (
        pending if (pending := folder / PENDING / name).is_file() else folder / name
        for name in (GRAPH_FILE, WEIGHTS_FILE)
    )
    return graph, weights


def recognizes(path: Path) -> bool:
    file, _ = _files(path)
    start = head(file) if file.is_file() else b""
    return start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and f'"{FORMAT}"'.encode() in start


@dataclass(frozen=True)
class SavedModel:
    graph: Graph

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(Port(name, node.dtype, node.shape) for name, node in self.graph.inputs.items())

    @property
    def output_shapes(self) -> Mapping[str, Shape]:
        return {name: node.shape for name, node in self.graph.model_outputs.items()}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        for name, node in self.graph.inputs.items():
            fixed = f"saved IR fixes input {name!r} at {format_shape(node.shape)}"
            require(shapes[name] == node.shape, f"{fixed}: use --batch, or emit it again from the source model")
        return self.graph


def _cut(graph: Graph, names: Sequence[str]) -> Graph:
    """With only these outputs, and the counts of their open axes."""
    known = graph.model_outputs
    for name in names:
        require(name in known, f"there is no output {name!r}: saved IR names only {list(known)}")
    outputs = {name: known[name] for name in names}
    open_axes = {name: graph.open_axes[name] for name in outputs if name in graph.open_axes}
    if open_axes:
        owners = [name for name, axes in graph.open_axes.items() for _ in axes]
        kept = [at for name in open_axes for at, owner in enumerate(owners) if owner == name]
        outputs[COUNTS] = build.gather(graph.outputs[COUNTS], build.constant(kept, INT32), 0)
    return Graph(graph.inputs, outputs, graph.layers, open_axes)


def open_model(path: Path, request: Request) -> SavedModel:
    file, weights = _files(path)
    require_size("its graph holds", file.stat().st_size, LARGEST_SAVED_IR)
    if weights.is_symlink():
        with blame(WEIGHTS_FILE):
            sidecar(weights.with_name(file.name), WEIGHTS_FILE)
    graph = load_graph(file, weights)
    return SavedModel(_cut(graph, request.outputs) if request.outputs else graph)
