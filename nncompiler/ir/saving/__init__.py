"""Saved IR: graph.json for the structure and weights.safetensors for the constants. docs/bundle.md has the format."""

from .graphs import FORMAT, FORMAT_VERSION, GRAPH_FILE, PENDING, WEIGHTS_FILE, load_graph, save_graph
