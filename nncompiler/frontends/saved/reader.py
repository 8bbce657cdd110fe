"""The folder that `--emit ir` writes, as a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...ir import Graph, Port, Shape, blame, require
from ...ir.graph import KEY
from ...ir.live import bind, dimensions_of
from ...ir.nn import random
from ...ir.saving import FORMAT, GRAPH_FILE, PENDING, WEIGHTS_FILE, load_graph
from ...ir.sizes import Extent, Symbol, high, low
from ...ir.types import format_range, format_shape
from ..common.files import head, sidecar
from ..common.limits import LARGEST_SAVED_IR, require_size
from ..source import Request

_EMIT_AGAIN = "emit it again from the source model"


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
    """Its ports keep their live extents, so it needs no flags."""

    graph: Graph

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(Port(name, node.dtype, node.shape) for name, node in self.graph.inputs.items() if name != KEY)

    @property
    def output_shapes(self) -> Mapping[str, Shape]:
        return {name: node.shape for name, node in self.graph.outputs.items()}

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        """A range may shrink, but not grow: the graph was simplified for it."""
        values: dict[Symbol, Extent] = {}
        for symbol, (name, axis) in dimensions_of(self.graph).items():
            extent = shapes[name][axis]
            steps = values[symbol] = extent // symbol.step
            fits = extent % symbol.step == symbol.offset and symbol.low <= low(steps) and high(steps) <= symbol.high
            require(fits, f"saved IR serves {symbol.name} only in {format_range(symbol.extents)}: {_EMIT_AGAIN}")
        graph = bind(self.graph, {symbol: steps for symbol, steps in values.items() if steps != symbol.size})
        for name, shape in shapes.items():
            saved, bound = self.graph.inputs[name].shape, graph.inputs[name].shape
            fits = all(n in pair for n, *pair in zip(shape, saved, bound, strict=True))
            advice = _EMIT_AGAIN if values else f"use --batch, or {_EMIT_AGAIN}"
            require(fits, f"saved IR fixes input {name!r} at {format_shape(bound)}: {advice}")
        return graph


def _cut(graph: Graph, names: Sequence[str]) -> Graph:
    """With only these outputs, and its state. Every measure stays, as other nodes may rest on its range."""
    known = [name for name in graph.outputs if name not in graph.state]
    for name in names:
        require(name in known, f"there is no output {name!r}: saved IR names only {known}")
    inputs = {name: node for name, node in graph.inputs.items() if name != KEY}
    state = {output: input for output, input in graph.state.items() if output != KEY}
    outputs = {name: graph.outputs[name] for name in (*names, *state)}
    return random.with_key(replace(graph, inputs=inputs, outputs=outputs, state=state))


def open_model(path: Path, request: Request) -> SavedModel:
    file, weights = _files(path)
    require_size("its graph holds", file.stat().st_size, LARGEST_SAVED_IR)
    if weights.is_symlink():
        with blame(WEIGHTS_FILE):
            sidecar(weights.with_name(file.name), WEIGHTS_FILE)
    graph = load_graph(file, weights)
    for bound in (symbol.high for symbol in graph.measures if symbol.flag):
        require(request.bound in (None, bound), f"saved IR fixes --bound at {bound}: {_EMIT_AGAIN}")
    return SavedModel(_cut(graph, request.outputs) if request.outputs else graph)
