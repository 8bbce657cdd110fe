"""Running a language model: feeding it any number of tokens, and generating more.

Its state is a list of tokens. The cache holds the first so many of them, and grows in place. So any others are simply
fed with the next call, and whatever the device has appended beyond them counts for nothing.
"""

import contextlib
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array

from .bundle import Prebuilt
from .errors import DeviceError, InputError
from .executable import Executable
from .memory import FEWEST_ELEMENTS
from .plans import Plan
from .sampling import Sampling, is_count
from .slots import AnyArray
from .state import State, StateMemory, memory_of
from .warming import warm_plan

_AHEAD = 3  # Steps that a GPU has queued while the host waits for a token.
_ID = np.dtype(np.int64)


class Workspace:
    """The buffers through which the plans pass one sequence's tokens and logits. Like its state, it may be dropped."""

    def __init__(self, queue: cl.CommandQueue, decoder: Mapping[str, Any]) -> None:
        def buffer(words: int, flags: int = cl.mem_flags.READ_WRITE) -> cl.Buffer:
            return cl.Buffer(queue.context, flags, 4 * words)

        self.ids = buffer(2 * max(decoder["block"], FEWEST_ELEMENTS))  # A sampler writes the first.
        self.logits, self.settings = buffer(decoder["vocabulary"]), buffer(4)
        # A driver may make a read wait, unless it is into memory that the driver has pinned.
        pinned = buffer(2 * (_AHEAD + 1), cl.mem_flags.ALLOC_HOST_PTR)
        mapped, _ = cl.enqueue_map_buffer(queue, pinned, cl.map_flags.WRITE, 0, (_AHEAD + 1,), _ID)
        self.inboxes = np.split(mapped, len(mapped))


