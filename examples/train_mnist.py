"""Train the classic MNIST conv net on an OpenCL device with `train_step`, and test it there with torch.compile.

Needs the `torch` and `examples` extras. Without --mnist it learns scikit-learn's digits, which need no download.
"""

import gzip
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

try:
    import torch
    from torch import nn
    from torch.nn import functional

    import nncompiler
except ImportError as error:
    sys.exit(f"error: {error}; run `pip install -e '.[torch,examples]'` in the checkout")

SIZE = 28
BATCH = 32
MEAN, DEVIATION = 0.3, 0.3  # Near enough for both sets, on a scale from 0 to 1.

Digits = tuple[Any, Any]  # Images as [count, 1, SIZE, SIZE], and their labels.


def conv_net() -> Any:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Flatten(), nn.Linear(64 * 12 * 12, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(arguments.seed)
    (images, labels), held_out = read_mnist(arguments.mnist) if arguments.mnist else read_digits()
    epochs = arguments.epochs or (2 if arguments.mnist else 15)

    model = conv_net()
    compiled = torch.compile(model, backend="nncompiler", fullgraph=True, options={"device": arguments.device})
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    step = nncompiler.train_step(model, functional.cross_entropy, optimiser, device=arguments.device)

    for epoch in range(1, epochs + 1):
        started, total = time.perf_counter(), 0.0
        model.train()
        for batch in torch.randperm(len(images)).split(BATCH):
            total += step(images[batch], labels[batch]).item() * len(batch)
        schedule.step()
        step.sync()
        model.eval()
        score, seconds = accuracy(compiled, *held_out), time.perf_counter() - started
        print(f"epoch {epoch:2}  loss {total / len(images):.4f}  held-out accuracy {score:.2%}  {seconds:.1f} s")


def accuracy(model: Any, images: Any, labels: Any) -> float:
    with torch.no_grad():
        guesses = torch.cat([model(batch).argmax(1) for batch in images.split(500)])
    return float((guesses == labels).float().mean())


def read_digits() -> tuple[Digits, Digits]:
    """1,797 handwritten digits of 8x8, enlarged. Every fifth is held out."""
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        sys.exit(f"error: {error}; run `pip install -e '.[examples]'` in the checkout, or give --mnist")
    digits = load_digits()
    images = functional.interpolate(
        torch.tensor((digits.images / 16 - MEAN) / DEVIATION).float()[:, None], SIZE, mode="bilinear"
    )
    labels, is_held_out = torch.tensor(digits.target).long(), torch.arange(len(images)) % 5 == 0
    return (images[~is_held_out], labels[~is_held_out]), (images[is_held_out], labels[is_held_out])


def read_mnist(folder: Path) -> tuple[Digits, Digits]:
    def part(name: str) -> Digits:
        images, labels = read_idx(folder, f"{name}-images", 3), read_idx(folder, f"{name}-labels", 1)
        if images.shape != (len(labels), SIZE, SIZE):
            sys.exit(f"error: {name}-images in {folder} does not have one {SIZE}x{SIZE} image for each label")
        return (images[:, None] / 255 - MEAN) / DEVIATION, labels.long()

    return part("train"), part("t10k")


def read_idx(folder: Path, stem: str, rank: int) -> Any:
    """An array of bytes from a file anywhere under `folder`, compressed or not."""
    path = next((path for path in sorted(folder.rglob(f"{stem}?idx{rank}-ubyte*")) if path.is_file()), None)
    if path is None:
        sys.exit(f"error: there is no {stem}-idx{rank}-ubyte under {folder}")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(data, ">u4", rank, offset=4)
        return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape))
    except (OSError, EOFError, ValueError) as error:
        sys.exit(f"error: cannot read {path}: {error}")


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="FOLDER", help="holds MNIST's four idx files, gzipped or not")
    parser.add_argument("--device", metavar="SPEC", help="gpu, cpu, P:D indices or part of a name")
    parser.add_argument("--epochs", type=int, help="default: 2 for MNIST, and 15 for scikit-learn's digits")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


if __name__ == "__main__":
    main()
