"""Every ONNX operator by itself, timed beside onnxruntime."""
