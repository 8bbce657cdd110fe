"""Modules, which are exported for each batch size that is asked of them, and once with the batch left open."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from ...ir import Graph, Op, Port, Shape, require
from ...ir.ops import Constant, View
from ..source import Source
from .exported import Exported, open_program, refusing
from .guards import require_fixed


class ModuleSource:
    """The batch is the first axis of the first example, and of every other that agrees with it."""

    def __init__(self, module: Any, examples: Any, wanted: Sequence[str] | None) -> None:
        self._module, self._wanted = module, wanted
        self._keywords = dict(examples) if isinstance(examples, Mapping) else {}
        self._positional = () if self._keywords else examples if isinstance(examples, tuple | list) else (examples,)
        given = [*self._positional, *self._keywords.values()]
        self._batch = next((len(x) for x in given if isinstance(x, torch.Tensor) and x.ndim), 0)
        self._exports = {self._batch: self._export(self._batch)}
        ports = self._exports[self._batch].inputs
        shapes = {port.name: cast(Shape, port.shape) for port in ports}
        self.example_shapes = {name: shape for name, shape in shapes.items() if shape[:1] == (self._batch,)}
        self.inputs = tuple(map(self._with_open_batch, ports))
        self.output_shapes: Mapping[str, Shape] = {}

    def _with_open_batch(self, port: Port) -> Port:
        shape = self.example_shapes.get(port.name)
        return replace(port, shape=("batch", *shape[1:])) if shape else port

    def build(self, shapes: Mapping[str, Shape]) -> Graph:
        require_fixed(shapes)
        batch = next((shapes[name][0] for name in self.example_shapes), self._batch)
        if batch not in self._exports:
            self._exports[batch] = self._export(batch)
        return self._exports[batch].build(shapes)

    def build_for_any_batch(self, shapes: Mapping[str, Shape], batch: int) -> Graph:
        """PyTorch traces an open batch as if it could never be 1, so that size is traced apart."""
        single = {**shapes, **{name: (1, *shapes[name][1:]) for name in self.example_shapes}}
        require(_work(self._open.build(single)) == _work(self.build(single)), "it treats a batch of one differently")
        return self._open.build_for_any_batch(shapes, batch)

    @cached_property
    def _open(self) -> Exported:
        return self._export(max(self._batch, 2), is_open=True)

    def _export(self, batch: int, *, is_open: bool = False) -> Exported:
        sizes = ShapesCollection()

        def resized(x: Any) -> Any:
            if isinstance(x, torch.Tensor) and x.shape[:1] == (self._batch,):
                x = x.detach()[torch.arange(batch) % self._batch]
                sizes[x] = {0: Dim.DYNAMIC if is_open else Dim.STATIC}
            return x

        positional, keywords = tuple(map(resized, self._positional)), {k: resized(x) for k, x in self._keywords.items()}
        with refusing("torch.export cannot trace the module"):
            program = torch.export.export(self._module, positional, keywords, dynamic_shapes=sizes if is_open else None)
        return open_program(program, self._wanted)


def _work(graph: Graph) -> tuple[list[Op], list[object]]:
    """What a graph computes, but for views and ranks: PyTorch spells those differently where an extent is 1."""
    ops = (node.op for node in graph.nodes if not isinstance(node.op, View))
    flat = [Constant(op.value.reshape(-1)) if isinstance(op, Constant) else op for op in ops]
    return flat, [node.type for node in graph.outputs.values()]


def open_object(model: Any, examples: Any, wanted: Sequence[str] | None) -> tuple[Source, dict[str, Shape]]:
    """A module or a program that is in memory, and the shapes of those example inputs that have the batch."""
    if isinstance(model, ExportedProgram):
        require(examples is None, "an exported program takes no example_inputs")
        return open_program(model, wanted), {}
    require(isinstance(model, torch.nn.Module), f"a model must be a path or an nn.Module, not {type(model).__name__}")
    require(examples is not None, "an nn.Module needs example_inputs")
    source = ModuleSource(model, examples, wanted)
    return source, source.example_shapes
