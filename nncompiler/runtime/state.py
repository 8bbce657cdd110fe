"""What a model carries from one call to the next, on the device."""

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from .devices import refuse_fork
from .errors import DeviceError, InputError
from .memory import FEWEST_ELEMENTS
from .sizes import Shape
from .slots import Slot


class Carried(NamedTuple):
    """An output that is an input of the next call."""

    input: int
    output: int
    size: int
    is_in_place: bool
    is_seed: bool


def callers_ports(manifest: Mapping[str, Any], side: str) -> list[int]:
    """The numbers of those "inputs" or "outputs" that are not state."""
    hidden = {entry[side.removesuffix("s")] for entry in manifest.get("state", ())}
    return [number for number in range(len(manifest[side])) if number not in hidden]


class StateLayout:
    """What all the states of one loaded model have in common."""

    def __init__(self, queue: cl.CommandQueue, manifest: Mapping[str, Any]) -> None:
        def carried(entry: Mapping[str, Any]) -> Carried:
            least = FEWEST_ELEMENTS * np.dtype(manifest["inputs"][entry["input"]]["dtype"]).itemsize
            size = max(entry["bytes"], least)
            return Carried(
                entry["input"], entry["output"], size, bool(entry.get("in_place")), bool(entry.get("is_seed"))
            )

        self.queue, self.tensors = queue, [carried(entry) for entry in manifest.get("state", ())]


class StateMemory:
    """The buffers and the shapes of one state. Its `lock` guards them."""

    def __init__(self, layout: StateLayout, seed: int) -> None:
        self.layout, self.seed, self.lock = layout, seed, threading.Lock()
        self.token = object()  # By this a plan knows the buffers that it is bound to, without keeping them alive.
        self.progress: tuple[tuple[Shape, ...] | None, int] = None, 0  # Its shapes, and the side that holds them.
        self._all = [(tensor, self._sides(tensor)) for tensor in layout.tensors]
        self._swapped = [pair for pair in self._all if not pair[0].is_in_place]
        # A language model's state has no shapes, but tokens, of which the buffers hold the first `cached`.
        self.tokens: list[int] = []
        self.cached = 0
        self.workspace: Any = None

    def _sides(self, tensor: Carried) -> list[cl.Buffer]:
        """The memory is the driver's, even on a CPU, so a state may be dropped while its kernels are still queued."""
        try:
            sides = range(1 if tensor.is_in_place else 2)
            buffers = [cl.Buffer(self.layout.queue.context, cl.mem_flags.READ_WRITE, tensor.size) for _ in sides]
        except cl.Error as error:
            raise DeviceError(f"the device has no room for another state: {error}") from error
        return [buffers[0], buffers[-1]]

    def reset(self) -> None:
        self.progress = None, 0
        self.hold([], 0)

    def hold(self, tokens: list[int], cached: int) -> None:
        """`tokens` is a new list, by which a generator that has the old one knows that it has been overtaken."""
        self.cached = min(self.cached, cached)  # In case this is interrupted.
        self.tokens, self.cached = tokens, cached

    def start(self, input_shapes: Sequence[Shape]) -> None:
        """Enqueue the first contents, now that a plan has given it shapes."""
        queue = self.layout.queue
        for tensor, (buffer, _) in self._all:
            if all(input_shapes[tensor.input]) or not tensor.is_in_place:
                cl.enqueue_fill_buffer(queue, buffer, np.zeros(1, np.uint8), 0, tensor.size)
            if tensor.is_seed:
                halves = np.array([self.seed & 0xFFFFFFFF, self.seed >> 32], np.uint32)
                cl.enqueue_fill_buffer(queue, buffer, halves, 0, halves.nbytes)

    def bind(self, inputs: Sequence[Slot], outputs: Sequence[Slot], *, was_bound: bool) -> None:
        side = self.progress[1]
        for tensor, buffers in self._swapped if was_bound else self._all:
            inputs[tensor.input].point_at(buffers[side], 0)
            outputs[tensor.output].point_at(buffers[1 - side], 0)

    def buffers(self) -> dict[tuple[str, int], cl.Buffer]:
        """By the space and the index that `bind` gives them."""
        side = self.progress[1]
        inputs = {("input", tensor.input): buffers[side] for tensor, buffers in self._all}
        return inputs | {("output", tensor.output): buffers[1 - side] for tensor, buffers in self._all}

    def advance(self, shapes: tuple[Shape, ...]) -> None:
        """Accept a run. Until now it has changed nothing that the state holds."""
        self.progress = shapes, 1 - self.progress[1]

    def copy_from(self, other: "StateMemory") -> None:
        self.progress = shapes, side = other.progress
        self.hold(other.tokens.copy(), other.cached)
        if shapes is not None or self.cached:
            for (_, own), (_, others) in zip(self._all, other._all, strict=True):
                cl.enqueue_copy(self.layout.queue, own[side], others[side])


class State:
    """What a model remembers between calls, such as a decoder's cache. `Model.new_state` makes one.

    It serves only the model that made it. Threads that share one take turns.
    """

    def __init__(self, layout: StateLayout, seed: int) -> None:
        if not (isinstance(seed, int | np.integer) and 0 <= int(seed) < 1 << 64):
            raise InputError(f"a seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
        refuse_fork()
        self._memory = StateMemory(layout, operator.index(seed))

    def reset(self) -> None:
        """Make it as it was when it was new, with the same seed."""
        with self._memory.lock:
            self._memory.reset()

    def copy(self) -> "State":
        """A state that goes on from here by itself."""
        twin = State(self._memory.layout, self._memory.seed)
        try:
            with self._memory.lock:
                twin._memory.copy_from(self._memory)
        except cl.Error as error:
            raise DeviceError(f"the device failed to copy the state: {error}") from error
        return twin

    def __copy__(self) -> "State":
        return self.copy()

    def __deepcopy__(self, copies: object) -> "State":
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a State lives on its model's device, and cannot be pickled")


def tokens_in(state: State) -> list[int]:
    """All that a language model's state has been given or has generated."""
    with state._memory.lock:
        return state._memory.tokens.copy()


def rewind(state: State, length: int) -> None:
    """Keep only the first `length` tokens of a language model's state."""
    memory = state._memory
    with memory.lock:
        tokens = memory.tokens[:length]
        memory.hold(tokens, min(memory.cached, len(tokens)))


def memory_of(state: object, layout: StateLayout) -> StateMemory:
    memory = getattr(state, "_memory", None)
    if memory is None:
        raise InputError(f"state must come from model.new_state(), but it is of type {type(state).__name__}")
    if not isinstance(memory, StateMemory) or memory.layout is not layout:
        raise InputError("the state belongs to another model: make one with this model's new_state()")
    return memory
