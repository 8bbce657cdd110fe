"""The model: checks inputs, and deals their rows out over the plans."""

import json
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools

from .devices import repair_pocl, select_device, shared_context
from .errors import BundleError, DeviceError, InputError
from .memory import load_weights
from .plans import AnyArray, Plan
from .programs import Programs

FORMAT_VERSION = 1


class TensorSpec(NamedTuple):
    """An input or output as the source model declares it. An open extent is its name, or None."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: np.dtype[Any]


def _read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / "manifest.json"
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except OSError as error:
        raise BundleError(f"{directory} is not a bundle: cannot read {path.name}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError):
        raise BundleError(f"{path} is damaged: copy or compile the bundle again") from None
    if version != FORMAT_VERSION:
        raise BundleError(f"{path} has format version {version!r}, and this runner reads {FORMAT_VERSION}")
    return manifest


def _open_queue(device: str | None, queue: cl.CommandQueue | None) -> cl.CommandQueue:
    if queue is None:
        queue = cl.CommandQueue(shared_context(select_device(device)))
    elif device is not None:
        raise DeviceError("give a device or a queue, not both")
    elif queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise DeviceError("the queue must be in-order: each kernel depends on those before it")
    repair_pocl(queue.device)
    return queue


def _format_shape(shape: Sequence[object]) -> str:
    return "x".join(map(str, shape)) or "scalar"


class Model:
    """A compiled model on one OpenCL device.

    `device` is "gpu", "cpu", "platform:device" indices or part of a name. Its default is $NNCOMPILER_DEVICE, or else
    the strongest GPU, or else a CPU. Give `queue` instead to run on a command queue of your own.
    """

    def __init__(
        self,
        device: str | None = None,
        *,
        queue: cl.CommandQueue | None = None,
        bundle: str | os.PathLike[str] | None = None,
    ) -> None:
        directory = (Path(__file__).parent if bundle is None else Path(bundle)).absolute()
        manifest = _read_manifest(directory)
        self.inputs, self.outputs = (
            tuple(TensorSpec(port["name"], tuple(port["shape"]), np.dtype(port["dtype"])) for port in manifest[side])
            for side in ("inputs", "outputs")
        )
        self.queue = _open_queue(device, queue)
        self._weights = load_weights(self.queue, directory / "weights.bin", manifest["weights"])
        self._programs = Programs(self.queue, directory / "kernels")
        self._plans = [Plan(self.queue, description, manifest) for description in manifest["plans"]]
        self._exact = {tuple(slot.shape for slot in plan.inputs): plan for plan in self._plans}
        self._pool = cl_tools.MemoryPool(cl_tools.ImmediateAllocator(self.queue))
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs by name, for inputs by name.

        NumPy arrays give NumPy arrays. pyopencl arrays on `self.queue` give pyopencl arrays, without waiting.
        """
        names = [spec.name for spec in self.inputs]
        if not isinstance(inputs, Mapping):
            raise InputError(f"run() takes a dict with the keys {names}; call the model to pass inputs by position")
        if inputs.keys() != set(names):
            raise InputError(f"the model's inputs are {names}, but it was given {list(inputs)}")
        outputs = self._run([inputs[name] for name in names])
        return {spec.name: output for spec, output in zip(self.outputs, outputs, strict=True)}

    def __call__(self, *inputs: Any) -> Any:
        """Like `run`, by position: returns the output, or a tuple if there are several."""
        if len(inputs) != len(self.inputs):
            names = [spec.name for spec in self.inputs]
            raise InputError(f"the model takes {len(names)} input(s), {names}, but it was given {len(inputs)}")
        outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, given: Sequence[Any]) -> list[AnyArray]:
        inputs = [self._checked(spec, value) for spec, value in zip(self.inputs, given, strict=True)]
        plans, rows = self._plans_for(tuple(array.shape for array in inputs))
        is_on_device = any(isinstance(array, cl_array.Array) for array in inputs)
        try:
            with self._lock:
                outputs: list[AnyArray] = []
                for slot in plans[0].outputs:
                    shape = (rows, *slot.shape[1:]) if slot.is_batched else slot.shape
                    if is_on_device:
                        outputs.append(cl_array.Array(self.queue, shape, slot.dtype, allocator=self._pool))
                    else:
                        outputs.append(np.empty(shape, slot.dtype))
                copies = []
                for plan, row in self._deal(plans, rows):
                    self._prepare(plan)
                    copies += plan.enqueue(inputs, outputs, row)
            if is_on_device:
                self.queue.flush()
            elif copies:
                cl.wait_for_events(copies)
        except cl.Error as error:
            raise DeviceError(f"{self.queue.device.name.strip()} failed to run the model: {error}") from error
        return outputs

    def _prepare(self, plan: Plan) -> None:
        plan.prepare(self._programs, self._weights)

    def _checked(self, spec: TensorSpec, value: Any) -> AnyArray:
        array: AnyArray = value if isinstance(value, cl_array.Array) else np.asarray(value, order="C")
        if array.dtype != spec.dtype:
            advice = f"convert it with .astype(numpy.{spec.dtype})"
            raise InputError(f"input {spec.name!r} must be {spec.dtype}, not {array.dtype}: {advice}")
        if isinstance(array, cl_array.Array):
            if array.queue != self.queue:
                raise InputError(f"input {spec.name!r} is not on the model's queue: create it on model.queue")
            if not array.flags.c_contiguous:
                raise InputError(f"input {spec.name!r} is not contiguous in C order: pass a contiguous copy")
        return array

    def _plans_for(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[list[Plan], int]:
        """The plans that can serve inputs of these shapes, and how many rows those have."""
        if plan := self._exact.get(shapes):
            return [plan], plan.batch or 1
        plans = [plan for plan in self._plans if plan.rows_of(shapes) is not None]
        rows = plans[0].rows_of(shapes) if plans else None
        if rows is not None and (rows or all(slot.is_batched for slot in plans[0].outputs)):
            return sorted(plans, key=lambda plan: plan.batch or 1), rows

        def listing(shapes: Sequence[Sequence[object]]) -> list[str]:
            return [f"{spec.name}={_format_shape(shape)}" for spec, shape in zip(self.inputs, shapes, strict=True)]

        served = [[("N", *s.shape[1:]) if s.is_batched else s.shape for s in plan.inputs] for plan in self._plans]
        choices = " or ".join(dict.fromkeys(" ".join(listing(shapes)) for shapes in served))
        raise InputError(
            f"the bundle takes {choices}, but it was given {' '.join(listing(shapes))}. If the model allows that, "
            f"compile it with --shape {' --shape '.join(listing(shapes))} (--batch and --dim add several sizes)"
        )

    @staticmethod
    def _deal(plans: list[Plan], rows: int) -> Iterator[tuple[Plan, int]]:
        """Each run and its first row: the largest plan that would be more than half full, else the smallest."""
        row = 0
        while row < rows:
            left = rows - row
            enough = next((plan for plan in plans if (plan.batch or 1) >= left), plans[-1])
            if 2 * left <= (enough.batch or 1):
                enough = plans[max(plans.index(enough) - 1, 0)]
            yield enough, row
            row += enough.batch or 1
