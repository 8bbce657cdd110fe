"""Which networks a target is checked with, at which precisions, and with which of its features."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ...bundle.manifest import unchained
from ...driver.compilation import Compilation
from ...driver.compiler import compile_model
from ...driver.options import Options
from ...ir import Precision
from ...ir.decoder import TOKENS
from ...runtime.bundle import read_manifest
from ...runtime.executable import Executable, open_queue
from ...targets import Target, forms_of, shipped_targets
from ...targets.timer import has_timer
from ..measure import measure
from ..points import Request
from ..subjects import Subject
from . import networks
from .networks import Network

_FAST_GFLOPS = 2000  # From here on, a device needs larger layers to fill it.

# The features of a target that bring in kernels of their own, each with its fields. A product takes the first that it
# can use, so each is reached only without those before it.
_FEATURES = {
    "matrix units": ("tensor_cores",),
    "sub-groups": ("block_reads", "sub_group"),
    "half arithmetic": ("half_arithmetic",),
    "images": ("weight_images",),
}


@dataclass(frozen=True)
class Check:
    name: str
    network: Network
    target: Target
    flags: Mapping[str, Any] = field(default_factory=dict)
    is_large: bool = False  # Whether it fills the device, so that its kernels are worth timing one by one.

    def compile(self, bundle: Path, **flags: Any) -> Compilation:
        """With no form to fall back on, which would hide a fault."""
        forms = "+".join(form.name for form in forms_of(self.target) if not form.backs_up)
        described = bundle.with_suffix(".json")
        described.parent.mkdir(exist_ok=True)
        described.write_text(json.dumps(replace(self.target, only_forms=forms).to_json()), "utf-8")
        options = Options(target=str(described), **self.flags, **flags)
        return compile_model(self.network, bundle, options, after="open_model")

    def run(self, folder: Path, device: str | None, seconds: float) -> dict[str, Any]:
        """Compile it with --check, which raises if the results are wrong, and then time it."""
        bundle = folder / "bundle"
        checked = self.compile(bundle, device=device, check=True).checked
        assert checked
        with Executable.read(open_queue(device), bundle, read_manifest(bundle)) as model:
            manifest, by_kernel = model.manifest, self.is_large and has_timer(model.queue.device)
        timings = []
        for closed in Subject.of_bundle(bundle, Request(), device).cases:
            with closed as case:
                batch, _ = measure(case, device, seconds, by_kernel)
            spent = {name: asdict(getattr(batch, name)) for name in ("total", "device", "transfers")}
            timings.append({"shapes": batch.shapes, "seconds": spent, "kernels": list(map(asdict, batch.work))})
        steps = (step for plan in unchained(manifest)["plans"] for step in plan["launches"])
        algorithms = list(dict.fromkeys(_algorithms(steps)))
        built = {"form": manifest.get("name"), "requires": manifest["requires"], "algorithms": algorithms}
        return {"error": checked[1], **built, "timings": timings}


def _algorithms(steps: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    for step in steps:
        if "while" in step:
            yield from _algorithms(step["launches"])
        elif "kernel" in step:
            yield step["algorithm"]


def checks_for(target: Target) -> list[Check]:
    """The simplest come first: where one of those fails, it tells the most."""
    halves = ["fp16"] if target.has_half else []
    has_tf32 = target.matrix_unit and Precision.TF32 in target.matrix_unit.operands
    rounded = [*halves, "bf16", *(["tf32"] if has_tf32 else [])]
    scale, generic = 8 if target.gflops >= _FAST_GFLOPS else 1, shipped_targets()["generic"]
    small = networks.convolution(2, 32, 14)
    product, convolution = networks.product(512 * scale, 1024), networks.convolution(2 * scale, 128, 28)

    def at(name: str, network: Network, *precisions: str, is_large: bool = False) -> Iterator[Check]:
        return (Check(f"{name}, {each}", network, target, {"precision": each}, is_large) for each in precisions)

    return [
        Check("functions", networks.FUNCTIONS, target),
        *at("reductions", networks.REDUCTIONS, "fp32", *halves),
        Check("sorts, scans and scatters", networks.SELECTION, target),
        *(Check(f"convolution, {way}", small, target, {"conv": way}) for way in ("direct", "gemm", "winograd")),
        *at("resnet", networks.RESNET, "fp32", *rounded),
        *at("mobilenet", networks.MOBILENET, "fp32", *halves),
        *at("transformer", networks.TRANSFORMER, "fp32", *rounded),
        Check("transformer, any length", networks.OPEN_TRANSFORMER, target, {"dim": {TOKENS: range(1, 65)}}),
        Check("quantised", networks.QUANTISED, target),
        Check("gradients", networks.GRADIENTS, target),
        Check("recurrent", networks.RECURRENT, target),
        *at("language model, 4 bits", networks.language_model(4), rounded[0]),
        *at("language model, 8 bits", networks.language_model(8), "fp32"),
        *_without_features(target),
        *([Check("resnet, generic", networks.RESNET, generic)] if target.has_long and target.has_half else []),
        *at("large product", product, "fp32", *halves, is_large=True),
        *at("large convolution", convolution, "fp32", *halves, is_large=True),
        *at("large pairs of layers", networks.pairs(scale), rounded[0], is_large=True),
    ]


def _without_features(target: Target) -> Iterator[Check]:
    """They reach the kernels that the features hide, and tell a feature's fault from the driver's."""
    dropped, flags = [], {"precision": "fp16" if target.has_half else "fp32"}
    for feature, fields in _FEATURES.items():
        if not any(getattr(target, name) for name in fields):
            continue
        changes = {name: getattr(Target, name) for name in fields}
        target = target.amended(changes | ({"chain_groups": 0} if "tensor_cores" in fields else {}))
        dropped.append(feature)
        without = f"without {', '.join(dropped)}"
        yield Check(f"resnet, {flags['precision']}, {without}", networks.RESNET, target, flags)
        yield Check(f"transformer, {flags['precision']}, {without}", networks.TRANSFORMER, target, flags)
        if "tensor_cores" in fields:
            yield Check(f"quantised, {without}", networks.QUANTISED, target)
