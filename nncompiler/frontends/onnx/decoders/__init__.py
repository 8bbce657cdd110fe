"""With `--context`, a decoder that optimum or onnxruntime-genai exported becomes a language model like any other."""

from .ports import read_decoder

__all__ = ["read_decoder"]
