"""One compile, from a model file to a folder."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..bundle import BundleWriter
from ..bundle.directory import staged
from ..frontends import open_model
from ..frontends.source import Source
from ..ir import require
from ..ir.saving import save_graph
from ..schedule.plan import Plan
from ..targets import Target, find_target, shipped_targets, split_spec
from . import pipeline
from .check.trials import own_trials
from .micro_batches import micro_batch
from .options import Options
from .shapes import families
from .specialise import Variant, declared_ports, specialise


@dataclass
class Outcome:
    """What a compile produced, for the summary."""

    variants: Sequence[Variant]
    target: Target | None = None
    plans: list[Plan] = field(default_factory=list)
    manifest: dict[str, Any] = field(default_factory=dict)
    checked_on: str | None = None
    largest_error: float = 0.0


def compile_model(model: Path, directory: Path, options: Options) -> Outcome:
    return _compile(open_source(model, options), directory, options)


def compile_module(model: object, examples: object, directory: Path, options: Options) -> Outcome:
    """A PyTorch module or exported program. The examples give whichever open sizes the options do not."""
    require("torch" in sys.modules, f"a model must be a path or an nn.Module, not {type(model).__name__}")
    require(not options.weights and not options.random_weights, "a PyTorch model has its weights with it")
    from ..frontends.pytorch.modules import open_object

    source, shapes = open_object(model, examples, options.outputs)
    return _compile(source, directory, options if options.shape else replace(options, shape=shapes))


def _compile(source: Source, directory: Path, options: Options) -> Outcome:
    variants = [v for family in families(source.inputs, options) for v in specialise(source, family, options)]
    if options.emit == "ir":
        return _write_ir(variants, directory)
    return write_bundle(source, variants, directory, options)


def open_source(model: Path, options: Options) -> Source:
    return open_model(model, outputs=options.outputs, weights=options.weights, random_weights=options.random_weights)


def _write_ir(variants: list[Variant], directory: Path) -> Outcome:
    """One graph stands for every batch size that it can be re-batched to."""

    def without_batch(variant: Variant) -> tuple[object, ...]:
        return tuple(node.shape[name in variant.batched_inputs :] for name, node in variant.graph.inputs.items())

    require(len(set(map(without_batch, variants))) == 1, "--emit ir writes one graph: give --batch and --dim one size")
    with staged(directory) as staging:
        save_graph(variants[0].graph, staging)
    return Outcome(variants[:1])


def write_bundle(source: Source, variants: Sequence[Variant], directory: Path, options: Options) -> Outcome:
    """A bundle that fails its check never replaces the one in `directory`."""
    target = find_target(options.target, options.device)
    has_format = target.has_half or options.precision != "fp16"
    require(has_format, f"target {target.name!r} cannot store float16: compile with --precision fp32")
    variants = micro_batch(variants, target) if options.fuse else variants
    own = own_trials(options.check_inputs, variants) if options.check_inputs else ()
    plans = pipeline.lower_all([variant.graph for variant in variants], target, options)
    if limit := _largest_buffer(target, options):
        _require_buffers_fit(plans, limit, target)
    with staged(directory) as staging:
        with BundleWriter(staging, target, options) as writer:
            for plan, variant in zip(plans, variants, strict=True):
                writer.add(plan, variant.batched_inputs, variant.batched_outputs)
            manifest = writer.finish(*declared_ports(source, variants, options))
        if target.memory:
            _require_memory_fits(plans, sum(manifest["weights"]["segments"]), target)
        outcome = Outcome(variants, target, plans, manifest)
        if options.check:
            from .check.bundles import check_bundle  # Loads OpenCL.

            imported = [variant.imported for variant in variants if variant.imported]
            outcome.checked_on, outcome.largest_error = check_bundle(staging, plans, imported, own, options)
    return outcome


def _largest_buffer(target: Target, options: Options) -> int | None:
    """A shipped target of no stated memory stands for many devices, and the runner holds each to its own limit."""
    name, changes = split_spec(options.target)
    if "max_allocation" in changes:
        return target.max_allocation
    if not target.memory and (name in shipped_targets() or target in shipped_targets().values()):
        return None
    if name == "auto" and target.name not in shipped_targets():
        from ..runtime import devices  # Loads OpenCL.

        return devices.select_device(options.device).max_mem_alloc_size
    return target.max_allocation


def _require_buffers_fit(plans: Sequence[Plan], limit: int, target: Target) -> None:
    for plan in plans:
        for step in plan.steps:
            size = max((buffer.type.nbytes for launch in step.launches for buffer in launch.buffers), default=0)
            require(
                size <= limit,
                f"{plan.graph.describe(step.group.anchor or step.group.root)} needs a buffer of {size:,} bytes, and "
                f"{target.name} allows {limit:,}: compile for a smaller --batch or --shape, or for another device",
            )


def _require_memory_fits(plans: Sequence[Plan], weights: int, target: Target) -> None:
    """Only the plans that run take memory, so each is counted alone."""
    for plan in plans:
        ports = (*plan.graph.inputs.values(), *plan.graph.outputs.values())
        tensors = sum(plan.arenas) + sum(node.type.nbytes for node in ports)
        advice = "a smaller --batch or --shape, or for another device" if weights < target.memory else "another device"
        require(
            weights + tensors <= target.memory,
            f"the model needs {weights + tensors:,} bytes ({weights:,} for weights and {tensors:,} for tensors), and "
            f"{target.name} has {target.memory:,}: compile for {advice}",
        )
