"""From decisions to text. A launch's template is printed as a body, and bodies are framed as kernels."""
