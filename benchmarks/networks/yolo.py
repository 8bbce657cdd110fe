"""YOLOv8-nano, up to the boxes and class scores that go into non-maximum suppression.

Boxes are in fractions of the image. In pixels they would drown the scores in any check of the whole output.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..graph import Extent, Tensor
from ..layers import Layers
from .blocks import SILU_GAIN

SIZE = 640
GRIDS = (80, 40, 20)  # Cells along a side, at each scale.
ANCHORS = sum(cells**2 for cells in GRIDS)
CLASSES = 80
BINS = 16  # The distance from an anchor to each side of its box is a distribution over this many cells.


def yolov8n(nn: Layers, x: Tensor) -> Tensor:
    batch = nn.extent(x, 0)
    return _detect(nn, "model.22", _neck(nn, *_backbone(nn, x)), batch)


def _backbone(nn: Layers, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    x = _conv(nn, "model.0", x, 16, 3, stride=2)
    stages = []
    for index, depth in (1, 1), (3, 2), (5, 2), (7, 1):
        x = _conv(nn, f"model.{index}", x, 2 * x.channels, 3, stride=2)
        x = _c2f(nn, f"model.{index + 1}", x, x.channels, depth, residual=True)
        stages.append(x)
    return stages[1], stages[2], _pooling_pyramid(nn, "model.9", x)


def _neck(nn: Layers, fine: Tensor, middle: Tensor, coarse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    middle = _c2f(nn, "model.12", nn.concat(nn.upsample(coarse, 2), middle), 128)
    fine = _c2f(nn, "model.15", nn.concat(nn.upsample(middle, 2), fine), 64)
    middle = _c2f(nn, "model.18", nn.concat(_conv(nn, "model.16", fine, 64, 3, stride=2), middle), 128)
    coarse = _c2f(nn, "model.21", nn.concat(_conv(nn, "model.19", middle, 128, 3, stride=2), coarse), 256)
    return fine, middle, coarse


def _detect(nn: Layers, name: str, scales: Sequence[Tensor], batch: Extent) -> Tensor:
    rows = []
    for index, x in enumerate(scales):
        y = nn.concat(_predict(nn, f"{name}.cv2.{index}", x, 4 * BINS), _predict(nn, f"{name}.cv3.{index}", x, CLASSES))
        rows.append(nn.reshape(y, batch, y.channels, -1))
    sides, scores = nn.split(nn.apply("Concat", rows[0], *(row.name for row in rows[1:]), axis=2), 4 * BINS, CLASSES)
    return nn.concat(_boxes(nn, _distances(nn, f"{name}.dfl.conv", sides, batch)), nn.apply("Sigmoid", scores))


def _predict(nn: Layers, name: str, x: Tensor, channels: int) -> Tensor:
    x = _conv(nn, f"{name}.1", _conv(nn, f"{name}.0", x, channels, 3), channels, 3)
    return nn.conv(f"{name}.2", x, channels, 1, bias=True)


def _distances(nn: Layers, name: str, sides: Tensor, batch: Extent) -> Tensor:
    """The mean of each side's distribution, taken by a convolution whose weights count the bins."""
    shares = nn.apply("Softmax", nn.transpose(nn.reshape(sides, batch, 4, BINS, ANCHORS), 0, 2, 1, 3), axis=1)
    bins = nn.initializer(f"{name}.weight", np.arange(BINS, dtype=np.float32).reshape(1, BINS, 1, 1))
    return replace(nn.reshape(nn.apply("Conv", shares, bins, kernel_shape=[1, 1]), batch, 4, ANCHORS), channels=4)


def _boxes(nn: Layers, distances: Tensor) -> Tensor:
    """Centres and sizes, from the distances to the left, top, right and bottom."""
    anchors = np.hstack([np.indices((cells, cells))[::-1].reshape(2, -1) + 0.5 for cells in GRIDS])
    cell_sizes = np.hstack([np.full(cells**2, 1 / cells) for cells in GRIDS])
    before, after = nn.split(distances, 2, 2)
    low = replace(before, name=nn.node("Sub", nn.constant([anchors]), before.name))
    high = replace(after, name=nn.node("Add", nn.constant([anchors]), after.name))
    centres, sizes = nn.apply("Div", nn.add(low, high), nn.constant(2)), nn.apply("Sub", high, low.name)
    return nn.apply("Mul", nn.concat(centres, sizes), nn.constant([cell_sizes]))


def _c2f(nn: Layers, name: str, x: Tensor, channels: int, depth: int = 1, residual: bool = False) -> Tensor:
    """Half of the channels pass through a chain of bottlenecks, and every step of the chain is kept."""
    half = channels // 2
    parts = nn.split(_conv(nn, f"{name}.cv1", x, channels, 1), half, half)
    for index in range(depth):
        y = _conv(nn, f"{name}.m.{index}.cv2", _conv(nn, f"{name}.m.{index}.cv1", parts[-1], half, 3), half, 3)
        parts.append(nn.add(parts[-1], y) if residual else y)
    return _conv(nn, f"{name}.cv2", nn.concat(*parts), channels, 1)


def _pooling_pyramid(nn: Layers, name: str, x: Tensor) -> Tensor:
    parts = [_conv(nn, f"{name}.cv1", x, x.channels // 2, 1)]
    for _ in range(3):
        parts.append(nn.max_pool(parts[-1], 5, stride=1, padding=2))
    return _conv(nn, f"{name}.cv2", nn.concat(*parts), x.channels, 1)


def _conv(nn: Layers, name: str, x: Tensor, channels: int, kernel: int, stride: int = 1) -> Tensor:
    y = nn.conv(f"{name}.conv", x, channels, kernel, stride)
    return nn.silu(nn.batch_norm(f"{name}.bn", y, SILU_GAIN, epsilon=1e-3))
