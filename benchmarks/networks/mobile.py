"""torchvision's classifiers that are made of inverted residual blocks."""

from collections.abc import Callable
from functools import partial
from itertools import count

from ..graph import Tensor
from ..layers import Layers
from .blocks import BRANCH_GAIN, CLASSES, SILU_GAIN, conv_norm, pooled_head, squeeze_excite

_v3_conv_norm = partial(conv_norm, epsilon=1e-3)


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
    x = nn.relu6(conv_norm(nn, next(names), x, 32, 3, stride=2))
    for expansion, channels, depth, stride in stages:
        for block in range(depth):
            x = _inverted_residual(nn, next(names), x, expansion, channels, 1 if block else stride)
    return pooled_head(nn, "classifier.1", nn.relu6(conv_norm(nn, next(names), x, 1280, 1)))


def _inverted_residual(nn: Layers, name: str, x: Tensor, expansion: int, channels: int, stride: int) -> Tensor:
    names = (f"{name}.conv.{index}" for index in count())
    y = x if expansion == 1 else nn.relu6(conv_norm(nn, next(names), x, expansion * x.channels, 1))
    y = nn.relu6(conv_norm(nn, next(names), y, y.channels, 3, stride, groups=y.channels))
    y = nn.conv(next(names), y, channels, 1)
    if stride == 1 and channels == x.channels:
        return nn.add(x, nn.batch_norm(next(names), y, BRANCH_GAIN))
    return nn.batch_norm(next(names), y)


def mobilenet_v3_large(nn: Layers, x: Tensor) -> Tensor:
    blocks = (  # kernel, expanded, squeezed, channels, stride, activation
        (3, 16, 0, 16, 1, nn.relu),
        (3, 64, 0, 24, 2, nn.relu),
        (3, 72, 0, 24, 1, nn.relu),
        (5, 72, 24, 40, 2, nn.relu),
        *[(5, 120, 32, 40, 1, nn.relu)] * 2,
        (3, 240, 0, 80, 2, nn.hard_swish),
        (3, 200, 0, 80, 1, nn.hard_swish),
        *[(3, 184, 0, 80, 1, nn.hard_swish)] * 2,
        (3, 480, 120, 112, 1, nn.hard_swish),
        (3, 672, 168, 112, 1, nn.hard_swish),
        (5, 672, 168, 160, 2, nn.hard_swish),
        *[(5, 960, 240, 160, 1, nn.hard_swish)] * 2,
    )
    names = (f"features.{index}" for index in count())
    x = nn.hard_swish(_v3_conv_norm(nn, next(names), x, 16, 3, stride=2, gain=SILU_GAIN))
    for block in blocks:
        x = _v3_block(nn, next(names), x, *block)
    x = nn.hard_swish(_v3_conv_norm(nn, next(names), x, 960, 1, gain=SILU_GAIN))
    x = nn.hard_swish(nn.linear("classifier.0", nn.flatten(nn.global_average_pool(x)), 1280))
    return nn.linear("classifier.3", x, CLASSES)


def _v3_block(
    nn: Layers,
    name: str,
    x: Tensor,
    kernel: int,
    expanded: int,
    squeezed: int,
    channels: int,
    stride: int,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    names = (f"{name}.block.{index}" for index in count())
    y = x if expanded == x.channels else activation(_v3_conv_norm(nn, next(names), x, expanded, 1, gain=SILU_GAIN))
    y = activation(_v3_conv_norm(nn, next(names), y, expanded, kernel, stride, groups=expanded, gain=SILU_GAIN))
    if squeezed:
        y = squeeze_excite(nn, next(names), y, squeezed, nn.relu, hard=True)
    if stride == 1 and channels == x.channels:
        return nn.add(_v3_conv_norm(nn, next(names), y, channels, 1, gain=BRANCH_GAIN), x)
    return _v3_conv_norm(nn, next(names), y, channels, 1)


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
    return pooled_head(nn, "classifier.1", _conv_silu(nn, next(names), x, 1280, 1))


def _mbconv(nn: Layers, name: str, x: Tensor, expansion: int, channels: int, kernel: int, stride: int) -> Tensor:
    names = (f"{name}.block.{index}" for index in count())
    y = x if expansion == 1 else _conv_silu(nn, next(names), x, expansion * x.channels, 1)
    y = _conv_silu(nn, next(names), y, y.channels, kernel, stride, groups=y.channels)
    y = squeeze_excite(nn, next(names), y, x.channels // 4, nn.silu)
    if stride == 1 and channels == x.channels:
        return nn.add(conv_norm(nn, next(names), y, channels, 1, gain=BRANCH_GAIN), x)
    return conv_norm(nn, next(names), y, channels, 1)


def _conv_silu(
    nn: Layers, name: str, x: Tensor, channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> Tensor:
    return nn.silu(conv_norm(nn, name, x, channels, kernel, stride, groups, gain=SILU_GAIN))
