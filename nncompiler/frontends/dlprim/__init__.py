"""The frontend for DLPrimitives' JSON networks."""

from .reader import open_model, recognizes

__all__ = ["open_model", "recognizes"]
