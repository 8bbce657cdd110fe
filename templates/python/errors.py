"""Errors."""


class RunnerError(Exception):
    """A model cannot be loaded or run. The message says what to do."""


class BundleError(RunnerError):
    """The bundle's files are missing, damaged or too new."""


class DeviceError(RunnerError):
    """There is no such device, or it cannot run the bundle."""


class InputError(RunnerError, ValueError):
    """The inputs do not have the names, types or shapes that the model takes."""