class LanguageModel(Executable):
    """Tools that want its plans as they are, such as the profiler, open the bundle as a plain Executable."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        manifest: dict[str, Any],
        sources: Mapping[str, str],
        weights: BinaryIO,
        prebuilt: Mapping[str, Prebuilt] | None = None,
        form: str | None = None,
    ) -> None:
        super().__init__(queue, manifest, sources, weights, prebuilt, form)
        self._decoder = decoder = self.manifest["decoder"]
        self.samplers = {name: Plan(queue, own["plans"][0], own) for name, own in decoder["samplers"].items()}
        self._ahead = 0 if queue.device.type & cl.device_type.CPU else _AHEAD  # A CPU's cores are the host's too.
        self._idle: deque[StateMemory] = deque(maxlen=1)  # Left by a generator that brought no state.

    def _all_plans(self) -> list[Plan]:
        return [*self.plans, *self.samplers.values()]

    def _release(self) -> None:
        super()._release()
        self.samplers = {}
        self._idle.clear()

    def warm_up(self) -> None:
        super().warm_up()
        with self._on_device():
            for plan in self.samplers.values():
                with plan.lock:
                    self.prepare(plan)
                    warm_plan(plan, None)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        self.check_open()
        try:
            yield
        except cl.Error as error:
            raise self._failure(error) from error

    def _run(self, given: Sequence[Any], state: State | None) -> list[AnyArray]:
        with self._on_device():
            (array,), _, _ = self._admit(given)
            if len(array.shape) != 2 or array.shape[0] != 1:
                spelt = "x".join(map(str, array.shape)) or "scalar"
                raise InputError(f"input {self.inputs[0].name!r} must have shape 1xN, not {spelt}")
            is_on_device = isinstance(array, cl_array.Array)
            ids = self._checked_ids((array.get() if isinstance(array, cl_array.Array) else array)[0].tolist())
            memory = self._spare_state() if state is None else memory_of(state, self.layout)
            with memory.lock:
                if state is None:
                    memory.reset()
                self._check_room(len(memory.tokens), len(ids), is_continued=False)
                copies = self._feed(memory, memory.tokens[memory.cached :] + ids, memory.cached)
                shape, source = (1, self._decoder["vocabulary"]), self._workspace(memory).logits
                logits: Any = cl_array.Array(self.queue, shape, np.float32) if is_on_device else np.empty(shape, "f")
                copies.append(cl.enqueue_copy(self.queue, logits.data if is_on_device else logits, source))
                memory.hold(memory.tokens + ids, len(memory.tokens) + len(ids))
            if is_on_device:
                self._submit([logits], copies[-1])
            return [logits]

    def _checked_ids(self, given: Any, what: str = "ids") -> list[int]:
        vocabulary = self._decoder["vocabulary"]
        if isinstance(given, str | bytes) or not np.iterable(given):
            raise InputError(f"{what} must be a sequence of integers, not {type(given).__name__}")
        ids = list(given.tolist() if hasattr(given, "tolist") else given)
        for token in ids:
            if type(token) is not int and not isinstance(token, np.integer):
                raise InputError(f"{what} must be a flat sequence of integers, but it holds a {type(token).__name__}")
            if not 0 <= token < vocabulary:
                raise InputError(f"token {token} is outside the vocabulary, which is 0..{vocabulary - 1}")
        return list(map(int, ids))

    def _check_room(self, held: int, given: int, *, is_continued: bool) -> None:
        """A generator goes on from the tokens, and so needs room for one more."""
        context = self._decoder["context"]
        if not (given or (held and is_continued)):
            raise InputError("there are no tokens to go on from: give at least one id")
        if held + given + is_continued > context:
            more = " to go on from" * is_continued
            raise InputError(
                f"the context is full: it has room for {context} tokens, and there are {held + given}{more}. "
                "Give fewer, reset the state, or compile the model with a larger --context"
            )

    def _workspace(self, memory: StateMemory) -> Workspace:
        memory.workspace = workspace = memory.workspace or Workspace(self.queue, self._decoder)
        return workspace

    def _feed(self, memory: StateMemory, ids: Sequence[int], past: int) -> list[cl.Event]:
        """Enqueue a run for each block. Returns the copies: to drop one is to wait for it."""
        copies, size, target = [], self._decoder["block"], self._workspace(memory).ids
        for start in range(0, len(ids), size):
            block = np.array(ids[start : start + size], _ID)
            copies.append(cl.enqueue_copy(self.queue, target, block, is_blocking=False))
            self._forward(memory, len(block), past + start)
        return copies

    def _forward(self, memory: StateMemory, count: int, past: int) -> None:
        """Enqueue a run on the ids in the workspace. Its cost on the host does not depend on the number of layers."""
        with self._lock:
            self.check_open()
            plan = self.plans[0 if count == 1 else -1]
        with plan.lock:
            self.prepare(plan)
            plan.bind_state(memory)
            (ids,), (logits,) = plan.given, plan.returned.values()
            ids.borrow(memory.workspace.ids, memory.token)
            logits.borrow(memory.workspace.logits, memory.token)
            plan.launch_at([count if plan.inputs[dim.input] is ids else past for dim in plan.dims])

    def _sample(self, memory: StateMemory, sampling: Sampling, position: int) -> tuple[cl.Event, Any]:
        """Enqueue the choice of the token at `position`, and its way to the host. Returns its event and its inbox."""
        with self._lock:
            self.check_open()
            plan, workspace = self.samplers[sampling.sampler], memory.workspace
        if sampling.temperature:
            settings = sampling.settings(position)
            cl.enqueue_fill_buffer(self.queue, workspace.settings, settings, 0, settings.nbytes)
        with plan.lock:
            self.prepare(plan)
            for slot, buffer in zip(plan.inputs, (workspace.logits, workspace.settings), strict=False):
                slot.borrow(buffer, memory.token)
            plan.outputs[0].borrow(workspace.ids, memory.token)
            plan.launch()
        inbox = workspace.inboxes[position % len(workspace.inboxes)]
        return cl.enqueue_copy(self.queue, inbox, workspace.ids, is_blocking=False), inbox

    def generate(
        self, ids: Any, max_tokens: Any, sampling: Sampling, state: State | None, stop: Any
    ) -> Generator[int, None, None]:
        """The state takes the ids at once, and each further token just before it is yielded."""
        self.check_open()
        ids = self._checked_ids(ids)
        ends = frozenset(self._decoder["end_tokens"] if stop is None else self._checked_ids(stop, "stop"))
        if not (max_tokens is None or is_count(max_tokens)):
            raise InputError(f"max_tokens must be an integer of at least 0, or None, not {max_tokens!r}")
        memory = self._idle_state() if state is None else memory_of(state, self.layout)
        with memory.lock:
            self._check_room(len(memory.tokens), len(ids), is_continued=max_tokens != 0)
            tokens = memory.tokens + ids
            memory.hold(tokens, min(memory.cached, len(tokens) - 1))
        end = self._decoder["context"] + 1 if max_tokens is None else len(tokens) + int(max_tokens)
        generator = self._tokens(memory, tokens, end, sampling, ends)
        return self._lending(memory, generator) if state is None else generator

    def _idle_state(self) -> StateMemory:
        try:
            memory = self._idle.pop()
        except IndexError:
            return StateMemory(self.layout, 0)
        memory.reset()
        return memory

    def _lending(self, memory: StateMemory, generator: Iterator[int]) -> Generator[int, None, None]:
        try:
            yield from generator
        finally:
            if self._is_open:
                self._idle.append(memory)

    def _tokens(
        self, memory: StateMemory, tokens: list[int], end: int, sampling: Sampling, ends: Collection[int]
    ) -> Generator[int, None, None]:
        """Add to `tokens` until there are `end`. It is the state's own list until something else uses the state."""
        due: deque[tuple[cl.Event, Any]] = deque()
        copies: list[cl.Event] = []
        first, last = len(tokens), min(end, self._decoder["context"])
        for position in range(first, end):
            with memory.lock, self._on_device():
                if memory.tokens is not tokens:
                    raise InputError("the state has been changed since this generation began: call generate again")
                self._check_room(position, 0, is_continued=True)
                for coming in range(position + len(due), min(position + self._ahead + 1, last)):
                    if coming == first:
                        copies = self._feed(memory, tokens[memory.cached :], memory.cached)
                    else:
                        self._forward(memory, 1, coming - 1)
                    due.append(self._sample(memory, sampling, coming))
                self.queue.flush()
                arrival, inbox = due.popleft()
                arrival.wait()
                copies.clear()
                if (token := inbox.item()) < 0:
                    raise DeviceError(
                        f"the model's logits are not numbers after {position} tokens: if its values overflow, "
                        "compile it with --precision bf16 or fp32"
                    )
                tokens.append(token)
                memory.cached = position
            yield token
            if token in ends:
                return


def executable_kind(manifest: Mapping[str, Any]) -> type[Executable]:
    return LanguageModel if "decoder" in manifest else Executable
