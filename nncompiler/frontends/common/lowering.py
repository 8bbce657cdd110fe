"""Bind a layer to the function that lowers it.

A lowering is a plain function. It gets a layer's inputs by position and its attributes by keyword, and its signature
is the layer's schema: annotations give the attributes' types, and defaults their defaults. An attribute that it does
not name is refused. Two keywords are not attributes: `weights` fetches the layer's own parameters, and `results` is
the number of outputs that the layer has.
"""

import inspect
import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, Literal, TypeAlias, Union, get_args, get_origin

from ...ir import CompileError, Node, Shape, blame, require

Lowering: TypeAlias = Callable[..., Node | Sequence[Node]]
Table: TypeAlias = Mapping[str, Lowering]
Weights: TypeAlias = Callable[[Sequence[Shape]], list[Node]]  # From the shapes that a layer needs to their values.

_SUPPLIED = ("weights", "results")
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "an object"}

log = logging.getLogger("nncompiler")
signature_of = cache(inspect.signature)


@dataclass(frozen=True)
class Layer:
    """One step of a network, as its file states it. An output may take over the name of an earlier tensor."""

    name: str
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    weights: Weights | None = None

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.kind})"


def convert(value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. A whole float serves as an integer, and one item as a list of one."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):  # Optional, and evidently given.
        return convert(value, next(argument for argument in arguments if argument is not NoneType))
    if origin is Sequence:
        return [convert(item, arguments[0]) for item in (value if isinstance(value, list) else [value])]
    annotation = dict if origin is dict else annotation
    if origin is Literal:
        require(value in arguments, f"it must be one of {', '.join(map(str, arguments))}, not {reprlib.repr(value)}")
    elif annotation is int and type(value) in (int, float):
        require(abs(value) < 1 << 31 and value == int(value), f"{reprlib.repr(value)} is not a 32-bit whole number")
        return int(value)
    elif annotation is float and type(value) is int:
        require(abs(value) < 1 << 128, f"{reprlib.repr(value)} is too large")
        return float(value)
    elif annotation in _WORDS:
        require(type(value) is annotation, f"it must be {_WORDS[annotation]}, not {reprlib.repr(value)}")
    return value


@cache
def attributes_of(lowering: Lowering) -> dict[str, inspect.Parameter]:
    """A trailing underscore lets a parameter stand for an attribute that is a Python keyword or builtin."""
    keywords = (p for p in signature_of(lowering).parameters.values() if p.kind is p.KEYWORD_ONLY)
    return {parameter.name.removesuffix("_"): parameter for parameter in keywords if parameter.name not in _SUPPLIED}


def bind(layer: Layer, lowering: Lowering) -> Lowering:
    """The lowering with everything but the layer's inputs filled in."""
    signature, known = signature_of(lowering), attributes_of(lowering)
    supplied = zip(_SUPPLIED, (layer.weights, len(layer.outputs)), strict=True)
    keywords: dict[str, Any] = {name: value for name, value in supplied if name in signature.parameters}
    for name, value in layer.attributes.items():
        with blame(f"attribute {name!r}"):
            require(name in known, "it is not supported")
            keywords[known[name].name] = convert(value, known[name].annotation)
    for name, parameter in known.items():
        require(name in layer.attributes or parameter.default is not parameter.empty, f"attribute {name!r} is missing")
    try:
        signature.bind(*layer.inputs, **keywords)
    except TypeError:
        raise CompileError(f"it cannot take {len(layer.inputs)} input(s)") from None
    return partial(lowering, **keywords)


def filter_and_bias(weights: Weights, shape: Shape, biases: int | None) -> tuple[Node, Node | None]:
    """The parameters of a layer that has a filter and perhaps a bias."""
    filter, *bias = weights([shape] if biases is None else [shape, (biases,)])
    return filter, bias[0] if bias else None
