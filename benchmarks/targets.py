"""Time networks that were compiled for one target or precision against another, in turns, after checking both."""

import os
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyopencl as cl

from .arguments import batches, chosen, positive
from .cells import Cell
from .compare import TOLERANCES, examples, relative_error
from .networks import GROUPS, NETWORKS
from .ours import Ours, bind, describe
from .timing import Schedule


@dataclass(frozen=True)
class Side:
    target: str
    ours: Ours

    def load(self, path: Path, bundle: Path, batch: int) -> Any:
        return self.ours.compile(path, bundle, batch=batch, target=self.target)


def compare(cell: Cell, sides: tuple[Side, Side], schedule: Schedule, folder: Path) -> bool:
    """Whether both were right."""
    network = cell.save(folder)
    feeds, expected = examples(cell, network, 0)
    models = [side.load(network.path, folder / str(n), cell.batch) for n, side in enumerate(sides)]
    device = models[0].queue.device
    inferences = [bind(model, feeds, resident=not device.type & cl.device_type.CPU) for model in models]
    for inference in inferences:
        inference.run()
    errors = [relative_error(inference.output(), expected) for inference in inferences]
    timings = schedule.alternate([inference.run for inference in inferences])
    results = (
        f"{side.target}{f' ({model.form})' if model.form else ''} in {side.ours.precision} "
        f"{timing.ms:.3f} ms ±{timing.spread:.0%}, error {error:.0e}"
        for side, model, timing, error in zip(sides, models, timings, errors, strict=True)
    )
    load = f", load {os.getloadavg()[0]:.1f}" if hasattr(os, "getloadavg") else ""
    ratio = timings[1].ms / timings[0].ms
    print(f"{cell}: {ratio:.2f}x; {'; '.join(results)}; on {describe(device)}{load}", flush=True)
    return all(error <= TOLERANCES[side.ours.precision] for side, error in zip(sides, errors, strict=True))


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.targets", description=__doc__)
    add = parser.add_argument
    add("--target", default="generic", help="as for nncompile (default: %(default)s)")
    add("--against", default="auto", metavar="TARGET", help="default: %(default)s")
    add("--networks", type=lambda text: chosen(text, "network", NETWORKS), default=GROUPS["five"], metavar="A,B")
    add("--batch", type=batches, default="1,16", metavar="N,M", help="default: %(default)s")
    add("--precision", choices=TOLERANCES, default="fp32")
    add("--against-precision", choices=TOLERANCES, help="default: the same")
    add("--device", metavar="SPEC", help="as for nncompile")
    add("--rounds", type=positive, default=7, metavar="N", help="turns that each side takes (default: %(default)s)")
    add("--seconds", type=float, default=1.0, metavar="S", help="time for each side of a row (default: %(default)s)")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    sides = (
        Side(arguments.target, Ours(arguments.device, precision=arguments.precision)),
        Side(arguments.against, Ours(arguments.device, precision=arguments.against_precision or arguments.precision)),
    )
    schedule, right = Schedule(arguments.rounds, arguments.seconds), True
    for cell in (Cell(name, batch, NETWORKS[name]) for name in arguments.networks for batch in arguments.batch):
        with TemporaryDirectory() as folder:
            right &= compare(cell, sides, schedule, Path(folder))
    if not right:
        sys.exit("error: an output differs from the reference by more than its precision allows")


if __name__ == "__main__":
    main()
