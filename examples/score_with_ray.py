"""Score a data set with Ray Data: compile once, then keep one runner in each worker.

Needs the `ray` extra. With no --address it starts a Ray of its own, on the loopback interface. On a cluster, every
machine needs nncompiler, an OpenCL driver, and the --bundle folder at the same path.
"""

import os
import tempfile
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nncompiler

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "tests" / "models"
BATCH = 32

Batch = dict[str, NDArray[Any]]


class Scorer:
    """Ray makes one in each worker, so the weights are loaded and the kernels are built once there."""

    def __init__(self, bundle: Path, device: str | None) -> None:
        # Ray has set one core aside for this worker, and PoCL would take them all.
        os.environ.update(POCL_MAX_PTHREAD_COUNT="1", POCL_AFFINITY="0")
        self.model = nncompiler.load(bundle, device)
        self.name = f"process {os.getpid()} on {self.model.queue.device.name.strip()}"

    def __call__(self, batch: Batch) -> Batch:
        digits = self.model(batch["image"])  # Any number of rows will do.
        return {"label": batch["label"], "digit": digits, "worker": np.full(len(digits), self.name)}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="a running Ray cluster, such as auto or ray://head:10001")
    parser.add_argument("--workers", type=int, default=2, help="how many runners (default: 2)")
    parser.add_argument("--gpus", type=float, default=0, help="how many GPUs Ray sets aside for each (default: 0)")
    parser.add_argument("--device", metavar="SPEC", help="what each worker runs on: gpu, cpu or part of a name")
    parser.add_argument("--target", default="generic", help="the workers' kind of device (default: generic)")
    parser.add_argument("--bundle", type=Path, default=ROOT / "build" / "digits_for_ray", help="where to compile to")
    arguments = parser.parse_args()

    # The bundle takes bytes and gives a class, so little data moves between the workers.
    bundle = arguments.bundle.resolve()
    nncompiler.compile(MODELS / "digits.onnx", bundle, batch=BATCH, image="x", argmax="logits", target=arguments.target)
    with np.load(MODELS / "digits_heldout.npz") as held_out:
        pairs = zip(np.moveaxis(held_out["images"], 1, -1), held_out["labels"], strict=True)
        rows = [{"image": image, "label": int(label)} for image, label in pairs]

    with connected(arguments.address, arguments.workers) as ray:
        scored = ray.data.from_items(rows).map_batches(  # ray.data.read_images and read_parquet fit here too.
            Scorer,
            fn_constructor_args=(bundle, arguments.device),
            compute=ray.data.ActorPoolStrategy(size=arguments.workers),
            batch_size=BATCH,
            num_cpus=1,
            num_gpus=arguments.gpus,
        )
        right, shares = 0, Counter[str]()
        for batch in scored.iter_batches():
            right += int(np.sum(batch["digit"] == batch["label"]))
            shares.update(batch["worker"])

    for worker, count in sorted(shares.items()):
        print(f"{count} digits by {worker}")
    print(f"Accuracy {right / shares.total():.1%}: {right} of {shares.total()}")


@contextmanager
def connected(address: str | None, workers: int) -> Iterator[Any]:
    """The `ray` module, connected to the cluster at `address`, or else to a new one that stays on this machine."""
    with tempfile.TemporaryDirectory() as home:
        if not address:
            os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # Loopback only.
            # Even with usage statistics off, Ray asks cloud metadata services where it is, unless this file says.
            Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
            os.environ["HOME"] = home

        import ray  # It reads its settings as it is imported.

        with ray.init(address) if address else ray.init("local", num_cpus=workers, include_dashboard=False):
            yield ray


if __name__ == "__main__":
    main()
