"""Pickling references to this runner, for a process that may never have imported it."""

import importlib.util
import operator
import os
import runpy
import sys
import zlib
from collections.abc import Callable
from typing import Any


class _Result:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Reference:
    """A function or class of this runner, which unpickles as itself.

    Pickle would name it by its module. But a bundle's runner.py need not be importable where the pickle is read, and
    its package may be called anything, even `build`. So it is named by the path of its file.
    """

    def __init__(self, target: Callable[..., Any]) -> None:
        self._target = target

    def __call__(self, *arguments: object) -> Any:
        return self._target(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        path, name = os.path.realpath(__file__), self._target.__name__
        if globals().get(name) is not self._target:  # The compiler's copy, or a subclass: both can be imported.
            return operator.getitem, ((self._target,), 0)
        find = _Result(operator.getitem, _Result(runpy.run_path, path), _find.__name__)
        return operator.methodcaller("__call__", path, name), (find,)


def _find(path: str, name: str) -> Any:
    """`name` in the runner at `path`. One that is already imported is used, so that `isinstance` and `except` work."""
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is type(sys) else {}
        if "_find" in names and names.get("__spec__") and os.path.realpath(names["__spec__"].origin) == path:
            return names[name]
    spec = importlib.util.spec_from_file_location(f"nncompiler_bundle_{zlib.crc32(os.fsencode(path)):08x}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, name)
