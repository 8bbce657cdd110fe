"""The frontend for DLPrimitives' JSON networks."""

from .reader import open_model, recognizes
