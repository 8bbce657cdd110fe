"""A plan's steps, decoded once: blocks of launches, and the reads and loops between them."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyopencl as cl

from .errors import InputError
from .launches import Launch, Launcher
from .pocl import is_pocl_cpu
from .sizes import Instruction, Registers, Value, compute

Listed = Sequence[Mapping[str, Any]]  # Steps as a manifest has them.


def steps_for(device: cl.Device, listed: Listed) -> Listed:
    """A chain of single work-items is written for PoCL on a CPU. Any other device runs its links one by one."""

    def apart(step: Mapping[str, Any]) -> Listed:
        if "while" in step:
            return [{**step, "launches": steps_for(device, step["launches"])}]
        return (step.get("local_size") == 1 and step.get("links")) or [step]

    return listed if is_pocl_cpu(device) else [part for step in listed for part in apart(step)]


class Block:
    """Steps with no read or loop among them. All its instructions and checks come before any of its launches."""

    launcher: Launcher  # Once the plan is prepared.

    def __init__(self, listed: Listed, registers: Registers) -> None:
        self.launches: list[Launch] = []
        self._code: list[Instruction] = []
        self._checks: list[tuple[int, list[str | int]]] = []
        last_set = {line[0]: place for place, step in enumerate(listed) for line in step.get("compute", ())}

        def hold(value: Value, place: int) -> int:
            """A register that still has the value when the whole block has been computed."""
            index = registers.index(value)
            if last_set.get(index, place) <= place:
                return index
            self._code.append((copy := registers.add(), operator.add, index, registers.index(0)))
            return copy

        for place, step in enumerate(listed):
            if "compute" in step:
                self._code += registers.code(step["compute"])
            elif "check" in step:
                parts = [part if isinstance(part, str) else hold(part, place) for part in step["message"]]
                self._checks.append((hold(step["check"], place), parts))
            else:
                size, scalars = step["global_size"], enumerate(step["scalars"], 2 * len(step["tensors"]))
                live = [(number, hold(value, place)) for number, value in scalars if not isinstance(value, int)]
                self.launches.append(Launch(step, None if isinstance(size, int) else hold(size, place), live))

    def evaluate(self, registers: list[int]) -> None:
        compute(self._code, registers)
        for index, parts in self._checks:
            if registers[index] < 0:
                raise InputError("".join(part if isinstance(part, str) else str(registers[part]) for part in parts))

    def run(self, registers: list[int], queue: cl.CommandQueue, arenas: Sequence[cl.Buffer]) -> None:
        self.evaluate(registers)
        if self.launches:
            self.launcher.enqueue(registers)


def read_integer(tensor: Mapping[str, Any], queue: cl.CommandQueue, arenas: Sequence[cl.Buffer]) -> int:
    """Waits for the device."""
    found = np.empty(1, np.int32)
    cl.enqueue_copy(queue, found, arenas[tensor["index"]], src_offset=tensor["offset"] * found.itemsize)
    return int(found[0])


class Read:
    def __init__(self, step: Mapping[str, Any]) -> None:
        self._register, self._tensor = step["read"], step["tensor"]

    def run(self, registers: list[int], queue: cl.CommandQueue, arenas: Sequence[cl.Buffer]) -> None:
        registers[self._register] = read_integer(self._tensor, queue, arenas)


class Loop:
    def __init__(self, step: Mapping[str, Any], registers: Registers) -> None:
        self._condition, self.steps = registers.index(step["while"]), decode_steps(step["launches"], registers)

    def run(self, registers: list[int], queue: cl.CommandQueue, arenas: Sequence[cl.Buffer]) -> None:
        while registers[self._condition] > 0:
            for step in self.steps:
                step.run(registers, queue, arenas)


Step = Block | Read | Loop


def decode_steps(listed: Listed, registers: Registers) -> list[Step]:
    steps: list[Step] = []
    for is_control, run in groupby(listed, lambda step: "read" in step or "while" in step):
        if is_control:
            steps += [Read(step) if "read" in step else Loop(step, registers) for step in run]
        else:
            steps.append(Block(list(run), registers))
    return steps or [Block([], registers)]


def blocks_of(steps: Sequence[Step]) -> Iterator[Block]:
    for step in steps:
        if isinstance(step, Loop):
            yield from blocks_of(step.steps)
        elif isinstance(step, Block):
            yield step
