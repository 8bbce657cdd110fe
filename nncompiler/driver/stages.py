"""The one list of stages, from a model's file to a checked bundle.

Each stage takes what the one before it gave, and the few settings that it needs. None calls back into an earlier one.
"""

from collections.abc import Callable, Generator, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, cast

from ..bundle.c import check_name
from ..codegen.bodies import print_bodies
from ..codegen.kernels import print_kernels
from ..exporters import nnef
from ..frontends import open_model
from ..ir import Graph, Precision, require
from ..ir.verifier import verify
from ..passes.broadcasts import sink_broadcasts
from ..passes.canonical import canonicalise, fold_constants
from ..passes.compression import Compressor
from ..passes.deepening import deepen_images
from ..passes.encoded import share_codes
from ..passes.fusions import FUSIONS, fuse
from ..passes.fusions.attention import widen_weights
from ..passes.joins import concat_in_place
from ..passes.legalise import separate_outputs, split_reductions
from ..passes.merge import merge_layers
from ..passes.narrowing import narrow_integers
from ..passes.processing import Processing
from ..passes.quantised import compute_in_integers
from ..passes.quantised.siblings import merge_integer_siblings
from ..passes.sensitivity import round_correctly
from ..passes.sharing import share_equal_nodes
from ..passes.shuffles import form_rolls, shuffle_before_norms
from ..passes.siblings import merge_siblings
from ..passes.splitting import split_before_norms
from ..passes.state import state_in_place
from ..passes.trimming import trim_to_slices
from ..passes.widening import widen_hidden_layers
from ..schedule.algorithms import product_seconds
from ..schedule.chains import form_chains
from ..schedule.gating import form_gates
from ..schedule.limits import check_buffers, check_memory, fit_launches
from ..schedule.lowering import choose_algorithms, form_groups, form_pairs, form_rows, lower
from ..schedule.placement import place_tensors
from ..schedule.prologues import form_prologues
from ..schedule.rounding import halve_caches
from ..schedule.serial import enough_lines
from ..schedule.weights import WeightFile
from ..targets import Form, Target, find_target, forms_of, largest_buffer
from .check.trials import read_trials
from .compilation import Compilation
from .constants import set_inputs
from .dump import dumped
from .forms import Shared, add_checks, describe_bundle, start_form, uses_extras
from .known_products import choose_telling_algorithms, note_unit_uses
from .language import add_samplers, chain_steps, check_cache, default_precision, language_of, specialise_decoder
from .micro_batches import micro_batch
from .options import Options
from .output import Output, describe_form, write_bundle, write_ir, write_nnef
from .regimes import split_decoder, split_ranges
from .specialise import specialise
from .tuning import Tuning, form_on_device, search, tune


class Stage(NamedTuple):
    name: str
    run: Callable[[Any], Any]

    def __call__(self, value: Any) -> Any:
        return dumped(self.name, self.run(value))


def stage(function: Callable[..., Any], /, **settings: Any) -> Stage:
    return Stage(function.__name__, partial(function, **settings))


def each(function: Callable[..., Any], /, **settings: Any) -> Stage:
    """A stage that takes the plans one at a time."""
    name = settings.get("rule", function).__name__
    return Stage(name, lambda unit: replace(unit, plans=[function(plan, **settings) for plan in unit.plans]))


def simplify(graph: Graph, *, fuse: bool) -> Graph:
    """The passes that hold for every batch size and target. They run before re-batching, so plans share weights."""
    passes = (merge_layers, trim_to_slices, merge_siblings, merge_integer_siblings) if fuse else (canonicalise,)
    return reduce(lambda graph, rewrite: stage(rewrite)(graph), (compute_in_integers, *passes, share_codes), graph)


