"""The frontend for saved IR."""

from .reader import open_model, recognizes
