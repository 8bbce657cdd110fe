"""The model, which is all that a program sees of the runner."""

import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pyopencl as cl

from .bundle import read_manifest
from .devices import claim_process
from .errors import InputError
from .executable import Executable, open_queue, tensor_specs
from .language import LanguageModel, executable_kind
from .pickling import Reference
from .sampling import Sampling
from .shapes import Served, served_shapes
from .state import State

_Model = TypeVar("_Model", bound="Model")


class Model:
    """A compiled model on one OpenCL device.

    `device` is "gpu", "cpu", "platform:device" indices or part of a name. Its default is $NNCOMPILER_DEVICE, or else
    the strongest GPU, or else a CPU. Give `queue` instead to run on a command queue of your own.

    Of a bundle with several forms it takes `form`, or $NNCOMPILER_FORM, or else the first that suits the device.

    Any number of threads may call one model. A pickle holds only the bundle's path and the choices of device and form.
    """

    _executable: Executable | None = None  # None in a forked worker, where opening it fails.

    def __init__(
        self,
        device: str | None = None,
        *,
        queue: cl.CommandQueue | None = None,
        bundle: str | os.PathLike[str] | None = None,
        form: str | None = None,
    ) -> None:
        self._form_spec = form
        self._read(Path(__file__).parent if bundle is None else Path(bundle))
        self._open(device, queue)

    def _read(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._manifest = manifest = read_manifest(self._directory)
        self.inputs, self.outputs = tensor_specs(manifest, "inputs"), tensor_specs(manifest, "outputs")

    def _open(self, device: str | None, queue: cl.CommandQueue | None) -> Executable:
        self.queue = open_queue(device, queue, self._manifest.get("programs", ()))
        self._device_spec = device if queue is None else queue.device.name.strip()
        kind = executable_kind(self._manifest)
        self._executable = kind.read(self.queue, self._directory, self._manifest, self._form_spec)
        self._executable.borrow_host_arrays()
        return self._executable

    def close(self) -> None:
        """Wait for the work that is queued, and release the model's memory. Outputs stay valid."""
        if self._executable:
            self._executable.close()

    def __del__(self) -> None:
        if os is not None:  # An interpreter that is exiting may have cleared this module already.
            self.close()

    def __enter__(self: _Model) -> _Model:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (Reference(type(self)),), self.__getstate__()

    def __copy__(self: _Model) -> _Model:
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        return str(self._directory), self._device_spec, *([self._form_spec] if self._form_spec else [])

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """In a forked worker the error waits for the first call: a pool hangs if its workers fail to unpickle."""
        directory, self._device_spec, *forms = state
        self._form_spec = next(iter(forms), None)
        self._read(Path(directory))
        if claim_process() == os.getpid():
            self._open(self._device_spec, None)

    def _opened(self) -> Executable:
        return self._executable or self._open(self._device_spec, None)

    @property
    def form(self) -> str | None:
        """The name of the form that it runs, if the bundle has named forms."""
        return self._opened().form

    @property
    def shapes(self) -> list[dict[str, Served]]:
        """Each set of input shapes that the model serves, by name.

        An extent is a number, a `range`, or None: a batch of any size, or an extent that follows from the others.
        """
        return served_shapes(self._manifest)

    def warm_up(self) -> None:
        """Build every kernel that a call can need, and take every plan's memory, so that no call has to."""
        self._opened().warm_up()

    def new_state(self, seed: int = 0) -> State:
        """A state to pass to one call after another. The seed is for the model's random operators."""
        return self._opened().new_state(seed)

    def run(self, inputs: Mapping[str, Any], *, state: State | None = None) -> dict[str, Any]:
        """Outputs by name, for inputs by name. The call goes on from `state` and advances it, or else starts afresh.

        NumPy arrays give NumPy arrays. pyopencl arrays on `self.queue` give pyopencl arrays, without waiting,
        unless a shape or a loop depends on the data.
        """
        return self._opened().run(inputs, state)

    def __call__(self, *inputs: Any, state: State | None = None) -> Any:
        """Like `run`, by position: returns the output, or a tuple if there are several."""
        return (self._executable or self._opened()).call(inputs, state)

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int | None = 64,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
        state: State | None = None,
        stop: Iterable[int] | None = None,
    ) -> Generator[int, None, None]:
        """The tokens with which a language model goes on from `ids`, as they come.

        They end after `max_tokens`, or after one of `stop`, which by default are the model's end tokens. A temperature
        of 0 takes the best token. Any other samples, and gives the same tokens for the same seed.

        From this call on, `state` holds what it held, then `ids`, and then every token that has been yielded.
        """
        executable = self._opened()
        if not isinstance(executable, LanguageModel):
            raise InputError("this bundle is not a language model, so it cannot generate")
        sampling = Sampling.checked(temperature, top_k, top_p, seed)
        return self._keeping_open(executable.generate(ids, max_tokens, sampling, state, stop))

    def _keeping_open(self, tokens: Iterator[int]) -> Generator[int, None, None]:
        """A model closes when it is dropped, and this refers to it."""
        yield from tokens