def stages(options: Options, output: Output) -> Generator[Stage, Any, None]:
    """They are made as they are reached, so that nothing looks for a device, or makes a folder, sooner than it must.

    Each `yield` is sent what its stage gave, or None if that stage was skipped and its value is not at hand.
    """
    # Import: a file becomes a graph for each set of input shapes.
    compressor = Compressor(options.quantize) if options.quantize else None
    source = yield stage(
        open_model,
        outputs=options.outputs,
        weights=options.weights,
        random_weights=options.random_weights,
        bound=options.bound,
        context=options.context,
        encode=compressor.matrix if compressor else None,
    )
    language = None if source is None else language_of(source, options)
    if options.constants:
        yield stage(set_inputs, constants=options.constants)
    importing = stage(
        specialise,
        shapes=options.shapes,
        state=options.state,
        processing=Processing(options.image, options.mean, options.scale, options.argmax),
        simplify=partial(nnef.simplify if options.emit == "nnef" else simplify, fuse=options.fuse),
        compressor=compressor,
        keeps_imported=options.check,
    )
    if language:
        importing = importing._replace(run=partial(specialise_decoder, language=language, specialise=importing.run))
    unit = yield importing
    if options.emit == "ir":
        yield stage(write_ir, output=output)
        return
    if options.emit == "nnef":
        yield stage(write_nnef, output=output, name=options.name, batches=options.batch)
        return

    target = find_target(options.target, options.device)
    precision = options.precision or default_precision(unit.language, target)
    has_storage = target.has_half or precision is not Precision.FP16
    require(has_storage, f"target {target.name!r} cannot store float16: compile with --precision fp32 or bf16")
    check_name(options.name)
    limit = largest_buffer(target, options.target, options.device)
    if options.prebuild:
        from ..runtime.devices import select_device  # Loads OpenCL.

        select_device(options.device)  # If there is none, that is said before the work.
    back_end = partial(_back_end, options, bool(unit.language), precision, limit)
    every_form, tunings = partial(_forms, unit, target, back_end), dict[str, Tuning]()
    if options.tune:
        form, *others = forms_of(target)
        if others:
            name = form_on_device(lambda shared: _through(every_form({}, shared), unit), options.device)
            form = next((other for other in others if other.name == name), form)
        tuning = Tuning.on_device(form.target, options.device)
        searched = yield stage(search, tuning=tuning, options=options, precision=precision, back_end=back_end)
        tunings[form.name] = tuning.taking(searched.decisions)
    yield from every_form(tunings, Shared(lambda: output.weights))

    if options.prebuild:
        from .prebuilding import prebuild

        yield stage(prebuild, output=output, device=options.device)
    yield stage(write_bundle, output=output, name=options.name, embed=options.embed)
    if options.check:
        from .check.bundles import check_bundle  # Loads OpenCL.
        from .check.samplers import check_samplers

        yield stage(check_bundle, directory=output.folder, precision=precision, device=options.device)
        if unit.language:
            yield stage(check_samplers, directory=output.folder, device=options.device)


def _forms(
    unit: Compilation,
    target: Target,
    back_end: Callable[[Tuning, Shared], Generator[Stage, Any, None]],
    tunings: Mapping[str, Tuning],
    shared: Shared,
) -> Generator[Stage, Any, None]:
    """Take the same graphs through the back end for each form, and make one bundle of the results."""

    def compile_check(check: Compilation, target: Target, precision: Precision, weights: WeightFile) -> Compilation:
        own = _back_end(Options(), False, precision, None, Tuning(target, is_for_check=True), shared, weights)
        return cast(Compilation, _through(own, check))

    done: list[tuple[Form, Compilation]] = []
    for form in forms_of(target):
        if any(earlier.name == form.backs_up and not uses_extras(result) for earlier, result in done):
            continue
        yield stage(start_form, specialised=unit)
        yield from back_end(tunings.get(form.name) or Tuning(form.target), shared)
        result = yield stage(add_checks, target=form.target, compile=compile_check, shared=shared)
        done.append((form, result))
    yield stage(describe_bundle, forms=done, target=target)


