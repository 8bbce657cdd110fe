"""The frontend for saved IR."""

from .reader import SavedModel, open_model, recognizes
