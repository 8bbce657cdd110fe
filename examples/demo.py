"""Compile a small trained network, and read handwritten digits with the runner that the compiler generates."""

import importlib
import subprocess
import sys
import sysconfig
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).resolve().parent.parent
MODELS = Path("tests", "models")
BUNDLE = Path("build", "digits")
BATCHES = (1, 64)
SHOWN = 4
SHADES = " ░▒▓█"  # For pixel values from 0 to 16.


def main() -> None:
    console = Console(highlight=False, markup=False)
    arguments = [str(MODELS / "digits.onnx"), "-o", str(BUNDLE), "--fuse", "--batch", ",".join(map(str, BATCHES))]
    console.print("$ nncompile", *arguments, style="bold")
    if status := subprocess.call([Path(sysconfig.get_path("scripts"), "nncompile"), *arguments], cwd=ROOT):
        sys.exit(status)

    # A bundle is a Python package that needs only NumPy and PyOpenCL. This is `from digits import Model`.
    sys.path.insert(0, str(ROOT / BUNDLE.parent))
    model = importlib.import_module(BUNDLE.name).Model()

    with np.load(ROOT / MODELS / "digits_heldout.npz") as held_out:
        images, labels = held_out["images"].astype(np.float32), held_out["labels"]
    start = time.perf_counter()
    logits = model(images)
    first_call = time.perf_counter() - start

    right = int(np.sum(logits.argmax(axis=1) == labels))
    shown = np.sort(np.unique_all(labels).indices)[:SHOWN]  # The first few that differ.
    console.print("", gallery(images[shown], logits[shown], labels[shown]), "")
    console.print(f"Accuracy    {right / len(labels):.1%}: {right} of {len(labels)} digits not seen in training")
    console.print(f"Device      {model.queue.device.name.strip()}")
    console.print(f"First call  {first_call:.2f} s, with the time to build or load the kernels")
    for batch in BATCHES:
        seconds = median_seconds(partial(model, images[:batch]))
        console.print(f"Batch {batch:<5} {1000 * seconds:.3f} ms, {batch / seconds:,.0f} digits a second")


def gallery(images: NDArray[Any], logits: NDArray[Any], labels: NDArray[Any]) -> Table:
    """The digits side by side, each above what the network makes of it."""
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    table = Table.grid(padding=(0, 3))
    table.add_row(*(draw(image[0]) for image in images))
    table.add_row(*(f"reads {row.argmax()} ({row.max():.1%})" for row in probabilities), style="bold")
    table.add_row(*(f"labelled {label}" for label in labels))
    return table


def draw(pixels: NDArray[Any]) -> str:
    return "\n".join("".join(2 * SHADES[round(pixel / 4)] for pixel in row) for row in pixels)


def median_seconds(function: Callable[[], object]) -> float:
    return median(timeit.repeat(function, number=1, repeat=200))


if __name__ == "__main__":
    main()
