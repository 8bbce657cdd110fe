"""torchvision's classifiers that are one chain of layers."""

from collections.abc import Sequence

from ..graph import Tensor
from ..layers import Layers
from .blocks import CLASSES


def alexnet(nn: Layers, x: Tensor) -> Tensor:
    x = nn.max_pool(nn.relu(nn.conv("features.0", x, 64, 11, stride=4, padding=2, bias=True)), 3, stride=2)
    x = nn.max_pool(nn.relu(nn.conv("features.3", x, 192, 5, bias=True)), 3, stride=2)
    for index, channels in (6, 384), (8, 256), (10, 256):
        x = nn.relu(nn.conv(f"features.{index}", x, channels, 3, bias=True))
    return _dense_head(nn, nn.max_pool(x, 3, stride=2), pixels=6 * 6, indices=(1, 4, 6))


def vgg16(nn: Layers, x: Tensor) -> Tensor:
    index = 0
    for channels, depth in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(depth):
            x = nn.relu(nn.conv(f"features.{index}", x, channels, 3, bias=True))
            index += 2
        x = nn.max_pool(x, 2, stride=2)
        index += 1
    return _dense_head(nn, x, pixels=7 * 7, indices=(0, 3, 6))


def _dense_head(nn: Layers, x: Tensor, pixels: int, indices: Sequence[int]) -> Tensor:
    *hidden, last = (f"classifier.{index}" for index in indices)
    x = nn.flatten(nn.average_pool(x, 1), pixels)  # An adaptive pool that keeps the size is exported as a 1x1 pool.
    for name in hidden:
        x = nn.relu(nn.linear(name, x, 4096))
    return nn.linear(last, x, CLASSES)
