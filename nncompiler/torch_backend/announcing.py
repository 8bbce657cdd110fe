"""Warn of the code that dynamo cannot trace. It leaves that to PyTorch without a word, and tells no backend."""

import warnings

from torch._dynamo import callback_handler
from torch._dynamo.utils import counters

_announced: set[str] = set()


def announce_untraced_code() -> None:
    """From now on, or until `torch.compiler.reset`. A frame that is given up whole never reaches a backend."""
    if _announce not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_announce)


def _announce(_: object) -> None:
    for reason in (*counters.get("unimplemented", ()), *counters.get("graph_break", ())):
        if (cause := reason.strip().partition("\n")[0]) not in _announced:
            _announced.add(cause)
            warnings.warn(f"torch.compile leaves code to PyTorch ({cause}): fullgraph=True shows where", stacklevel=1)
