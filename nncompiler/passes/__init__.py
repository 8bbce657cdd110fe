"""Transformations and analyses of graphs. `nncompiler.pipeline` lists them in the order in which they run."""