def _back_end(
    options: Options,
    is_language: bool,
    precision: Precision,
    limit: int | None,
    tuning: Tuning,
    shared: Shared,
    weights: WeightFile | None = None,
) -> Generator[Stage, Any, None]:
    """From graphs to one form, in memory. The tuner runs these again for each plan that it tries, with no device."""
    target, conv = tuning.scheduled_target(), options.conv
    if options.fuse:
        yield stage(micro_batch, target=target, decisions=tuning.decisions)
    yield stage(split_decoder) if is_language else stage(split_ranges, target=target)
    if options.check_inputs:
        yield stage(read_trials, path=options.check_inputs)
    if is_language:
        yield stage(add_samplers)

    # Passes: graph to graph.
    yield each(fold_constants)
    if not target.has_long:
        yield each(narrow_integers)
    if options.fuse and target.matrix_unit:
        yield each(deepen_images)
        yield each(widen_hidden_layers)
    if options.fuse:
        yield each(sink_broadcasts)
        yield each(share_equal_nodes)
        yield each(form_rolls)
        yield each(shuffle_before_norms)
        pays = partial(tuning.fuses, target=target, conv=conv, precision=precision)
        yield from (each(fuse, rule=rule, accepts=pays) for rule in FUSIONS)
    if options.fuse and target.matrix_unit:
        yield each(split_before_norms, seconds=partial(product_seconds, target=target, precision=precision))
    yield each(widen_weights, has_tensor_cores=bool(target.matrix_unit))
    yield each(round_correctly)
    yield each(split_reductions, enough_lines=enough_lines(target))
    yield Stage("state_in_place", lambda unit: replace(unit, plans=state_in_place(unit.plans)))
    if is_language:
        yield stage(check_cache)
    yield each(concat_in_place, fuse=options.fuse)
    yield each(separate_outputs)
    yield each(verify)

    # Schedule: a graph becomes launches.
    yield Stage("halve_caches", lambda unit: replace(unit, plans=halve_caches(unit.plans, precision)))
    yield each(form_groups, target=target, precision=precision, fuse=options.fuse)
    if options.fuse and conv == "auto":
        yield each(form_pairs, target=target, overrule=tuning.joins if tuning.own else None)
    if tuning.is_for_check:
        yield each(choose_telling_algorithms, target=target)
    else:
        yield each(choose_algorithms, target=target, conv=conv)
    if tuning.own:
        yield stage(tune, tuning=tuning, conv=conv)
    if target.matrix_unit and not target.matrix_unit.is_proven:
        yield stage(note_unit_uses, target=target)
    if options.fuse:
        yield Stage("form_gates", lambda unit: replace(unit, plans=form_gates(unit.plans, target)))
        yield each(form_rows, target=target)
        yield each(form_prologues, target=target)
    yield each(lower, target=target)
    yield each(print_bodies, target=target)

    # Schedule again, now that each launch's buffers and local memory are known: slices, addresses and chains.
    yield each(fit_launches, target=target)
    if limit:
        yield each(check_buffers, target=target, limit=limit)
    weights = weights or shared.weights(target)
    yield each(place_tensors, target=target, weights=weights)
    if options.fuse:
        yield each(chain_steps if is_language else form_chains, target=target, weights=weights)
    if target.memory:
        yield each(check_memory, target=target, weights=weights)
    yield each(print_kernels, target=target)

    # Bundle: text becomes files.
    yield stage(describe_form, target=target, precision=precision, weights=weights, numbers=shared.numbers)


def run(value: Any, options: Options, output: Output, *, after: str = "", until: str = "") -> Any:
    """Take `value`, which the stage called `after` would have given, through those up to and including `until`."""
    return _through(stages(options, output), value, after, until)


def _through(remaining: Generator[Stage, Any, None], value: Any, after: str = "", until: str = "") -> Any:
    given = None
    while True:
        try:
            current = remaining.send(given)
        except StopIteration:
            return value
        if after:
            after, given = ("", value) if current.name == after else (after, None)
            continue
        value = given = current(value)
        if current.name == until:
            return value
