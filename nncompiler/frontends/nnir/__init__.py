"""The frontend for AMD's NNIR, the format of MIVisionX's model compiler."""

from .reader import open_model, recognizes
