"""The attributes of ops, as JSON."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from ..errors import require
from ..sizes import Counter, Size
from .sizes import SizeReader, require_simple


def encode(value: Any, live: Callable[[Size | Counter], object]) -> Any:
    if isinstance(value, Size | Counter):
        return live(value)
    if is_dataclass(value):
        return {field.name: encode(getattr(value, field.name), live) for field in fields(value)}
    if isinstance(value, tuple):
        return [encode(item, live) for item in value]
    return value.name if isinstance(value, np.dtype) else value.item() if isinstance(value, np.generic) else value


def decode(kind: Any, value: Any, sizes: SizeReader | None = None) -> Any:
    """The inverse of `encode`, guided by annotations. With `sizes`, any int may be live."""
    if kind is Counter and sizes:
        return sizes.read_counter(value)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        attributes = {name: decode(hints[name], item, sizes) for name, item in dict(value).items()}
        require_simple(attributes.get("shape", ()))
        return kind(**attributes)
    if get_origin(kind) is UnionType:
        return None if value is None else decode(get_args(kind)[0], value, sizes)
    if get_origin(kind) is tuple:
        return tuple(decode(get_args(kind)[0], item, sizes) for item in value)
    if kind is int and sizes and isinstance(value, dict):
        return sizes.read(value)
    if kind in (bool, int, str):
        require(type(value) is kind, f"expected {kind.__name__}, found {value!r}")
        return value
    return np.dtype(str(value)) if get_origin(kind) is np.dtype else kind(value)
