"""graph.nnir: one record on each line, with fields separated by bars."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...ir import TensorType, blame, require
from ..common.limits import require_node_count
from ..common.lowering import Layer, convert
from ..common.network import check_shape

_DTYPES = {
    "F016": "f2",
    "F032": "f4",
    "F064": "f8",
    "I016": "i2",
    "I032": "i4",
    "I064": "i8",
    "U008": "u1",
    "U016": "u2",
}
_ROLES = ("input", "output", "initializer", "local")


@dataclass
class Listing:
    """The tensors of each role, and the nodes in order."""

    tensors: dict[str, dict[str, TensorType]] = field(default_factory=lambda: {role: {} for role in _ROLES})
    nodes: list[Layer] = field(default_factory=list)


def _split(text: str, separator: str) -> list[str]:
    return [item for item in map(str.strip, text.split(separator)) if item]


def _item(text: str) -> int | float | str:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _value(text: str) -> Any:
    items = list(map(_item, _split(text, ",")))
    return items[0] if len(items) == 1 else items


def _tensor(fields: Sequence[str]) -> tuple[str, TensorType]:
    parts = [part.strip() for part in fields[0].split(";")] if len(fields) == 1 else []
    require(len(parts) in (3, 4), "expected a tensor as name;type;dims;layout")
    name, dtype, dims = parts[:3]
    require(dtype in _DTYPES, f"type {dtype!r} is not one of {', '.join(_DTYPES)}")
    with blame(f"the dims of {name!r}"):
        shape = tuple(convert(_value(dims), Sequence[int]))
        check_shape(shape)
    return name, TensorType(np.dtype(_DTYPES[dtype]), shape)


def _node(fields: Sequence[str]) -> Layer:
    require(len(fields) == 4, "expected a node as node|type|inputs|outputs|attributes")
    kind, inputs, outputs = fields[0].strip(), _split(fields[1], ","), _split(fields[2], ",")
    require(outputs, "the node has no outputs")
    attributes = {}
    for setting in _split(fields[3], ";"):
        name, equals, value = map(str.strip, setting.partition("="))
        require(equals, f"expected an attribute as name=value, not {setting!r}")
        attributes[name] = _value(value)
    return Layer(outputs[0], kind, tuple(inputs), tuple(outputs), attributes)


def parse(text: str) -> Listing:
    listing = Listing()
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        record, *fields = line.strip().split("|")
        with blame(f"line {number}"):
            if record == "node":
                listing.nodes.append(_node(fields))
                require_node_count(len(listing.nodes))
            else:
                require(record in _ROLES, f"expected node, {', '.join(_ROLES)} before the first bar")
                name, type = _tensor(fields)
                earlier = listing.tensors[record].setdefault(name, type)
                require(earlier == type or record == "local", f"{record} {name!r} is declared twice")
    return listing
