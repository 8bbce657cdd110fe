"""An ahead-of-time compiler from neural networks to OpenCL."""
