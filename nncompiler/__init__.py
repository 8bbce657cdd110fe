"""An ahead-of-time compiler from neural networks to OpenCL.

The names in `__all__` are the public interface. Every submodule is internal and may change.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from .driver.version import __version__

if TYPE_CHECKING:
    import pyopencl
    import torch

    from .ir import CompileError
    from .runtime.errors import BundleError, DeviceError, InputError, RunnerError
    from .runtime.model import Model
    from .runtime.state import State
    from .torch_backend.training import TrainStep

__all__ = [
    "BundleError",
    "CompileError",
    "DeviceError",
    "InputError",
    "RunnerError",
    "State",
    "__version__",
    "compile",
    "load",
    "train_step",
]


def compile(
    model: "str | os.PathLike[str] | torch.nn.Module | torch.export.ExportedProgram",
    output: str | os.PathLike[str],
    *,
    example_inputs: Any = None,
    fuse: bool = True,
    batch: int | Iterable[int] | None = None,
    shape: Mapping[str, Sequence[int | range]] | None = None,
    dim: Mapping[str, int | Iterable[int]] | None = None,
    bound: int | None = None,
    context: int | None = None,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    conv: str = "auto",
    tune: bool = False,
    target: str | os.PathLike[str] = "auto",
    device: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    random_weights: bool = False,
    name: str = "model",
    outputs: str | Sequence[str] | None = None,
    image: str | Sequence[str] = (),
    mean: float | Iterable[float] = (),
    scale: float | Iterable[float] = (),
    argmax: str | Sequence[str] | Mapping[str, int | None] = (),
    emit: str = "bundle",
    embed: bool = False,
    prebuild: bool = False,
    check: bool = False,
    check_inputs: str | os.PathLike[str] | None = None,
) -> None:
    """Compile the file or folder `model` into the folder `output`. The keywords are the flags of `nncompile`.

    `constants` is `--set`. A `range` in `batch`, `shape` or `dim` is a range that one plan serves.
    `model` may also be a PyTorch module, with `example_inputs` (a tensor, a tuple or a dict), or an exported program.

    Raises CompileError if the model or an option is refused, or if `check` fails, and DeviceError if `device` is not
    there.
    """
    from pathlib import Path

    from .driver.compiler import compile_model, compile_module
    from .driver.options import Options, by_name, extents, names, reals, sizes
    from .ir import Precision, require

    options = Options(
        fuse=fuse,
        batch=() if batch is None else sizes("batch", batch),
        shape={name: extents(f"the shape of {name!r}", given) for name, given in by_name("shape", shape).items()},
        dim={name: sizes(f"dimension {name!r}", values) for name, values in by_name("dim", dim).items()},
        bound=bound,
        context=context,
        constants=by_name("constants", constants),
        state=by_name("state", state),
        precision=cast(Precision | None, precision),
        quantize=quantize,
        conv=conv,
        tune=tune,
        target=os.fspath(target),
        device=device,
        weights=None if weights is None else Path(weights),
        random_weights=random_weights,
        name=name,
        outputs=None if outputs is None else names(outputs),
        image=names(image),
        mean=reals("mean", mean),
        scale=reals("scale", scale),
        argmax=dict(argmax) if isinstance(argmax, Mapping) else dict.fromkeys(names(argmax)),
        emit=emit,
        embed=embed,
        prebuild=prebuild,
        check=check,
        check_inputs=None if check_inputs is None else Path(check_inputs),
    )
    if isinstance(model, str | os.PathLike):
        require(example_inputs is None, "example_inputs are only for an nn.Module")
        compile_model(Path(model), Path(output), options)
    else:
        compile_module(model, example_inputs, Path(output), options)


def load(
    bundle: str | os.PathLike[str],
    device: str | None = None,
    *,
    queue: "pyopencl.CommandQueue | None" = None,
    form: str | None = None,
) -> "Model":
    """Open a bundle with the runner that bundles carry. None of the bundle's own Python is executed."""
    from .runtime import model

    return model.Model(device, queue=queue, bundle=bundle, form=form)


def train_step(
    model: "torch.nn.Module",
    loss_function: Callable[[Any, Any], "torch.Tensor"],
    optimiser: "torch.optim.Optimizer",
    device: str | None = None,
    precision: str = "fp32",
    clip_norm: float | None = None,
) -> "TrainStep":
    """A function `step(*inputs, target)` that trains `model` on one batch, wholly on the device, and returns the loss.

    The parameters, the buffers and the optimiser's state stay there until `step.sync()`, or until anything reads them.

    Raises CompileError if the optimiser or an option is refused, and DeviceError if `device` is not there.
    """
    from .driver.options import Options
    from .ir import Precision
    from .torch_backend.training import TrainStep

    options = Options(device=device, precision=cast(Precision, precision))
    return TrainStep(model, loss_function, optimiser, options, clip_norm)


def __getattr__(name: str) -> Any:
    """Nothing heavy is imported with the package, so that a command can take charge of Ctrl-C first."""
    if name == "CompileError":
        from .ir import CompileError

        return CompileError
    if name == "State":
        from .runtime.state import State

        return State
    if name in __all__:
        from .runtime import errors

        return getattr(errors, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
