"""Time a whole training step, from a batch in host memory to its loss there, beside PyTorch on the same device.

Every side first takes one step, whose loss and gradients are checked against float64. PyTorch has its fused optimiser,
cuDNN's algorithms chosen by timing, and the same precision: tf32 on or off, or autocast for fp16 and bf16.
"""

import copy
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyopencl as cl
import torch
from torch.nn import functional

import nncompiler
from nncompiler.driver.options import PRECISIONS
from nncompiler.ir import Precision
from nncompiler.profiling.startup import in_new_process
from nncompiler.runtime import devices

from .arguments import positive
from .modules import MODULES
from .ours import describe
from .timing import Schedule

NETWORKS = (*MODULES, "bert")
PEERS = ("eager", "channels-last", "compile")
GRADIENT_MARGIN = 3  # Times eager's own error. Millions of ReLUs lie near zero, and rounding flips a few of them.
LENGTH = 128
_GAIN = 0.1  # Of each residual branch. With more, the gradients of an untrained network are mostly rounding noise.
_RARE = 1e-9  # Dropout at this rate does all of its work, and yet leaves results that can be compared.
_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Task(NamedTuple):
    model: Any
    batch: tuple[Any, ...]
    loss_function: Callable[[Any, Any], Any]
    optimiser: Callable[..., Any]
    clip_norm: float | None = None


class Side(NamedTuple):
    step: Callable[[], float]
    optimiser: Any


def make_task(network: str, batch: int) -> Task:
    torch.manual_seed(0)
    if network != "bert":
        images = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
        return Task(MODULES[network](gain=_GAIN), images, functional.cross_entropy, _sgd)
    import transformers

    config = transformers.BertConfig(hidden_dropout_prob=_RARE, attention_probs_dropout_prob=_RARE)
    mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (batch, 1))
    texts = torch.randint(config.vocab_size, (batch, LENGTH)) * mask, mask.long(), torch.randint(2, (batch,))
    return Task(transformers.BertForSequenceClassification(config), texts, _classification_loss, _adamw, 1.0)


def _classification_loss(output: Any, labels: Any) -> Any:
    return functional.cross_entropy(output.logits, labels)


def _sgd(model: Any, **options: Any) -> Any:
    return torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, weight_decay=1e-4, **options)


def _adamw(model: Any, **options: Any) -> Any:
    return torch.optim.AdamW(model.parameters(), lr=2e-5, **options)


def our_side(task: Task, device: str | None, precision: str) -> Side:
    model = copy.deepcopy(task.model)
    optimiser = task.optimiser(model)
    step = nncompiler.train_step(model, task.loss_function, optimiser, device, precision, task.clip_norm)
    return Side(lambda: step(*task.batch).item(), optimiser)


def peer_side(task: Task, peer: str, device: str, precision: str) -> Side:
    """The precision may also be fp64."""
    form = torch.contiguous_format if peer == "eager" else torch.channels_last
    dtype = torch.float64 if precision == "fp64" else torch.float32
    model = copy.deepcopy(task.model).to(device, dtype, memory_format=form)
    optimiser, scaler = (
        task.optimiser(model, fused=True),
        torch.amp.GradScaler(device, 1024, enabled=precision == "fp16"),
    )
    forward = torch.compile(model) if peer == "compile" else model

    def step() -> float:
        *inputs, target = (x.to(device) for x in task.batch)
        inputs = [x.to(dtype, memory_format=form) if x.ndim == 4 else x for x in inputs]
        optimiser.zero_grad()
        with torch.autocast(device, _AUTOCAST.get(precision), enabled=precision in _AUTOCAST):
            loss = task.loss_function(forward(*inputs), target)
        scaler.scale(loss).backward()
        if task.clip_norm:
            scaler.unscale_(optimiser)
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm)
        scaler.step(optimiser)
        scaler.update()
        return float(loss.item())

    return Side(step, optimiser)


def first_results(side: Side) -> tuple[Any, Any]:
    """The loss, and the gradients as one vector: after one step, a first moment is in proportion to them."""
    loss, states = side.step(), map(side.optimiser.state.get, side.optimiser.param_groups[0]["params"])
    moments = [state.get("momentum_buffer", state.get("exp_avg")).flatten().cpu() for state in states]
    return torch.tensor(loss, dtype=torch.float64), torch.cat(moments).double()


