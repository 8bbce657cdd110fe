"""A model's hyperparameters, as config.json or a GGUF file's header has them."""

import json
import math
import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ...ir import CompileError, blame, require
from ..common.files import reading, require_content
from ..common.lowering import convert

_REQUIRED: Any = object()


class Settings:
    """Values that are checked as they are read. A null is the same as no value."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._prefix, self._read = prefix, set[str]()

    def get(self, key: str, annotation: Any, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        require(key in self.values or default is not _REQUIRED, f"{self._prefix + key!r} is missing")
        with blame(repr(self._prefix + key)):
            return convert(self.values[key], annotation) if key in self.values else default

    def count(self, key: str, default: int = _REQUIRED, *, least: int = 1) -> int:
        value: int = self.get(key, int, default)
        require(value >= least, f"{self._prefix + key!r} must be at least {least}, not {value}")
        return value

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        value: float = self.get(key, float, default)
        require(0 < value < math.inf, f"{self._prefix + key!r} must be positive, not {value}")
        return value

    def accept_only(self, neutral: Mapping[str, Any]) -> None:
        """Refuse each of these keys, unless it has the value at which it changes nothing."""
        for key, harmless in neutral.items():
            value = self.get(key, Any, harmless)
            require(value == harmless, f"{self._prefix + key!r} = {reprlib.repr(value)} is not supported")

    def refuse_unread(self, ignoring: Iterable[str] = ()) -> None:
        self.accept_only(dict.fromkeys(sorted(self.values.keys() - self._read - set(ignoring))))


def read_object(path: Path) -> dict[str, Any]:
    """Of a JSON file. It is empty if there is no such file, but a link that leads nowhere is refused."""
    if not os.path.lexists(path):
        return {}
    with blame(path.name), reading():
        require_content(path)
        try:
            found = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise CompileError(f"it is not valid JSON: {error}") from None
        require(isinstance(found, dict), "it must hold a JSON object")
    return dict(found)
