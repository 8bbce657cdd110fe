"""What there is to measure: the plans of a bundle, or a model compiled for one batch size after another."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from ..driver.compilation import Compilation
from ..driver.compiler import compile_model
from ..driver.language import language_of
from ..driver.options import Options
from ..driver.output import Output
from ..driver.shapes import families
from ..driver.stages import run
from ..ir import CompileError, Precision
from ..runtime import bundle
from ..runtime.executable import Executable, open_queue, tensor_specs
from .language import prompt_and_step
from .measure import Case
from .points import Request, batch_size, choose_cases, has_ranges

DEFAULT_BATCHES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Subject:
    """Each case exists only while it is open, so that one bundle at a time is on the disk."""

    precision: Precision
    cases: Sequence[AbstractContextManager[Case]]
    remark: str | None = None
    language_model: Path | None = None  # Its bundle, if it is one.

    @classmethod
    @contextmanager
    def of_model(cls, path: Path, options: Options) -> Iterator[Self]:
        """A model with ranges gets one bundle for all of them, as it would be deployed."""
        source = run(path, options, Output(), until="open_model")
        if has_ranges(options) or language_of(source, options):
            with tempfile.TemporaryDirectory(prefix="nnprofile-") as folder:
                compile_model(source, Path(folder), options, after="open_model")
                del source  # The weights that it holds are in the bundle now.
                yield cls.of_bundle(Path(folder), Request(options.batch), options.device)
        else:
            yield cls._of_batches(source, options)

    @classmethod
    def _of_batches(cls, source: Any, options: Options) -> Self:
        """A bundle for each batch size, whose memory and start-up time are then those of deploying that size."""
        remark = None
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
    def of_bundle(cls, path: Path, request: Request, device: str | None) -> Self:
        with Executable.read(open_queue(device), path, bundle.read_manifest(path)) as model:
            decoder = model.manifest.get("decoder")
            is_chosen = not decoder or request.dims or request.shapes
            points = [request] if is_chosen else prompt_and_step(model.manifest["decoder"], request.batches)
            found = [choose_cases(model, path, point) for point in points]
        cases = [nullcontext(case) for own, _ in found for case in own]
        remark = ". ".join(filter(None, [model.form and f"In the form {model.form!r}", found[0][1]])) or None
        return cls(Precision(model.manifest["precision"]), cases, remark, path if decoder else None)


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
