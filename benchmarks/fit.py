"""Report how far the cost model's picks are from the best that --tune has measured, and refit the target's costs."""

import json
import sys
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from nncompiler.ir import Precision
from nncompiler.runtime import caches
from nncompiler.schedule import cost
from nncompiler.schedule.multiplies import Gemm, paired, persistent, simt, sliced, tensor
from nncompiler.targets import Target, find_target

Trial = dict[str, Any]
Vector = NDArray[np.float64]

SECTIONS: dict[type[Any], str] = {  # Of a target's costs.
    simt.SimtMultiply: "simt",
    tensor.TensorMultiply: "tensor",
    persistent.PersistentMultiply: "persistent",
    sliced.SlicedMultiply: "sliced",
    paired.DepthwiseMultiply: "separable",
    paired.BackToBackMultiply: "back_to_back",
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
                gemm = _gemm(**trial["gemm"])
                known = trial["settings"] | {"warpgroups": trial["settings"].get("squads"), "unit": target.matrix_unit}
                multiply = kind(gemm, *(known[field.name] for field in fields(kind)[1:]))
                own = [time for stem, time in trial["launches"] if not stem.endswith(("_input", "_output"))]
                saved = cost.launch_seconds(target) - cost.launch_seconds(target, multiply.joins_chain(target))
                chunks = len(own) // (1 + (multiply.splits > 1))
                seconds = sum(max(time - saved, time / 4) for time in own) / chunks
                products[number, gemm].append(Sample(multiply, seconds))
    return list(products.values())


def _gemm(precision: str, shifts: Sequence[Sequence[int]] = (), **others: Any) -> Gemm:
    return Gemm(precision=Precision(precision), shifts=tuple((count, by) for count, by in shifts), **others)


def refit(section: str, products: Sequence[list[Sample]], target: Target) -> dict[str, float]:
    """Least squares on logarithms, of both the constants and the times."""
    present = {name: vars(values) for name, values in target.coefficients.items()}
    start = np.log(list(present[section].values()))

    def values(logarithms: Vector) -> dict[str, float]:
        return dict(zip(present[section], np.exp(logarithms).tolist(), strict=True))

    def residuals(logarithms: Vector) -> Vector:
        trial = replace(target, costs=present | {section: values(logarithms)})
        errors = [np.log([s.multiply.seconds(trial) / s.seconds for s in group]) for group in products]
        return np.concatenate([*(e - SHARED_ERROR * e.mean() for e in errors), ANCHOR * (logarithms - start)])

    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.1, max_nfev=12, diff_step=1e-2).x
    return {name: float(f"{value:.3g}") for name, value in values(fitted).items()}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--results", type=Path, default=caches.cache_directory() / "tuning", metavar="FOLDER")
    parser.add_argument("--target", default="auto", help="the target that was tuned (default: auto)")
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.results.rglob("*.json") if path.parent.name != "plans")
    entries = [json.loads(path.read_bytes()) for path in paths]
    if len({entry["device"] for entry in entries}) != 1:
        sys.exit(f"error: {arguments.results} must hold the results of --tune for exactly one device")

    problems, target = [entry["trials"] for entry in entries if entry["trials"]], find_target(arguments.target, None)
    report_picks(problems)
    samples: defaultdict[str, list[list[Sample]]] = defaultdict(list)
    for kind, section in SECTIONS.items():
        for group in samples_of(kind, problems, target):
            samples[cost.section_for(section, group[0].multiply.gemm.precision)].append(group)
    costs = {name: refit(name, products, target) for name, products in samples.items() if name in target.coefficients}
    print(f'"costs": {json.dumps(costs, indent=2)}')


if __name__ == "__main__":
    main()
