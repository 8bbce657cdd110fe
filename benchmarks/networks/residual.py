"""torchvision's ResNets, and RegNet."""

from collections.abc import Callable, Sequence
from functools import partial

from ..graph import Tensor
from ..layers import Layers
from .blocks import BRANCH_GAIN, conv_norm, pooled_head, squeeze_excite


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
                x = conv_norm(nn, f"{name}.downsample", x, y.channels, 1, stride)
            x = nn.add_relu(y, x)
    return pooled_head(nn, "fc", x)


def _basic(nn: Layers, name: str, x: Tensor, planes: int, stride: int) -> Tensor:
    x = nn.relu(nn.batch_norm(f"{name}.bn1", nn.conv(f"{name}.conv1", x, planes, 3, stride)))
    return nn.batch_norm(f"{name}.bn2", nn.conv(f"{name}.conv2", x, planes, 3), BRANCH_GAIN)


def _bottleneck(nn: Layers, name: str, x: Tensor, planes: int, stride: int, groups: int = 1, widen: int = 1) -> Tensor:
    """Version 1.5: the 3x3 convolution takes the stride."""
    width = planes * widen
    x = nn.relu(nn.batch_norm(f"{name}.bn1", nn.conv(f"{name}.conv1", x, width, 1)))
    x = nn.relu(nn.batch_norm(f"{name}.bn2", nn.conv(f"{name}.conv2", x, width, 3, stride, groups=groups)))
    return nn.batch_norm(f"{name}.bn3", nn.conv(f"{name}.conv3", x, 4 * planes, 1), BRANCH_GAIN)


resnet18 = partial(resnet, branch=_basic, depths=(2, 2, 2, 2))
resnet50 = partial(resnet, branch=_bottleneck, depths=(3, 4, 6, 3))
resnext50_32x4d = partial(resnet, branch=partial(_bottleneck, groups=32, widen=2), depths=(3, 4, 6, 3))


def regnet_y_400mf(nn: Layers, x: Tensor) -> Tensor:
    x = nn.relu(conv_norm(nn, "stem", x, 32, 3, stride=2))
    for stage, (channels, depth) in enumerate([(48, 1), (104, 3), (208, 6), (440, 6)], start=1):
        for block in range(depth):
            x = _y_block(nn, f"trunk_output.block{stage}.block{stage}-{block}", x, channels, 1 if block else 2)
    return pooled_head(nn, "fc", x)


def _y_block(nn: Layers, name: str, x: Tensor, channels: int, stride: int) -> Tensor:
    shortcut = x if stride == 1 else conv_norm(nn, f"{name}.proj", x, channels, 1, stride)
    y = nn.relu(conv_norm(nn, f"{name}.f.a", x, channels, 1))
    y = nn.relu(conv_norm(nn, f"{name}.f.b", y, channels, 3, stride, groups=channels // 8))
    y = squeeze_excite(nn, f"{name}.f.se", y, x.channels // 4, nn.relu)
    return nn.add_relu(conv_norm(nn, f"{name}.f.c", y, channels, 1, gain=BRANCH_GAIN), shortcut)
