"""Time networks with and without --tune, in turns, after checking both against the reference."""

import logging
import os
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyopencl as cl

from .arguments import batches, chosen
from .cells import Cell
from .compare import TOLERANCES, examples, relative_error
from .networks import NETWORKS
from .ours import Ours, bind, describe
from .timing import Schedule


def compare(cell: Cell, ours: Ours, target: str, folder: Path) -> bool:
    """Whether both were right."""
    network, inferences = cell.save(folder), []
    feeds, expected = examples(cell, network, 0)
    for tune in (True, False):
        start = time.monotonic()
        model = replace(ours, tune=tune).compile(network.path, folder / str(tune), batch=cell.batch, target=target)
        print(f"Compiled {'with' if tune else 'without'} --tune in {time.monotonic() - start:.1f} s", file=sys.stderr)
        inferences.append(bind(model, feeds, resident=not model.queue.device.type & cl.device_type.CPU))
        inferences[-1].run()
    errors = [relative_error(inference.output(), expected) for inference in inferences]
    tuned, untuned = Schedule(rounds=5, seconds=0.5).alternate([inference.run for inference in inferences])
    print(
        f"{cell}, {ours.precision}, target {target}, on {describe(model.queue.device)}:",
        f"{untuned.ms:.3f} ms ±{untuned.spread:.1%} untuned, {tuned.ms:.3f} ms ±{tuned.spread:.1%} tuned,",
        f"{untuned.ms / tuned.ms:.2f}x; errors {errors[1]:.1e} and {errors[0]:.1e}",
        flush=True,
    )
    return max(errors) <= TOLERANCES[ours.precision]


def parse_arguments() -> Namespace:
    parser = ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    add = parser.add_argument
    add("--networks", type=lambda text: chosen(text, "network", NETWORKS), default="resnet18", metavar="A,B")
    add("--batch", type=batches, default="16", metavar="N,M", help="default: %(default)s")
    add("--precision", choices=TOLERANCES, default="fp32")
    add("--target", default="auto", help="as for nncompile")
    add("--device", metavar="SPEC", help="as for nncompile")
    add("--budget", type=float, metavar="S", help="seconds to tune each for (default: as for nncompile)")
    add("--verbose", action="store_true", help="show where the tuner's time goes, and what each plan gains")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.budget is not None:
        os.environ["NNCOMPILER_TUNE_SECONDS"] = str(arguments.budget)
    if arguments.verbose:
        logging.basicConfig(format="%(relativeCreated)7d ms  %(message)s")
        logging.getLogger("nncompiler.tuning").setLevel(logging.INFO)
    ours, right = Ours(arguments.device, precision=arguments.precision), True
    for cell in (Cell(name, batch, NETWORKS[name]) for name in arguments.networks for batch in arguments.batch):
        with TemporaryDirectory() as folder:
            right &= compare(cell, ours, arguments.target, Path(folder))
    if not right:
        sys.exit(f"error: an output differs from the reference by more than {TOLERANCES[ours.precision]:.0e}")


if __name__ == "__main__":
    main()
