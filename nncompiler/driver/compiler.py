"""The ways into the list of stages."""

import sys
from dataclasses import replace
from pathlib import Path

from ..ir import require, sizes
from .compilation import Compilation
from .options import Options
from .output import Output
from .stages import run


def compile_model(model: object, directory: Path, options: Options, after: str = "") -> Compilation:
    """`model` is a path, or else what the stage called `after` gives."""
    with Output(directory) as output:
        output.callback(sizes.forget)
        compiled: Compilation = run(model, options, output, after=after)
    return compiled


def compile_module(model: object, examples: object, directory: Path, options: Options) -> Compilation:
    """A PyTorch module or exported program. The examples give whichever open sizes the options do not."""
    require("torch" in sys.modules, f"a model must be a path or an nn.Module, not {type(model).__name__}")
    require(not options.weights and not options.random_weights, "a PyTorch model has its weights with it")
    from ..frontends.pytorch.modules import open_object

    source, shapes = open_object(model, examples, options.outputs)
    shapes = {name: shape for name, shape in shapes.items() if name not in options.constants}
    return compile_model(source, directory, replace(options, shape=options.shape or shapes), after="open_model")
