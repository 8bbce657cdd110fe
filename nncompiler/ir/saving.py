"""Saved IR: graph.json for the structure and weights.safetensors for the constants. docs/bundle.md has the format."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import safetensors
import safetensors.numpy

from .errors import CompileError, blame, require
from .graph import Graph, Node, Op
from .ops import PRIMITIVES, Constant, Input
from .types import Array
from .verifier import verify

FORMAT = "nncompiler-ir"
FORMAT_VERSION = 1
GRAPH_FILE, WEIGHTS_FILE = "graph.json", "weights.safetensors"
PENDING = ".nncompile-pending"  # Holds the files of a compile until they move into place. The runners know it too.
_OPS = {op.__name__: op for op in PRIMITIVES}


def save_graph(graph: Graph, directory: Path) -> None:
    number = {node: position for position, node in enumerate(graph.nodes)}
    weights: dict[str, Array] = {}
    entries = []
    for node in graph.nodes:
        if isinstance(node.op, Constant):
            weights[str(number[node])] = np.asarray(node.op.value, order="C")
        entry = {
            "op": type(node.op).__name__,
            "inputs": [number[operand] for operand in node.inputs],
            "attributes": {} if isinstance(node.op, Constant) else _encode(node.op),
            "type": _encode(node.type),
            "layers": graph.layers_of([node]),
        }
        entries.append(json.dumps(entry))
    outputs = [
        {"name": name, "node": number[node]} | ({"open_axes": axes} if (axes := graph.open_axes.get(name)) else {})
        for name, node in graph.outputs.items()
    ]
    header = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, "outputs": outputs})
    nodes = ",\n".join(entries)  # One to a line.
    (directory / GRAPH_FILE).write_text(f'{header[:-1]}, "nodes": [\n{nodes}\n]}}\n', encoding="utf-8", newline="\n")
    (directory / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(weights))


def load_graph(path: Path, weights: Path | None = None) -> Graph:
    """Read a graph file and its weights, which by default lie beside it."""
    with blame(repr(str(path))):
        try:
            saved = json.loads(path.read_bytes())
            require(saved["format"] == FORMAT, "it is not saved IR")
            version = saved["format_version"]
            require(
                version == FORMAT_VERSION, f"it has format version {version!r}; this release reads {FORMAT_VERSION}"
            )
            graph = _rebuild(saved, safetensors.numpy.load_file(weights or path.with_name(WEIGHTS_FILE)))
        except (OSError, safetensors.SafetensorError) as error:
            raise CompileError(f"cannot read it or its {WEIGHTS_FILE}: {error}") from None
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise CompileError(f"it is damaged ({type(error).__name__}: {error})") from None
        verify(graph)
    return graph


def _rebuild(saved: dict[str, Any], weights: dict[str, Array]) -> Graph:
    nodes: dict[int, Node] = {}
    layers = {}
    for number, entry in enumerate(saved["nodes"]):
        with blame(f"node {number}"):
            require(entry["op"] in _OPS, f"unknown op {entry['op']!r}")
            require(all(operand in nodes for operand in entry["inputs"]), "an input is not an earlier node")
            kind = _OPS[entry["op"]]
            require(kind is not Constant or str(number) in weights, f"its value is not in {WEIGHTS_FILE}")
            op: Op = Constant(weights[str(number)]) if kind is Constant else _decode(kind, entry["attributes"])
            node = nodes[number] = op(*(nodes[operand] for operand in entry["inputs"]))
            require(_encode(node.type) == entry["type"], f"it is {node.type}, which is not the type recorded for it")
            layers[node] = _decode(tuple[str, ...], entry["layers"])
    inputs = {node.op.name: node for node in nodes.values() if isinstance(node.op, Input)}
    outputs = {_decode(str, entry["name"]): nodes[entry["node"]] for entry in saved["outputs"]}
    open_axes = {y["name"]: _decode(tuple[int, ...], y["open_axes"]) for y in saved["outputs"] if "open_axes" in y}
    return Graph(inputs, outputs, layers, open_axes)


def _encode(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: _encode(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    return value.name if isinstance(value, np.dtype) else value.item() if isinstance(value, np.generic) else value


def _decode(kind: Any, value: Any) -> Any:
    """The inverse of `_encode`, guided by annotations."""
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _decode(hints[name], item) for name, item in dict(value).items()})
    if get_origin(kind) is UnionType:
        return None if value is None else _decode(get_args(kind)[0], value)
    if get_origin(kind) is tuple:
        return tuple(_decode(get_args(kind)[0], item) for item in value)
    if kind in (bool, int, str):
        require(type(value) is kind, f"expected {kind.__name__}, found {value!r}")
        return value
    return np.dtype(str(value)) if get_origin(kind) is np.dtype else kind(value)
