"""The frontend for Khronos' NNEF."""

from .reader import open_model, recognizes

__all__ = ["open_model", "recognizes"]
