"""The frontend for Caffe models."""

from .reader import open_model, recognizes

__all__ = ["open_model", "recognizes"]
