"""The backend of `torch.compile(model, backend="nncompiler")`, which PyTorch finds through an entry point.

AOTAutograd traces a forward and a backward graph. Each is compiled when it first runs, for the shapes that it meets, or
for ranges of them. Tensors stay on the CPU as far as PyTorch knows, and only what a forward pass saves for its
backward pass does not.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo import compiled_autograd
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from ..driver.options import Options
from ..frontends.pytorch.decompositions import decompositions, spelling_out_lstm
from ..ir import Precision, require
from .announcing import announce_untraced_code
from .function import Function
from .partitioning import partition
from .ranges import Ranges

_OPTIONS = ("device", "precision", "target")

announce_untraced_code()  # PyTorch imports this when torch.compile names the backend.


def compile_graph(
    module: Any, examples: Sequence[Any], *, options: Mapping[str, str] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    forward = _read_options(options or {}, mode)
    is_half = forward.precision is Precision.FP16
    backward = replace(forward, precision=Precision.TF32) if is_half else forward  # Halves would underflow.
    lone = backward if compiled_autograd.in_compiled_autograd_region else forward  # For a graph traced alone.
    announce_untraced_code()
    visible: list[int] = []
    ranges = Ranges(expects_change=torch._dynamo.config.assume_static_by_default)  # Then it has seen each size vary.

    def split(joint: Any, inputs: Any, *, num_fwd_outputs: int, **rest: Any) -> Any:
        visible.append(num_fwd_outputs)
        return partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **rest)

    def compile_forward(graph: Any, _: Any) -> Any:
        _decline_donations()
        return make_boxed_func(Function(graph, forward, ranges, first_saved=visible[-1]))

    backend = aot_autograd(
        inference_compiler=lambda graph, _: make_boxed_func(Function(graph, lone, ranges)),
        fw_compiler=compile_forward,
        bw_compiler=lambda graph, _: make_boxed_func(_first_order(Function(graph, backward, ranges))),
        partition_fn=split,
        decompositions=decompositions(),
    )
    with spelling_out_lstm(module):
        compiled: Callable[..., Any] = backend(module, examples)
    return compiled


def _read_options(given: Mapping[str, Any], mode: str | None) -> Options:
    require(mode is None, f"nncompiler has no mode {mode!r}: give options")
    for name in given:
        require(name in _OPTIONS, f"unknown option {name!r}: the options are {', '.join(_OPTIONS)}")
    return Options(**given)


def _first_order(backward: Function) -> Callable[..., list[Any]]:
    """Some versions of AOTAutograd drop a second derivative, unless they saved a tensor that needs a gradient."""

    def run(*arguments: Any) -> list[Any]:
        require(not torch.is_grad_enabled(), "second derivatives (create_graph=True) are not supported")
        return backward(*arguments)

    return run


def _decline_donations() -> None:
    """No kernel writes over what is saved. AOTAutograd assumes that one may, and would then refuse `retain_graph`."""
    if metadata := getattr(TracingContext.try_get(), "fw_metadata", None):
        metadata.bw_donated_idxs = []
