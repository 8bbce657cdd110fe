"""What there is to measure: the plans of a bundle, or a model compiled for one batch size after another."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from ..driver.compilation import Compilation
from ..driver.compiler import compile_model
from ..driver.options import Options
from ..driver.output import Output
from ..driver.shapes import families
from ..driver.stages import run
from ..ir import CompileError, Precision, Shape, require
from ..runtime import bundle
from ..runtime import model as runner
from .measure import Case

DEFAULT_BATCHES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Subject:
    """Each case exists only while it is open, so that one bundle at a time is on the disk."""

    precision: Precision
    cases: Sequence[AbstractContextManager[Case]]
    remark: str | None = None

    @classmethod
    def of_model(cls, path: Path, options: Options) -> Self:
        """A bundle for each batch size, whose memory and start-up time are then those of deploying that size."""
        source, remark = run(path, options, Output(), until="open_model"), None
        specialise = partial(run, source, output=Output(), after="open_model", until="specialise")
        asked = families(source.inputs, options.shapes)[0].batches
        try:
            unit = specialise(replace(options, batch=asked or DEFAULT_BATCHES))
        except CompileError as reason:
            if asked:
                raise
            unit, remark = specialise(options), f"Only the model's own shapes are measured ({reason})"
        cases = [compiled(unit.with_variants([variant]), options) for variant in unit.variants]
        return cls(options.precision, cases, remark)

    @classmethod
    def of_bundle(cls, path: Path, batches: Sequence[int], device: str | None) -> Self:
        """With no `batches`, the sizes that the bundle has plans for."""
        runner.Model(device, bundle=path).close()  # Refuses a bundle that is damaged, or unfit for the device.
        manifest = bundle.read_manifest(path)
        names = [port["name"] for port in manifest["inputs"]]
        cases: dict[object, Case] = {}
        for plan in manifest["plans"]:
            ports = dict(zip(names, plan["inputs"], strict=True))
            own = {name: tuple(port["shape"]) for name, port in ports.items()}
            batched = [name for name, port in ports.items() if port["batched"]]
            for size in sorted(batches) if batches and batched else [_batch_size(own, batched)]:
                shapes = {**own, **{name: (size, *own[name][1:]) for name in batched}}
                cases[tuple(shapes.values())] = Case(path, shapes, size)
        served = sorted({case.batch for case in cases.values()})
        missing = [size for size in batches if size not in served]
        require(not missing, f"the bundle serves only batch sizes {served}, not {missing}: profile the model instead")
        chosen = [case for case in cases.values() if not batches or case.batch in batches]
        return cls(Precision(manifest["precision"]), [nullcontext(case) for case in chosen])


def is_bundle(path: Path) -> bool:
    return (path / "manifest.json").is_file()


@contextmanager
def compiled(unit: Compilation, options: Options) -> Iterator[Case]:
    (variant,) = unit.variants
    shapes = {name: node.shape for name, node in variant.graph.inputs.items()}
    with tempfile.TemporaryDirectory(prefix="nnprofile-") as folder:
        compile_model(unit, Path(folder), options, after="specialise")
        yield Case(Path(folder), shapes, _batch_size(shapes, variant.batched_inputs))


def _batch_size(shapes: Mapping[str, Shape], batched: Sequence[str]) -> int:
    """Where rows are not known to be independent, the first extent of the first input that has one."""
    return next((shapes[name][0] for name in batched or shapes if shapes[name]), 1)
