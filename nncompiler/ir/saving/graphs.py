"""Write a graph's two files, and read them back."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ..errors import CompileError, blame, require
from ..graph import Graph, Node, Op
from ..ops import PRIMITIVES, Constant, Decode, Dequantise, Input, IntegerProduct, Quantise
from ..types import Array, TensorType
from ..verifier import verify
from .migration import measure_open_axes
from .sizes import SizeReader, SizeWriter, require_simple
from .values import decode, encode

FORMAT = "nncompiler-ir"
FORMAT_VERSION = 2
GRAPH_FILE, WEIGHTS_FILE = "graph.json", "weights.safetensors"
PENDING = ".nncompile-pending"  # Holds the files of a compile until they move into place. The runners know it too.
_OPS = {op.__name__: op for op in PRIMITIVES}
_QUANTISED = Quantise, Dequantise, IntegerProduct, Decode  # Version 1 has none.


def save_graph(graph: Graph, directory: Path) -> None:
    """In the oldest version that can hold it."""
    number = {node: position for position, node in enumerate(graph.nodes)}
    sizes = SizeWriter({symbol: number[node] for symbol, node in graph.measures.items()})
    weights: dict[str, Array] = {}
    entries = []
    for node in graph.nodes:
        if isinstance(node.op, Constant):
            weights[str(number[node])] = np.asarray(node.op.value, order="C")
        with blame(graph.describe(node)):
            require_simple(node.shape)
            entry = {
                "op": type(node.op).__name__,
                "inputs": [number[operand] for operand in node.inputs],
                "attributes": {} if isinstance(node.op, Constant) else encode(node.op, sizes.write),
                "type": encode(node.type, lambda size: None),
                "layers": graph.layers_of([node]),
            }
        entries.append(entry)
    outputs = [
        {"name": name, "node": number[node]} | ({"feeds": graph.state[name]} if name in graph.state else {})
        for name, node in graph.outputs.items()
    ]
    table = sizes.finish()
    is_quantised = any(isinstance(node.op, _QUANTISED) for node in graph.nodes)
    version = 2 if table or graph.state or is_quantised else 1
    header = json.dumps({"format": FORMAT, "format_version": version, "outputs": outputs})
    lists = (_member("sizes", table) if table else "") + _member("nodes", entries)
    (directory / GRAPH_FILE).write_text(f"{header[:-1]}{lists}}}\n", encoding="utf-8", newline="\n")
    (directory / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(weights))


def _member(name: str, entries: Sequence[object]) -> str:
    """One entry to a line."""
    lines = ",\n".join(map(json.dumps, entries))
    return f', "{name}": [\n{lines}\n]'


def load_graph(path: Path, weights: Path | None = None) -> Graph:
    """Read a graph file and its weights, which by default lie beside it."""
    with blame(repr(str(path))):
        try:
            saved = json.loads(path.read_bytes())
            require(saved["format"] == FORMAT, "it is not saved IR")
            version = saved["format_version"]
            is_known = version in range(1, FORMAT_VERSION + 1)
            require(is_known, f"it has format version {version!r}; this release reads up to {FORMAT_VERSION}")
            graph = _rebuild(saved, safetensors.numpy.load_file(weights or path.with_name(WEIGHTS_FILE)))
        except (OSError, safetensors.SafetensorError) as error:
            raise CompileError(f"cannot read it or its {WEIGHTS_FILE}: {error}") from None
        except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
            raise CompileError(f"it is damaged ({type(error).__name__}: {error})") from None
        return verify(graph)


def _rebuild(saved: dict[str, Any], weights: dict[str, Array]) -> Graph:
    nodes: dict[int, Node] = {}
    layers = {}
    sizes = SizeReader(saved.get("sizes", []), nodes)
    for number, entry in enumerate(saved["nodes"]):
        with blame(f"node {number}"):
            require(entry["op"] in _OPS, f"unknown op {entry['op']!r}")
            require(all(operand in nodes for operand in entry["inputs"]), "an input is not an earlier node")
            kind = _OPS[entry["op"]]
            require(kind is not Constant or str(number) in weights, f"its value is not in {WEIGHTS_FILE}")
            op: Op = Constant(weights[str(number)]) if kind is Constant else decode(kind, entry["attributes"], sizes)
            node = nodes[number] = op(*(nodes[operand] for operand in entry["inputs"]))
            require_simple(node.shape)
            require(_is_recorded(node.type, entry["type"]), f"it is {node.type}, which is not the type recorded for it")
            layers[node] = decode(tuple[str, ...], entry["layers"])
    inputs = {node.op.name: node for node in nodes.values() if isinstance(node.op, Input)}
    outputs = {decode(str, y["name"]): nodes[y["node"]] for y in saved["outputs"]}
    require(len(outputs) == len(saved["outputs"]), "two outputs have the same name")
    state = {y["name"]: decode(str, y["feeds"]) for y in saved["outputs"] if "feeds" in y}
    graph = Graph(inputs, outputs, layers, measures=sizes.finish(), state=state)
    open_axes = {y["name"]: decode(tuple[int, ...], y["open_axes"]) for y in saved["outputs"] if "open_axes" in y}
    return measure_open_axes(graph, open_axes) if open_axes else graph


def _is_recorded(type: TensorType, record: Any) -> bool:
    """A live extent is recorded as null, since how far it simplifies may change from release to release."""
    pairs = zip(type.shape, record["shape"], strict=False)
    fits = all(recorded is None or recorded == extent for extent, recorded in pairs)
    return fits and (record["dtype"], len(record["shape"])) == (type.dtype.name, type.rank)
