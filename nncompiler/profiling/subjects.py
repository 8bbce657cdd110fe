"""What there is to measure: the plans of a bundle, or a model compiled for one batch size after another."""

import tempfile
from collections.abc import Iterator, Sequence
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
from ..ir import CompileError, Precision
from ..runtime import bundle
from ..runtime.executable import Executable, open_queue, tensor_specs
from .measure import Case
from .points import Request, batch_size, choose_cases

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
        return cls(options.precision or Precision.FP32, cases, remark)

    @classmethod
    @contextmanager
    def of_ranged_model(cls, path: Path, options: Options) -> Iterator[Self]:
        """One bundle for all of its ranges, as it would be deployed."""
        with tempfile.TemporaryDirectory(prefix="nnprofile-") as folder:
            compile_model(path, Path(folder), options)
            yield cls.of_bundle(Path(folder), Request(options.batch), options.device)

    @classmethod
    def of_bundle(cls, path: Path, request: Request, device: str | None) -> Self:
        with Executable.read(open_queue(device), path, bundle.read_manifest(path)) as model:
            cases, remark = choose_cases(model, path, request)
        return cls(Precision(model.manifest["precision"]), [nullcontext(case) for case in cases], remark)


def is_bundle(path: Path) -> bool:
    return (path / "manifest.json").is_file()


@contextmanager
def compiled(unit: Compilation, options: Options) -> Iterator[Case]:
    (variant,) = unit.variants
    with tempfile.TemporaryDirectory(prefix="nnprofile-") as folder:
        compile_model(unit, Path(folder), options, after="specialise")
        given = tensor_specs(bundle.read_manifest(Path(folder)), "inputs")
        shapes = {spec.name: variant.graph.inputs[spec.name].shape for spec in given}
        yield Case(Path(folder), shapes, batch_size(shapes, variant.batched_inputs))
