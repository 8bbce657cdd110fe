"""The frontend for Caffe models."""

from .reader import open_model, recognizes