class Cell:
    """One network at one precision. It has a process to itself, since PyTorch's settings are global."""

    sides: dict[str, Side]
    errors: str

    @classmethod
    def prepare(cls, network: str, precision: str, arguments: Namespace) -> None:
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
        task, device = make_task(network, arguments.batch), peer_device(arguments)
        peers = [peer for peer in PEERS if peer in ("eager", *arguments.peers)]
        peers = [peer for peer in peers if (peer, network) != ("channels-last", "bert")]
        peers = [peer for peer in peers if peer != "compile" or precision in _AUTOCAST]
        cls.sides = {"ours": our_side(task, arguments.device, precision)}
        cls.sides |= {peer: peer_side(task, peer, device, precision) for peer in peers}
        exact = first_results(peer_side(task, "eager", device, "fp64"))
        (loss, gradients), (_, eager), *_ = (
            [float((found - true).norm() / true.norm()) for found, true in zip(first_results(side), exact, strict=True)]
            for side in cls.sides.values()
        )
        bound = Precision(precision).bound
        if not (loss <= bound and gradients <= max(bound, min(GRADIENT_MARGIN * eager, eager + 0.1))):
            raise ArithmeticError(f"its loss is out by {loss:.1e}, and its gradients by {gradients:.1e} ({eager:.1e})")
        cls.errors = f"gradient error {gradients:.0e} (eager {eager:.0e})"
        cls.sides["ours"].step()  # Reading the gradients has brought everything back to the host.

    @classmethod
    def measure(cls, arguments: Namespace) -> str:
        timings = Schedule(arguments.rounds, arguments.seconds).alternate([side.step for side in cls.sides.values()])
        cells = [f"{name} {x.ms:.2f} ms ±{x.spread:.0%}" for name, x in zip(cls.sides, timings, strict=True)]
        ratios = [f"{cell} = {x.ms / timings[0].ms:.2f}x" for cell, x in zip(cells[1:], timings[1:], strict=True)]
        return ";  ".join([cells[0], *ratios, cls.errors])


def compare(cells: Sequence[tuple[str, str]], arguments: Namespace) -> Iterator[str]:
    """They are prepared side by side, and then timed one at a time."""
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in cells]
        preparing = [worker.submit(Cell.prepare, *cell, arguments) for worker, cell in zip(workers, cells, strict=True)]
        for cell, worker, error in zip(cells, workers, [future.exception() for future in preparing], strict=True):
            result = f"error: {error!r}" if error else worker.submit(Cell.measure, arguments).result()
            yield "{:9} {}  {}".format(*cell, result)


def _first_step_seconds(network: str, precision: str, arguments: Namespace) -> float:
    task = make_task(network, arguments.batch)
    optimiser, start = task.optimiser(task.model), time.perf_counter()
    step = nncompiler.train_step(task.model, task.loss_function, optimiser, arguments.device, precision, task.clip_norm)
    step(*task.batch)
    return time.perf_counter() - start


def first_steps(network: str, precision: str, arguments: Namespace) -> str:
    """In a new process with every cache empty, the drivers' too, and then in another."""
    with TemporaryDirectory() as caches:
        seconds = [
            in_new_process(partial(_first_step_seconds, network, precision, arguments), Path(caches)) for _ in range(2)
        ]
    return f"{network:9} {precision}  first step: {seconds[0]:.1f} s cold, {seconds[1]:.1f} s warm"


def peer_device(arguments: Namespace) -> str:
    return "cuda" if devices.select_device(arguments.device).type & cl.device_type.GPU else "cpu"


def main() -> None:
    arguments = parse_arguments()
    is_gpu = peer_device(arguments) == "cuda"
    if is_gpu and not torch.cuda.is_available():
        sys.exit(f"error: PyTorch {torch.__version__} finds no CUDA device to compare with; --device cpu needs none")
    peer = torch.cuda.get_device_name() if is_gpu else f"{torch.get_num_threads()} threads"
    print(f"device  {describe(devices.select_device(arguments.device))}")
    print(f"peer    PyTorch {torch.__version__} on {peer}\nbatch   {arguments.batch}\n", flush=True)
    cells, has_failed = list(product(arguments.networks, arguments.precision)), False
    for start in range(0, len(cells), arguments.jobs):
        wave = cells[start : start + arguments.jobs]
        for line in (first_steps(*x, arguments) for x in wave) if arguments.first_step else compare(wave, arguments):
            print(line, flush=True)
            has_failed |= "error: " in line
    sys.exit(has_failed)


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name (default: as for nncompile)")
    add("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    add("--precision", nargs="+", choices=PRECISIONS, default=["fp32"])
    add("--batch", type=positive, default=16, metavar="N", help="default: %(default)s")
    add("--peers", nargs="+", choices=PEERS[1:], default=[], help="besides eager; torch.compile only beside halves")
    add("--first-step", action="store_true", help="time the first step instead, with empty caches and with full ones")
    add("--jobs", type=positive, default=1, metavar="N", help="rows that are compiled at once (default: %(default)s)")
    add("--rounds", type=positive, default=5, metavar="N", help="turns that each side takes (default: %(default)s)")
    add("--seconds", type=float, default=2.0, metavar="S", help="time for each side of a row (default: %(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    main()
