"""The training example, as a user runs it."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.pytorch.against_eager import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_mnist.py"


def test_it_learns_real_digits():
    printed = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    assert float(re.findall(r"held-out accuracy ([\d.]+)%", printed)[-1]) >= 97


def test_it_reads_the_files_of_mnist(tmp_path):
    from examples.train_mnist import DEVIATION, MEAN, read_mnist

    def idx(array):
        return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()

    images, labels = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8), np.uint8([7, 0, 9])
    (raw := tmp_path / "raw").mkdir()
    (raw / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
    (raw / "train-labels-idx1-ubyte").write_bytes(idx(labels))
    (raw / "t10k-images.idx3-ubyte").write_bytes(idx(images[1:]))
    with pytest.raises(SystemExit, match="there is no t10k-labels-idx1-ubyte"):
        read_mnist(tmp_path)
    (raw / "t10k-labels.idx1-ubyte").write_bytes(idx(labels[1:]))
    (seen, seen_labels), (held_out, held_out_labels) = read_mnist(tmp_path)
    torch.testing.assert_close(
        torch.cat([seen, held_out])[:, 0] * DEVIATION + MEAN, torch.tensor(images[[0, 1, 2, 1, 2]]) / 255
    )
    assert [*seen_labels, *held_out_labels] == [7, 0, 9, 0, 9]
