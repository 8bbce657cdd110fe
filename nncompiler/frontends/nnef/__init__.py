"""The frontend for Khronos' NNEF."""

from .reader import open_model, recognizes
