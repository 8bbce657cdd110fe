"""ImageNet classifiers as ONNX models, with the structure and parameter names of torchvision's."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

import numpy as np
import onnx

from .layers import Floats, Layers, Tensor, Weights

INPUT, OUTPUT = "x", "logits"
IMAGE_SHAPE = (3, 224, 224)
CLASSES = 1000

# As in a trained network, a residual branch is weaker than the shortcut it joins.
BRANCH_GAIN = 0.5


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


def resnet(
    nn: Layers, x: Tensor, branch: Callable[[Layers, str, Tensor, int, int], Tensor], depths: Sequence[int]
) -> Tensor:
    x = nn.relu(nn.batch_norm("bn1", nn.conv("conv1", x, 64, 7, stride=2)))
    x = nn.max_pool(x, 3, stride=2, padding=1)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name = f"layer{stage + 1}.{block}"
            stride = 2 if stage > 0 and block == 0 else 1
            y = branch(nn, name, x, 64 << stage, stride)
            if stride > 1 or y.channels != x.channels:
                x = _conv_norm(nn, f"{name}.downsample", x, y.channels, 1, stride)
            x = nn.add_relu(y, x)
    return _pooled_head(nn, "fc", x)


def _basic(nn: Layers, name: str, x: Tensor, planes: int, stride: int) -> Tensor:
    x = nn.relu(nn.batch_norm(f"{name}.bn1", nn.conv(f"{name}.conv1", x, planes, 3, stride)))
    return nn.batch_norm(f"{name}.bn2", nn.conv(f"{name}.conv2", x, planes, 3), BRANCH_GAIN)


def _bottleneck(nn: Layers, name: str, x: Tensor, planes: int, stride: int, groups: int = 1, widen: int = 1) -> Tensor:
    """Version 1.5: the 3x3 convolution takes the stride."""
    width = planes * widen
    x = nn.relu(nn.batch_norm(f"{name}.bn1", nn.conv(f"{name}.conv1", x, width, 1)))
    x = nn.relu(nn.batch_norm(f"{name}.bn2", nn.conv(f"{name}.conv2", x, width, 3, stride, groups=groups)))
    return nn.batch_norm(f"{name}.bn3", nn.conv(f"{name}.conv3", x, 4 * planes, 1), BRANCH_GAIN)


def mobilenet_v2(nn: Layers, x: Tensor) -> Tensor:
    stages = (  # expansion, channels, depth, stride
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )
    names = (f"features.{index}" for index in count())
    x = nn.relu6(_conv_norm(nn, next(names), x, 32, 3, stride=2))
    for expansion, channels, depth, stride in stages:
        for block in range(depth):
            x = _inverted_residual(nn, next(names), x, expansion, channels, 1 if block else stride)
    return _pooled_head(nn, "classifier.1", nn.relu6(_conv_norm(nn, next(names), x, 1280, 1)))


def _inverted_residual(nn: Layers, name: str, x: Tensor, expansion: int, channels: int, stride: int) -> Tensor:
    names = (f"{name}.conv.{index}" for index in count())
    y = x if expansion == 1 else nn.relu6(_conv_norm(nn, next(names), x, expansion * x.channels, 1))
    y = nn.relu6(_conv_norm(nn, next(names), y, y.channels, 3, stride, groups=y.channels))
    y = nn.conv(next(names), y, channels, 1)
    if stride == 1 and channels == x.channels:
        return nn.add(x, nn.batch_norm(next(names), y, BRANCH_GAIN))
    return nn.batch_norm(next(names), y)


def efficientnet_b0(nn: Layers, x: Tensor) -> Tensor:
    stages = (  # expansion, channels, kernel, depth, stride
        (1, 16, 3, 1, 1),
        (6, 24, 3, 2, 2),
        (6, 40, 5, 2, 2),
        (6, 80, 3, 3, 2),
        (6, 112, 5, 3, 1),
        (6, 192, 5, 4, 2),
        (6, 320, 3, 1, 1),
    )
    names = (f"features.{index}" for index in count())
    x = _conv_silu(nn, next(names), x, 32, 3, stride=2)
    for expansion, channels, kernel, depth, stride in stages:
        stage = next(names)
        for block in range(depth):
            x = _mbconv(nn, f"{stage}.{block}", x, expansion, channels, kernel, 1 if block else stride)
    return _pooled_head(nn, "classifier.1", _conv_silu(nn, next(names), x, 1280, 1))


def _mbconv(nn: Layers, name: str, x: Tensor, expansion: int, channels: int, kernel: int, stride: int) -> Tensor:
    names = (f"{name}.block.{index}" for index in count())
    y = x if expansion == 1 else _conv_silu(nn, next(names), x, expansion * x.channels, 1)
    y = _conv_silu(nn, next(names), y, y.channels, kernel, stride, groups=y.channels)
    y = _squeeze_excite(nn, next(names), y, x.channels // 4)
    if stride == 1 and channels == x.channels:
        return nn.add(_conv_norm(nn, next(names), y, channels, 1, gain=BRANCH_GAIN), x)
    return _conv_norm(nn, next(names), y, channels, 1)


def _squeeze_excite(nn: Layers, name: str, x: Tensor, squeezed: int) -> Tensor:
    y = nn.silu(nn.conv(f"{name}.fc1", nn.global_average_pool(x), squeezed, 1, bias=True))
    return nn.gate(x, by=nn.conv(f"{name}.fc2", y, x.channels, 1, bias=True))


def _conv_silu(
    nn: Layers, name: str, x: Tensor, channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> Tensor:
    # Near unit scale SiLU magnifies any drift in scale, layer after layer. Further out it is as steady as ReLU.
    return nn.silu(_conv_norm(nn, name, x, channels, kernel, stride, groups, gain=4.0))


def _conv_norm(
    nn: Layers, name: str, x: Tensor, channels: int, kernel: int, stride: int = 1, groups: int = 1, gain: float = 1.0
) -> Tensor:
    return nn.batch_norm(f"{name}.1", nn.conv(f"{name}.0", x, channels, kernel, stride, groups=groups), gain)


def _pooled_head(nn: Layers, name: str, x: Tensor) -> Tensor:
    return nn.linear(name, nn.flatten(nn.global_average_pool(x)), CLASSES)


NETWORKS: dict[str, Callable[[Layers, Tensor], Tensor]] = {
    "alexnet": alexnet,
    "resnet18": partial(resnet, branch=_basic, depths=(2, 2, 2, 2)),
    "resnet50": partial(resnet, branch=_bottleneck, depths=(3, 4, 6, 3)),
    "vgg16": vgg16,
    "mobilenet_v2": mobilenet_v2,
    "resnext50_32x4d": partial(resnet, branch=partial(_bottleneck, groups=32, widen=2), depths=(3, 4, 6, 3)),
    "efficientnet_b0": efficientnet_b0,
}

# The others are held out, to show whether speed carries over to networks that nobody tuned for.
DEFAULT_NETWORKS = ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2")


def build(name: str, weights: Weights | None = None, seed: int = 0) -> onnx.ModelProto:
    """The network `name`, with the parameters of the state dict `weights`, or else random ones drawn from `seed`."""
    nn = Layers(name, weights, seed)
    return nn.finish(NETWORKS[name](nn, nn.input(INPUT, *IMAGE_SHAPE)), OUTPUT)


def random_images(batch: int, seed: int | None = None) -> Floats:
    """Inputs of unit variance with detail at several scales.

    White noise would not do: pooling averages it away, and leaves much the same logits for every image.
    """
    random = np.random.default_rng(seed)
    channels, height, width = IMAGE_SHAPE
    cells = (1, 8, 56, 224)
    images = np.zeros((batch, *IMAGE_SHAPE), np.float32)
    for cell in cells:
        noise = random.standard_normal((batch, channels, height // cell, width // cell), np.float32)
        images += noise.repeat(cell, axis=2).repeat(cell, axis=3)
    images /= len(cells) ** 0.5
    return images
