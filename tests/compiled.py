"""Compile a model, and run it on the default OpenCL device."""

import json
import shutil
from dataclasses import replace
from functools import cache

import pytest

import nncompiler
from nncompiler.bundle.manifest import unchained
from nncompiler.driver.check.culprits import poison
from nncompiler.targets import find_target
from tests.extensions import has_extension, has_images_over_buffers
from tests.onnx_models import save

# The device's own description, and one target for each other form of kernel. Any device runs them all.
TARGETS = ("auto", "nvidia-hopper", "cpu-avx2", "generic")


@cache
def has_tensor_cores():
    return find_target("auto", None).tensor_cores == "wgmma"


needs_oclgrind = pytest.mark.skipif(
    not shutil.which("oclgrind"), reason="Oclgrind is not installed (apt install oclgrind)"
)


def hopper_target(folder, tensor_cores="wgmma", chain_groups=0):
    """A target file for the H100, with its tensor cores emulated unless the device is one.

    Chains are slow to build on a CPU, so they are off except in their own tests.
    """
    target = replace(
        find_target("nvidia-hopper", None),
        tensor_cores=tensor_cores if has_tensor_cores() else "emulated",
        chain_groups=chain_groups,
    )
    (folder / "hopper.json").write_text(json.dumps(target.to_json()))
    return folder / "hopper.json"


def compile_model(model, folder, **options):
    """The folder of the bundle. `generic` means its plain form, unless `only_forms` says otherwise."""
    if options.get("target") == "nvidia-hopper":
        options["target"] = hopper_target(folder)
    if str(options.get("target")).partition(",")[0] == "generic" and "only_forms" not in options["target"]:
        options["target"] += ",only_forms=plain"
    nncompiler.compile(save(model, folder), folder / "bundle", **options)
    return folder / "bundle"


def run_bundle(bundle, feeds):
    """The outputs by name, with every arena filled with NaN first.

    A native form is forced if the device has what it needs, so that a fault in it cannot hide behind the plain one.
    """
    found = manifest(bundle)
    is_native = any(form["name"] == "native" for form in found.get("forms", ()))
    is_forced = is_native and all(map(has_extension, found["requires"]["extensions"]))
    is_forced = is_forced and ("images" not in found["weights"] or has_images_over_buffers())
    model = nncompiler.load(bundle, form="native" if is_forced else None)
    feeds = {spec.name: feeds[spec.name] for spec in model.inputs}
    for plan in model._executable.runs({name: value.shape for name, value in feeds.items()}):
        model._executable.prepare(plan)
        poison(plan)
    return model.run(feeds)


def run_compiled(model, feeds, folder, **options):
    options.setdefault("shape", {name: value.shape for name, value in feeds.items()})
    return run_bundle(compile_model(model, folder, **options), feeds)


def manifest(bundle):
    return json.loads((bundle / "manifest.json").read_text())


def launches(bundle, plan=0):
    """With chains taken apart."""
    return unchained(manifest(bundle))["plans"][plan]["launches"]
