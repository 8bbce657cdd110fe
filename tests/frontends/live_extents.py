"""Run a case with some of its dimensions live, over their whole ranges, against an independent implementation."""

import multiprocessing
import zlib
from collections import defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial

import numpy as np
import onnx

from nncompiler import CompileError, InputError
from nncompiler.frontends import open_model
from nncompiler.ir import sizes
from nncompiler.ir.interpreter import interpret
from nncompiler.ir.verifier import verify
from tests.compiled import compile_model, run_bundle
from tests.onnx_models import Case, assert_outputs_close, onnxruntime_for, run_onnxruntime, save


@dataclass(frozen=True)
class Variation:
    """These (input, axis) pairs share one live dimension."""

    case: Case
    axes: tuple[tuple[str, int], ...]

    def __str__(self):
        return " = ".join(f"{name}[{axis}]" for name, axis in self.axes)

    @property
    def usual(self):
        name, axis = self.axes[0]
        return self.case.feeds[name].shape[axis]

    @property
    def extents(self):
        """The ends of the widest range, and some between."""
        return sorted({0, 1, 2, max(self.usual - 1, 0), self.usual, self.usual + 1, 2 * self.usual + 3})

    def shapes(self, extent):
        return {
            name: tuple(extent if (name, axis) in self.axes else n for axis, n in enumerate(x.shape))
            for name, x in self.case.feeds.items()
        }

    def feeds(self, extent):
        """Slices are drawn from the case's own, so values stay as valid as they were."""
        feeds = dict(self.case.feeds)
        for name, axis in self.axes if extent != self.usual else ():
            random = np.random.default_rng([extent, axis, zlib.crc32(name.encode())])
            feeds[name] = feeds[name].take(np.resize(random.permutation(self.usual), extent), axis)
        return feeds

    @cached_property
    def model(self):
        model = onnx.ModelProto.FromString(self.case.model.SerializeToString())
        for value in model.graph.input:
            for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
                if (value.name, axis) in self.axes:
                    dimension.dim_param = "live"
                else:
                    dimension.dim_value = self.case.feeds[value.name].shape[axis]
        return model


def variations(case):
    """Each dimension alone, and with all that are as long: in other inputs, and in its own too."""
    equal = defaultdict(list)
    for name, x in case.feeds.items():
        for axis, extent in enumerate(x.shape):
            equal[extent].append((name, axis))
    equal.pop(0, None)
    groups = [(axis,) for axes in equal.values() for axis in axes]
    for axes in equal.values():
        groups += [tuple(axes), tuple(dict(axes).items()), tuple(dict(reversed(axes)).items())[::-1]]
    return [Variation(case, axes) for axes in dict.fromkeys(groups)]


def interpreted(variation, extents, folder):
    """A function from feeds to outputs, for a range of extents."""
    live = sizes.dimension("live", extents, "--dim live").extent
    graph = open_model(save(variation.model, folder)).build(variation.shapes(live))
    verify(graph)
    return lambda feeds: interpret(graph, feeds)


def compiled(variation, extents, folder, **options):
    bundle = compile_model(variation.model, folder, dim={"live": extents}, **options)
    return lambda feeds: run_bundle(bundle, feeds)


def _result(run, feeds, errors=(CompileError, InputError)):
    try:
        return run(feeds)
    except errors:
        return None


def _agree(actual, expected):
    try:
        assert_outputs_close(actual, expected)
    except AssertionError:
        return False
    return True


@cache
def _worker():
    """onnxruntime crashes on some empty tensors, so it runs in a process of its own."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@lru_cache(1)
def _session(serialized):
    return onnxruntime_for(onnx.ModelProto.FromString(serialized))


def _in_worker(serialized, feeds):
    return _result(lambda feeds: _session(serialized)(feeds), feeds, Exception)


def _reference(variation, feeds):
    """None if it does not take these feeds."""
    if variation.case.reference is not run_onnxruntime:
        return _result(partial(variation.case.reference, variation.model), feeds, Exception)
    if any("LSTM" in x.op_type for x in variation.model.graph.node) and not all(x.size for x in feeds.values()):
        return None  # It leaves the last memory unwritten.
    try:
        return _worker().submit(_in_worker, variation.model.SerializeToString(), feeds).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        assert not all(x.size for x in feeds.values()), "onnxruntime crashed"
        return None


def check(variation, folder, prepare=interpreted, least=0):
    """Raises CompileError if the model is refused, unless that dimension could hardly have another extent anyway.

    The reference decides, except where it departs from the model's fixed shapes, as the docs list. What neither takes
    must be refused too, unless there is nothing to compute.
    """
    extents = [extent for extent in variation.extents if extent >= min(least, variation.usual)]
    source = open_model(save(variation.model, folder))

    def fixed(extent):
        return _result(lambda feeds: interpret(source.build(variation.shapes(extent)), feeds), variation.feeds(extent))

    try:
        run = prepare(variation, range(extents[0], extents[-1] + 1), folder)
    except CompileError:
        if any(fixed(extent) for extent in extents if extent not in (0, 1, variation.usual)):
            raise
        return
    for extent in extents:
        feeds, where = variation.feeds(extent), f"with {variation} = {extent}"
        if (actual := _result(run, feeds)) is None:
            assert not (fixed(extent) and _reference(variation, feeds)), f"it is refused {where}"
        elif not ((expected := _reference(variation, feeds)) and _agree(actual, expected)):
            exact = fixed(extent)
            assert exact or (extent == 0 or not any(y.size for y in actual.values())), f"it is accepted {where}"
            assert _agree(actual, exact or expected or actual), f"it is wrong {where}"
