"""Time training steps through torch.compile beside eager PyTorch on the same device, after checking the gradients.

Beside a GPU the peer is cuDNN in fp32, with tf32 off and its algorithms chosen by timing.
"""

import copy
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest.mock import patch

import pyopencl as cl
import torch
from rich.console import Console
from rich.table import Column, Table

from nncompiler.runtime import devices, plans

from .arguments import positive
from .modules import MODULES
from .ours import describe
from .timing import Schedule, Timing

TOLERANCE = 1e-4
GRADIENT_MARGIN = 3  # Times eager's own error. Millions of ReLUs lie near zero, and rounding flips a few in any fp32.
WARM_UP_STEPS = 2


class Trainer:
    """A model with its optimiser. A step starts from a batch on the host, and ends with the loss there."""

    def __init__(self, model: Any, images: Any, labels: Any) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.device = next(model.parameters()).device
        self.optimiser = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)

    def passes(self, images: Any, labels: Any) -> tuple[Any, Any]:
        self.optimiser.zero_grad()
        logits = self.model(images)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        loss.backward()
        return logits.detach(), loss.detach()

    def step(self) -> None:
        _, loss = self.passes(self.images.to(self.device), self.labels.to(self.device))
        self.optimiser.step()
        loss.item()

    def results(self) -> list[Any]:
        """The logits, and all the gradients as one vector."""
        logits, _ = self.passes(self.images.to(self.device), self.labels.to(self.device))
        gradients = torch.cat([parameter.grad.flatten() for parameter in self.model.parameters()])
        return [tensor.cpu().double() for tensor in (logits, gradients)]


def our_device_seconds(trainer: Trainer) -> Callable[[], float]:
    """From the first launch of each pass to the end of its last, with the uploads done and the downloads not begun."""
    launch, spent = plans.Plan.launch, list[float]()

    def timed(plan: Any) -> None:
        plan.queue.finish()
        start = time.perf_counter()
        launch(plan)
        plan.queue.finish()
        spent.append(time.perf_counter() - start)

    def measure() -> float:
        spent.clear()
        with patch.object(plans.Plan, "launch", timed):
            trainer.passes(trainer.images, trainer.labels)
        return sum(spent)

    return measure


def eager_device_seconds(trainer: Trainer) -> Callable[[], float]:
    """Both passes. On a GPU they are replayed as a CUDA graph, so that Python's time is not counted."""
    batch = trainer.images.to(trainer.device), trainer.labels.to(trainer.device)
    graph = _capture(trainer, batch) if trainer.device.type == "cuda" else None

    def measure() -> float:
        start = time.perf_counter()
        if graph:
            graph.replay()
            torch.cuda.synchronize()
        else:
            trainer.passes(*batch)
        return time.perf_counter() - start

    return measure


def _capture(trainer: Trainer, batch: tuple[Any, Any]) -> Any:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            trainer.passes(*batch)
    torch.cuda.synchronize()
    trainer.optimiser.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        trainer.passes(*batch)
    return graph


def check(name: str, ours: Trainer, eager: Trainer) -> list[str]:
    """Each side's errors against eager PyTorch in float64."""
    reference = Trainer(copy.deepcopy(eager.model).double(), eager.images.double(), eager.labels).results()
    (logits, gradients), (eager_logits, eager_gradients) = (
        [float((found - true).norm() / true.norm()) for found, true in zip(side.results(), reference, strict=True)]
        for side in (ours, eager)
    )
    if not (logits <= TOLERANCE and gradients <= max(TOLERANCE, GRADIENT_MARGIN * eager_gradients)):
        sys.exit(f"error: {name} is wrong: its logits by {logits:.1e}, and its gradients by {gradients:.1e}")
    return [f"{logits:.0e} ({eager_logits:.0e})", f"{gradients:.0e} ({eager_gradients:.0e})"]


def compare(name: str, peer_device: str, arguments: Namespace) -> list[list[str]]:
    torch.manual_seed(0)
    model, images = MODULES[name](), torch.randn(arguments.batch, 3, 224, 224)
    labels = torch.randint(1000, (arguments.batch,))
    form = torch.channels_last if arguments.channels_last else torch.contiguous_format
    eager = Trainer(copy.deepcopy(model).to(peer_device, memory_format=form), images.to(memory_format=form), labels)
    compiled = torch.compile(model, backend="nncompiler", fullgraph=True, options={"device": arguments.device})
    ours = Trainer(compiled, images, labels)
    errors = check(name, ours, eager)

    schedule = Schedule(arguments.rounds, arguments.seconds)
    steps = schedule.alternate([ours.step, eager.step])
    clocks = our_device_seconds(ours), eager_device_seconds(eager)
    rounds = [[1000 * _median_of(clock, schedule) for clock in clocks] for _ in range(schedule.rounds)]
    on_device = [Timing(times) for times in zip(*rounds, strict=True)]
    return [[name, "device", *_cells(*on_device), *errors], ["", "whole step", *_cells(*steps)]]


def _median_of(clock: Callable[[], float], schedule: Schedule) -> float:
    samples = [clock()]
    while sum(samples) < schedule.seconds / schedule.rounds:
        samples.append(clock())
    return median(samples)


def _cells(ours: Timing, eager: Timing) -> list[str]:
    return [*(f"{timing.ms:.1f} ±{timing.spread:.0%}" for timing in (ours, eager)), f"{eager.ms / ours.ms:.2f}x"]


def main() -> None:
    arguments = parse_arguments()
    device = devices.select_device(arguments.device)
    is_gpu = bool(device.type & cl.device_type.GPU)
    if is_gpu and not torch.cuda.is_available():
        sys.exit(f"error: PyTorch {torch.__version__} finds no CUDA device to compare with; --device cpu needs none")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    numbers = ("ours ms", "eager ms", "ratio", "logit error", "gradient error")
    table = Table("network", "time", *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)
    for name in arguments.networks:
        torch.compiler.reset()
        for row in compare(name, "cuda" if is_gpu else "cpu", arguments):
            table.add_row(*row)
    peer = torch.cuda.get_device_name() if is_gpu else f"{torch.get_num_threads()} threads"
    print(f"device  {describe(device)}\npeer    PyTorch {torch.__version__} on {peer}\nbatch   {arguments.batch}\n")
    Console(width=100).print(table, "\nratio: eager's time over ours. Errors are against float64; eager's in brackets.")


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.torch_compile", description=__doc__)
    add = parser.add_argument
    add("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name (default: as for nncompile)")
    add("--networks", nargs="+", choices=MODULES, default=list(MODULES))
    add("--batch", type=positive, default=16, metavar="N", help="default: %(default)s")
    add("--channels-last", action="store_true", help="give the peer its model and images in that memory format")
    add("--rounds", type=positive, default=5, metavar="N", help="turns that each side takes (default: %(default)s)")
    add("--seconds", type=float, default=2.0, metavar="S", help="time for each side of a row (default: %(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    main()
