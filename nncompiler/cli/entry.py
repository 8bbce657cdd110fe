"""Where the commands start. Importing this makes Ctrl-C quiet, before the imports that take most of a short run.

That holds for the processes that a command spawns too, as they import its script again.
"""

import os
import signal
from functools import partial
from importlib import import_module

_INTERRUPTED = 128 + signal.SIGINT


def _quit(*_: object) -> None:
    os._exit(_INTERRUPTED)


def _unwind(*_: object) -> None:
    """A command gets one chance to clean up."""
    signal.signal(signal.SIGINT, _quit)
    raise KeyboardInterrupt


def _start(name: str) -> int:
    command = import_module(f"{__package__}.{name}")
    if not _is_interruptible:
        return int(command.main())
    try:
        signal.signal(signal.SIGINT, _unwind)
        return int(command.main())
    except BaseException:  # A library may turn an interrupt into an error of its own, above all while it is imported.
        if signal.getsignal(signal.SIGINT) is _quit:
            return _INTERRUPTED
        raise
    finally:
        signal.signal(signal.SIGINT, _quit)


_is_interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler  # A background job ignores Ctrl-C.
if _is_interruptible:
    signal.signal(signal.SIGINT, _quit)

nncompile = partial(_start, "nncompile")
nnprofile = partial(_start, "nnprofile")
nnrun = partial(_start, "nnrun")
