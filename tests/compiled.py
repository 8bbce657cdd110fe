"""Compile a model, and run it on the default OpenCL device."""

import json

import nncompiler
from nncompiler.check import poison
from tests.onnx_models import save

# The device's own description, and one target for each other form of kernel. Any device runs them all.
TARGETS = ("auto", "nvidia-hopper", "cpu-avx2", "generic")


def compile_model(model, folder, **options):
    """The folder of the bundle."""
    nncompiler.compile(save(model, folder), folder / "bundle", **options)
    return folder / "bundle"


def run_bundle(bundle, feeds):
    """The outputs by name, with every arena filled with NaN first."""
    model = nncompiler.load(bundle)
    feeds = {spec.name: feeds[spec.name] for spec in model.inputs}
    plans, rows = model._plans_for(tuple(value.shape for value in feeds.values()))
    for plan, _ in model._deal(plans, rows):
        model._prepare(plan)
        poison(plan)
    return model.run(feeds)


def run_compiled(model, feeds, folder, **options):
    options.setdefault("shape", {name: value.shape for name, value in feeds.items()})
    return run_bundle(compile_model(model, folder, **options), feeds)


def manifest(bundle):
    return json.loads((bundle / "manifest.json").read_text())


def launches(bundle, plan=0):
    return manifest(bundle)["plans"][plan]["launches"]
