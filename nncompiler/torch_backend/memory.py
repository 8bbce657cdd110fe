"""How PyTorch's tensors, which are on the host, reach a device's buffers, and how results come back."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, finalize

import numpy as np
import pyopencl as cl
import torch

from ..frontends.pytorch.tensors import array
from ..ir import Array
from ..ir.types import round_up
from ..runtime import devices
from ..runtime.memory import FEWEST_ELEMENTS, allocate, finish

_ALIGNMENT = 64  # That of the widest vector, and of everything that PyTorch allocates.
_SLACK = 1.25
_PINNED_STEP = 1 << 20
_LEAST_BYTES = FEWEST_ELEMENTS * 8


@dataclass(eq=False)
class Block:
    """A buffer, for as long as this object lives."""

    buffer: cl.Buffer
    token: object = field(default_factory=object)  # By this a program knows it again, without keeping it alive.


class Pool:
    """Buffers are kept for reuse, but never much more than has been in use at once.

    The queue is in order, so a buffer may be handed out again while the last work on it is still waiting.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        self._returned: deque[cl.Buffer] = deque()  # The garbage collector may add to this at any moment.
        self._spare: dict[int, list[cl.Buffer]] = {}  # By size, the least recently returned first.
        self._in_use = self._peak = self.held_bytes = 0

    def take(self, size: int) -> Block:
        """Sizes are rounded up by a few percent, so that tensors of varying shapes find buffers to reuse."""
        size = round_up(max(size, _LEAST_BYTES), 1 << max(size.bit_length() - 5, 0))
        while self._returned:
            buffer = self._returned.popleft()
            self._spare[buffer.size] = [*self._spare.pop(buffer.size, ()), buffer]
            self._in_use -= buffer.size
        block = Block(self._pop(size) if size in self._spare else self._allocate(size))
        self._in_use += size
        self._peak = max(self._peak, self._in_use)
        finalize(block, self._returned.append, block.buffer)
        return block

    def _pop(self, size: int) -> cl.Buffer:
        return self._spare[size].pop() if len(self._spare[size]) > 1 else self._spare.pop(size)[0]

    def _allocate(self, size: int) -> cl.Buffer:
        while self._spare and self.held_bytes + size > _SLACK * self._peak:
            finish(self._queue)  # On a CPU, dropping a buffer frees its memory at once.
            self.held_bytes -= self._pop(next(iter(self._spare))).size
        buffer = allocate(self._queue, size)
        self.held_bytes += size
        return buffer


def _bytes(tensor: Any) -> Array:
    return array(tensor).reshape(-1).view(np.uint8)


def _pinned(queue: cl.CommandQueue, size: int) -> Array:
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_ONLY | cl.mem_flags.ALLOC_HOST_PTR, size)
    mapped: Any = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.WRITE, 0, (size,), np.dtype(np.uint8))
    return np.asarray(mapped[0])


class _Upload(NamedTuple):
    words: Any  # A copy of what was sent.
    block: Block


class Memory:
    """The memory of a device that has its own. Every tensor that is passed here is contiguous and not empty.

    A parameter stays on the device while its bytes stay the same. They are compared on each use, because neither
    `.data` nor a fused optimiser tells anyone of a change.
    """

    def __init__(self, queue: cl.CommandQueue) -> None:
        self.queue, self.pool, self.lock = queue, Pool(queue), threading.Lock()
        self.uploaded_bytes = 0
        self._parameters = WeakKeyDictionary[Any, dict[int, _Upload]]()  # By storage, and then by offset.
        self._pinned: Array = np.empty(0, np.uint8)
        self._copies: list[cl.Event] = []  # Dropping one would wait for it.

    def send(self, tensor: Any, owner: Any) -> Block:
        """`tensor` has the elements of `owner`, which is what the caller was given."""
        if isinstance(owner, torch.nn.Parameter):
            self._parameters.setdefault(owner.untyped_storage(), {})
        uploads = self._parameters.get(owner.untyped_storage())
        if uploads is None:
            return self.upload(tensor)
        place, words = owner.storage_offset(), tensor.view(-1).view(torch.uint8 if tensor.itemsize < 4 else torch.int32)
        if place not in uploads or not torch.equal(uploads[place].words, words):
            uploads.pop(place, None)  # So that its buffer serves again.
            uploads[place] = _Upload(words.clone(), self.upload(tensor))
        return uploads[place].block

    def upload(self, tensor: Any) -> Block:
        block = self.pool.take(tensor.nbytes)
        cl.enqueue_copy(self.queue, block.buffer, _bytes(tensor))
        self.uploaded_bytes += tensor.nbytes
        return block

    def stream(self, tensors: Sequence[Any]) -> list[Block]:
        """Start sending them. The queue must have finished before the next call.

        They go through pinned memory, which PyTorch's threads fill and the bus empties several times faster than a
        driver copies from any other.
        """
        starts = list(accumulate((round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors), initial=0))
        if starts[-1] > len(self._pinned):
            self._pinned = _pinned(self.queue, round_up(starts[-1], _PINNED_STEP))
        blocks, self._copies = [self.pool.take(tensor.nbytes) for tensor in tensors], []
        for tensor, start, block in zip(tensors, starts, blocks, strict=False):
            part = self._pinned[start : start + tensor.nbytes]
            torch.from_numpy(part).view(tensor.dtype).copy_(tensor.view(-1))
            self._copies.append(cl.enqueue_copy(self.queue, block.buffer, part, is_blocking=False))
            self.uploaded_bytes += tensor.nbytes
        return blocks

    def receive(self, tensor: Any) -> tuple[Block, Callable[[], object]]:
        """Where kernels may write `tensor`, and what to call after them. It is complete when the queue has finished."""
        block = self.pool.take(tensor.nbytes)
        return block, lambda: cl.enqueue_copy(self.queue, _bytes(tensor), block.buffer, is_blocking=False)


class SharedMemory(Memory):
    """A CPU works directly in PyTorch's memory, so nothing can be stale. It copies only what is too short to lend."""

    def send(self, tensor: Any, owner: Any) -> Block:
        if tensor.numel() < FEWEST_ELEMENTS:
            return self.upload(tensor)
        return self._lend(tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor, cl.mem_flags.READ_ONLY)

    def stream(self, tensors: Sequence[Any]) -> list[Block]:
        return [self.send(tensor, tensor) for tensor in tensors]

    def receive(self, tensor: Any) -> tuple[Block, Callable[[], object]]:
        if tensor.numel() < FEWEST_ELEMENTS:
            return super().receive(tensor)
        block = self._lend(tensor, cl.mem_flags.READ_WRITE)
        return block, lambda: cl.enqueue_copy(self.queue, _bytes(tensor), block.buffer, is_blocking=False)

    def _lend(self, tensor: Any, access: int) -> Block:
        return Block(cl.Buffer(self.queue.context, access | cl.mem_flags.USE_HOST_PTR, hostbuf=_bytes(tensor)))


@cache
def memory_of(device: cl.Device) -> Memory:
    """All graphs on a device share one queue and one pool."""
    queue = cl.CommandQueue(devices.shared_context(device))
    return SharedMemory(queue) if device.type & cl.device_type.CPU else Memory(queue)
