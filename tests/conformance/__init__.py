"""ONNX's own node cases, through `nncompiler.onnx_backend`."""
