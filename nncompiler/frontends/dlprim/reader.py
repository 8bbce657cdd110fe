"""Read a DLPrimitives network and find its parameters."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...ir import Array, CompileError, DType, Node, Port, Shape, TensorType, blame, require
from ..common.limits import require_node_count
from ..common.lowering import Layer, attributes_of, convert, log
from ..common.network import Network, assemble, check_shape
from ..common.text import opens_with, read_text
from ..common.weights import WeightStore, no_weights_file, require_shape, weights_file
from ..source import Request
from .operators import OPERATORS, VIEWS
from .parameters import element_type, open_parameters
from .syntax import member, parse

_OBJECTS = Sequence[dict[str, Any]]
_WEIGHTS_SUFFIXES = (".dlp", ".h5", ".hdf5")
_NO_EFFECT = {"fwd_algo", "bwd_data_algo", "bwd_filter_algo", "momentum", "use_global_stats", "is_trainable"}


def recognizes(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() in (".json", ".js") or opens_with(path, r"\{", comment="//"))


class _Parameters:
    def __init__(self, model: Path, request: Request) -> None:
        path = None if request.random_weights else weights_file(model, request.weights, _WEIGHTS_SUFFIXES)
        self._model, self._path = model, path
        self._file = None if path is None else open_parameters(path)
        self._store = WeightStore(random=request.random_weights)

    def fetch(self, operator: str, names: Sequence[str], dtype: DType, shapes: Sequence[Shape]) -> list[Node]:
        """A parameter that `names` leaves out is called after its operator and position."""
        given = {position: name for position, name in enumerate(names) if name not in ("", "auto")}
        named = ((given.get(position, f"{operator}.{position}"), shape) for position, shape in enumerate(shapes))
        return [self._get(name, shape, dtype) for name, shape in named]

    def _get(self, name: str, shape: Shape, dtype: DType) -> Node:
        check_shape(shape)
        return self._store.get(name, TensorType(dtype, shape), partial(self._read, name, shape))

    def _read(self, name: str, shape: Shape) -> Array:
        if self._file is None:
            raise no_weights_file(self._model, _WEIGHTS_SUFFIXES[:2])
        stored = self._file.shape(name)
        if stored is None:
            raise CompileError(f"it is missing from {str(self._path)!r}")
        require_shape(stored, shape)
        return self._file.read(name)


def _input(entry: Mapping[str, Any]) -> Port:
    name = member(entry, "name", str, "data")
    with blame(f"input {name!r}"):
        shape = tuple(member(entry, "shape", Sequence[int]))
        check_shape(shape)
        return Port(name, element_type(member(entry, "dtype", str, "float")), shape)


def _is_read(name: str, kind: str, key: str, value: Any) -> bool:
    """DLPrimitives ignores an unknown option, and a number in place of true or false. Its samples have both."""
    parameter = attributes_of(OPERATORS[kind]).get(key)
    if parameter is None:
        if key not in _NO_EFFECT:
            log.warning("layer %r (%s): ignoring the unknown option %r", name, kind, key)
        return False
    is_numeric_flag = parameter.annotation is bool and type(value) is int
    if is_numeric_flag and bool(value) != parameter.default:
        log.warning("layer %r (%s): ignoring %r, as DLPrimitives does unless it is true or false", name, kind, key)
    return not is_numeric_flag


def _layer(entry: Mapping[str, Any], parameters: _Parameters) -> Layer:
    name, kind = member(entry, "name", str), member(entry, "type", str)
    options = dict(member(entry, "options", dict, {}))
    dtype = element_type(convert(options.pop("dtype", "float"), str) if kind == "Parameter" else "float")
    if kind in OPERATORS:
        options = {key: value for key, value in options.items() if _is_read(name, kind, key, value)}
    inputs, outputs = member(entry, "inputs", Sequence[str], ()), member(entry, "outputs", Sequence[str])
    weights = partial(parameters.fetch, name, member(entry, "params", Sequence[str], ()), dtype)
    return Layer(name, kind, tuple(inputs), tuple(outputs), options, weights)


def _outputs(document: Mapping[str, Any]) -> list[str]:
    entries = member(document, "outputs", Sequence[Any])
    with blame("'outputs'"):
        return [member(entry, "name", str) if isinstance(entry, dict) else convert(entry, str) for entry in entries]


def open_model(path: Path, request: Request) -> Network:
    document = parse(read_text(path))
    require("operators" in document, "this JSON has no 'operators', so it is not a DLPrimitives network")
    entries = member(document, "operators", _OBJECTS)
    require_node_count(len(entries))
    parameters, layers = _Parameters(path, request), []
    for number, entry in enumerate(entries, 1):
        with blame(f"operator {number}"):
            layers.append(_layer(entry, parameters))
    return assemble(
        OPERATORS,
        [_input(entry) for entry in member(document, "inputs", _OBJECTS)],
        layers,
        request.outputs or _outputs(document),
        keep_unread_inputs=not request.outputs,
        random_weights=request.random_weights,
        views=VIEWS,
    )
