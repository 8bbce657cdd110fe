"""Where a compile's files go, and the stages that write them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from ..bundle import manifest
from ..bundle.directory import staged
from ..exporters.nnef import save_nnef
from ..ir import Precision, require
from ..ir.saving import save_graph
from ..schedule.weights import WeightFile
from ..targets import Target
from .compilation import Compilation, Variant
from .version import __version__


class Output(ExitStack):
    """A draft that replaces the contents of `directory` if no stage fails, the check included. With none, memory."""

    def __init__(self, directory: Path | None = None) -> None:
        super().__init__()
        self._directory = directory

    @cached_property
    def folder(self) -> Path:
        assert self._directory
        return self.enter_context(staged(self._directory))

    @cached_property
    def weights(self) -> BinaryIO:
        return self.enter_context((self.folder / "weights.bin").open("wb")) if self._directory else io.BytesIO()


def _with_one_graph(unit: Compilation, emit: str) -> Compilation:
    """The first, if the others differ from it only in their batch size."""

    def without_batch(variant: Variant) -> tuple[object, ...]:
        return tuple(node.shape[name in variant.batched_inputs :] for name, node in variant.graph.inputs.items())

    is_one = len(set(map(without_batch, unit.variants))) == 1
    require(is_one, f"--emit {emit} writes one graph: give --batch and --dim one size")
    return unit.with_variants(unit.variants[:1])


def write_ir(unit: Compilation, *, output: Output) -> Compilation:
    """One graph stands for every batch size that it can be re-batched to."""
    unit = _with_one_graph(unit, "ir")
    save_graph(unit.variants[0].graph, output.folder)
    return unit


def write_nnef(unit: Compilation, *, output: Output, name: str, batches: Sequence[int]) -> Compilation:
    require(len(batches) <= 1, "NNEF has fixed shapes: give --batch one size")
    unit = _with_one_graph(unit, "nnef")
    save_nnef(unit.variants[0].graph, output.folder, name)
    return unit


def describe_form(
    unit: Compilation, *, target: Target, precision: Precision, weights: WeightFile, numbers: Iterator[int]
) -> Compilation:
    uses = [(variant.batched_inputs, variant.batched_outputs, variant.when) for variant in unit.variants]
    interface = manifest.Interface(unit.inputs, unit.outputs, uses, unit.language)
    return replace(unit, bundle=manifest.describe(unit.plans, interface, target, precision, weights, numbers))


def write_bundle(unit: Compilation, *, output: Output, name: str, embed: bool) -> Compilation:
    assert unit.bundle
    output.weights.close()
    manifest.write(unit.bundle, output.folder, name, __version__, embed=embed)
    return unit
