"""Report how far the cost model's picks are from the best that --tune has measured, and refit its GPU constants."""

import json
import sys
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from nncompiler.runtime import caches
from nncompiler.schedule import cost
from nncompiler.schedule.multiplies import Gemm, paired, simt, tensor
from nncompiler.targets import Target, find_target

Trial = dict[str, Any]
Vector = NDArray[np.float64]

MODELS: dict[type[Any], Any] = {
    simt.SimtMultiply: simt.COSTS,
    tensor.TensorMultiply: tensor.COSTS,
    paired.DepthwiseMultiply: paired.DEPTHWISE_COSTS,
    paired.BackToBackMultiply: paired.BACK_TO_BACK_COSTS,
}
SHARED_ERROR = 0.6  # How much to forgive an error that all the candidates of a product share: it changes no pick.
ANCHOR = 0.05  # The pull of the present constants, which settles those that the data says little about.


@dataclass(frozen=True)
class Sample:
    multiply: Any
    seconds: float


def report_picks(problems: Sequence[list[Trial]]) -> None:
    picked = [min(trials, key=lambda trial: trial["predicted"]) for trials in problems]
    best = [min(trials, key=lambda trial: trial["score"]) for trials in problems]
    ratios = [ours["score"] / winner["score"] for ours, winner in zip(picked, best, strict=True)]
    print(
        f"{len(problems)} problems: the pick takes {geometric_mean(ratios):.3f}x the best candidate's time "
        f"(geometric mean), and {max(ratios):.2f}x at worst"
    )


def samples_of(kind: type[Any], problems: Sequence[list[Trial]], target: Target) -> list[list[Sample]]:
    """The measurements of one multiply, grouped by product. Winograd's transforms are not its time."""
    products: defaultdict[tuple[int, Gemm], list[Sample]] = defaultdict(list)
    for number, trials in enumerate(problems):
        for trial in trials:
            if trial["settings"].get("multiply") == kind.__name__:
                gemm = Gemm(**trial["gemm"])
                multiply = kind(gemm, *(trial["settings"][field.name] for field in fields(kind)[1:]))
                own = [time for stem, time in trial["launches"] if not stem.endswith(("_input", "_output"))]
                adding = cost.launch_seconds(target) * (multiply.splits > 1)
                chunks = len(own) // (1 + (multiply.splits > 1))
                products[number, gemm].append(Sample(multiply, sum(own) / chunks + adding))
    return list(products.values())


def refit(present: Any, products: Sequence[list[Sample]], target: Target) -> str:
    """Least squares on logarithms, of both the constants and the times."""
    start = np.log(astuple(present))

    def residuals(logarithms: Vector) -> Vector:
        costs = type(present)(*np.exp(logarithms))
        errors = [np.log([s.multiply.seconds(target, costs) / s.seconds for s in group]) for group in products]
        return np.concatenate([*(e - SHARED_ERROR * e.mean() for e in errors), ANCHOR * (logarithms - start)])

    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=12, diff_step=1e-2).x
    return ", ".join(f"{field.name}={value:.3g}" for field, value in zip(fields(present), np.exp(fitted), strict=True))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--results", type=Path, default=caches.cache_directory() / "tuning", metavar="FOLDER")
    parser.add_argument("--target", default="auto", help="the target that was tuned (default: auto)")
    arguments = parser.parse_args()
    entries = [json.loads(path.read_bytes()) for path in sorted(arguments.results.rglob("*.json"))]
    if len({entry["device"] for entry in entries}) != 1:
        sys.exit(f"error: {arguments.results} must hold the results of --tune for exactly one device")

    problems, target = [entry["trials"] for entry in entries if entry["trials"]], find_target(arguments.target, None)
    report_picks(problems)
    for kind, present in MODELS.items():
        if products := samples_of(kind, problems, target):
            print(f"{kind.__name__}: Costs({refit(present, products, target)})")


if __name__ == "__main__":
    main()
