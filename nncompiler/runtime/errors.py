"""Errors."""

from typing import Any

from .pickling import Reference


class RunnerError(Exception):
    """A model cannot be loaded or run. The message says what to do."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference(type(self)), self.args, vars(self)


class BundleError(RunnerError):
    """The bundle's files are missing, damaged or too new."""


class DeviceError(RunnerError):
    """There is no such device, or it cannot run the bundle."""


class InputError(RunnerError, ValueError):
    """The inputs do not have the names, types or shapes that the model takes."""
