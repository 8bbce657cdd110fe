"""Time networks that were compiled for one target against another, in turns, after checking both."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyopencl as cl

from .arguments import batches, chosen, positive
from .cells import Cell
from .compare import TOLERANCES, examples, relative_error
from .networks import GROUPS, NETWORKS
from .ours import Ours, bind, describe
from .timing import Schedule


def compare(cell: Cell, ours: Ours, targets: tuple[str, str], schedule: Schedule, folder: Path) -> bool:
    """Whether both were right."""
    network = cell.save(folder)
    feeds, expected = examples(cell, network, 0)
    models = [ours.compile(network.path, folder / str(n), batch=cell.batch, target=x) for n, x in enumerate(targets)]
    device = models[0].queue.device
    inferences = [bind(model, feeds, resident=not device.type & cl.device_type.CPU) for model in models]
    for inference in inferences:
        inference.run()
    errors = [relative_error(inference.output(), expected) for inference in inferences]
    timings = schedule.alternate([inference.run for inference in inferences])
    sides = (
        f"{target}{f' ({model.form})' if model.form else ''} {timing.ms:.3f} ms ±{timing.spread:.0%}, error {error:.0e}"
        for target, model, timing, error in zip(targets, models, timings, errors, strict=True)
    )
    load = f", load {os.getloadavg()[0]:.1f}" if hasattr(os, "getloadavg") else ""
    ratio = timings[1].ms / timings[0].ms
    print(f"{cell}, {ours.precision}: {ratio:.2f}x; {'; '.join(sides)}; on {describe(device)}{load}", flush=True)
    return max(errors) <= TOLERANCES[ours.precision]


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    add = parser.add_argument
    add("--target", default="generic", help="as for nncompile (default: %(default)s)")
    add("--against", default="auto", metavar="TARGET", help="default: %(default)s")
    add("--networks", type=lambda text: chosen(text, "network", NETWORKS), default=GROUPS["five"], metavar="A,B")
    add("--batch", type=batches, default="1,16", metavar="N,M", help="default: %(default)s")
    add("--precision", choices=TOLERANCES, default="fp32")
    add("--device", metavar="SPEC", help="as for nncompile")
    add("--rounds", type=positive, default=7, metavar="N", help="turns that each side takes (default: %(default)s)")
    add("--seconds", type=float, default=1.0, metavar="S", help="time for each side of a row (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    ours, right = Ours(arguments.device, precision=arguments.precision), True
    targets, schedule = (arguments.target, arguments.against), Schedule(arguments.rounds, arguments.seconds)
    for cell in (Cell(name, batch, NETWORKS[name]) for name in arguments.networks for batch in arguments.batch):
        with TemporaryDirectory() as folder:
            right &= compare(cell, ours, targets, schedule, Path(folder))
    if not right:
        sys.exit(f"error: an output differs from the reference by more than {TOLERANCES[ours.precision]:.0e}")


if __name__ == "__main__":
    main()
