"""`--tune`: time the most promising candidates of each contraction on the device, and remember the winners."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import pyopencl as cl
from rich.console import Console
from rich.progress import Progress

from ..codegen.kernels import print_kernel
from ..ir import CompileError
from ..runtime import devices, programs
from ..schedule import cost
from ..schedule.algorithms import Algorithm
from ..schedule.chains import is_chainable
from ..schedule.launch import Body, Launch
from ..schedule.lowering import Schedule
from ..targets import Target
from .bench import Bench, Build
from .pool import BuildPool
from .problems import Problem, find_problems, stored_settings
from .winners import Winners

_CANDIDATES = 12
_BUDGET_SECONDS = 300.0

Entrants = list[tuple[Algorithm, list[Launch[Body]]]]


def tune(schedules: Sequence[Schedule], target: Target, conv: str, device_spec: str | None) -> list[Schedule]:
    """With the winners for their algorithms. What time does not reach keeps the cost model's choice."""
    deadline = time.monotonic() + _budget()
    device = devices.select_device(device_spec)
    queue = cl.CommandQueue(devices.shared_context(device), properties=cl.command_queue_properties.PROFILING_ENABLE)
    winners, problems = Winners(device), find_problems(schedules, target, conv)
    settings = {problem.key: winners.recall(problem.key) for problem in problems}
    waiting = [problem for problem in problems if not problem.find(problem.nodes[0], settings[problem.key])]

    console = Console(stderr=True)
    with (
        BuildPool(device) as pool,
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        task, together = bar.add_task("Tuning", total=len(waiting)), max(pool.count // 4, 1)
        while waiting and time.monotonic() < deadline:
            batch, waiting = waiting[:together], waiting[together:]
            fields = [
                [(found, problem.launches(found)) for found in problem.shortlist(_CANDIDATES)] for problem in batch
            ]
            runs = [*(problem.reference for problem in batch), *(launches for field in fields for _, launches in field)]
            pool.build(dict.fromkeys(print_kernel(one.code, one.grid.work_group) for run in runs for one in run))
            build = cache(programs.Programs(queue, {}).program)
            for problem, entrants in zip(batch, fields, strict=True):
                trials = _race(problem, entrants, queue, build)
                settings[problem.key] = min(trials, key=lambda trial: trial["score"])["settings"] if trials else None
                winners.remember(problem.key, settings[problem.key], trials)
                bar.advance(task)
    if waiting:
        console.print(
            f"Out of time with {len(waiting)} of {len(problems)} layers untuned; another --tune goes on from here"
        )
    found = ((node, problem.find(node, settings[problem.key])) for problem in problems for node in problem.nodes)
    won = {node: winner for node, winner in found if winner}
    return [replace(s, algorithms={node: won.get(node, old) for node, old in s.algorithms.items()}) for s in schedules]


def _budget() -> float:
    text = os.environ.get("NNCOMPILER_TUNE_SECONDS")
    try:
        return float(text or _BUDGET_SECONDS)
    except ValueError:
        raise CompileError(f"NNCOMPILER_TUNE_SECONDS must be a number, not {text!r}") from None


def _race(problem: Problem, entrants: Entrants, queue: cl.CommandQueue, build: Build) -> list[dict[str, Any]]:
    """A record of each candidate that builds, runs and is right."""
    target, result = problem.builder.target, problem.builder.result.buffer
    tolerance = problem.precision.for_operands(result.type.dtype).bound
    try:
        bench = Bench(queue, build, problem.reference, result)
    except cl.Error as error:
        raise CompileError(f"cannot tune for target {target.name!r} on {queue.device.name.strip()}: {error}") from None
    trials = []
    for candidate, launches in entrants:
        try:
            distance, seconds = bench.measure(launches)
        except cl.Error:
            continue
        if distance <= tolerance:
            multiply = getattr(candidate.at_samples(target)[0], "multiply", None)
            trial = {
                "settings": stored_settings(candidate),
                "gemm": multiply and asdict(multiply.gemm),
                "layers": len(problem.nodes),
                "predicted": candidate.expected_seconds(target),
                "launches": [[launch.stem, time] for launch, time in zip(launches, seconds, strict=True)],
                "score": sum(seconds) + sum(cost.launch_seconds(target, is_chainable(one, target)) for one in launches),
            }
            trials.append(trial)
    return trials
