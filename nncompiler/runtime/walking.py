"""Going through a plan's steps one launch at a time, for warming up and for profiling. It is slower than a run."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from .errors import InputError
from .plans import Plan
from .sizes import OPERATIONS, Value
from .steps import Listed, blocks_of, read_integer

Reader = Callable[[Listed, int, list[int]], int]  # Gives the value of a read, from its list, place and the registers.


class Due(NamedTuple):
    """A launch whose values are known."""

    description: Mapping[str, Any]
    size: int
    scalars: Sequence[tuple[int, int]]  # Each live argument's number and value.


def value_of(value: Value, registers: Sequence[int]) -> int:
    return value if isinstance(value, int) else registers[value["size"]]


def follow(instructions: Iterable[Sequence[Any]], registers: list[int]) -> None:
    for result, name, a, b in instructions:
        registers[result] = OPERATIONS[name](value_of(a, registers), value_of(b, registers))


def walk(listed: Listed, registers: list[int], read: Reader, most_trips: int | None = None) -> Iterator[Due]:
    """Each launch that is not empty. While the caller has it, `registers` are as they are at that launch."""
    for place, step in enumerate(listed):
        if "compute" in step:
            follow(step["compute"], registers)
        elif "check" in step:
            if value_of(step["check"], registers) < 0:
                parts = [part if isinstance(part, str) else value_of(part, registers) for part in step["message"]]
                raise InputError("".join(map(str, parts)))
        elif "read" in step:
            registers[step["read"]] = read(listed, place, registers)
        elif "while" in step:
            for _ in itertools.islice(itertools.count(), most_trips):
                if value_of(step["while"], registers) <= 0:
                    break
                yield from walk(step["launches"], registers, read, most_trips)
        elif (size := value_of(step["global_size"], registers)) > 0:
            scalars = enumerate(step["scalars"], 2 * len(step["tensors"]))
            yield Due(step, size, [(n, registers[value["size"]]) for n, value in scalars if not isinstance(value, int)])


class Stepper:
    """Enqueues single launches of a prepared plan, on whatever its slots are bound to."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._kernels = {
            id(launch.description): (kernel, group, block.launcher)
            for block in blocks_of(plan.steps)
            for launch, (kernel, _, group) in zip(block.launches, block.launcher.launches(), strict=True)
        }

    def enqueue(self, due: Due) -> cl.Event:
        kernel, group, launcher = self._kernels[id(due.description)]
        for number, value in due.scalars:
            launcher.forget()
            kernel.set_arg(number, np.int32(value))
        return cl.enqueue_nd_range_kernel(self._plan.queue, kernel, (due.size,), group)

    def walk(self, registers: list[int]) -> Iterator[Due]:
        """From the registers after `entry`, with reads from the device. So the caller must enqueue every launch."""
        plan = self._plan

        def read(listed: Listed, place: int, registers: list[int]) -> int:
            return read_integer(listed[place]["tensor"], plan.queue, plan.arenas)

        return walk(plan.listed, registers, read)
