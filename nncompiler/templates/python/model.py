"""Where stored pickles of a loaded model look for its class."""

from ...runtime.model import Model

__all__ = ["Model"]
