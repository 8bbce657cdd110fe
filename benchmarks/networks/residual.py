"""torchvision's ResNets, and RegNet."""

from collections.abc import Callable, Container, Sequence
from functools import partial

from ..graph import Tensor
from ..layers import Layers
from .blocks import BRANCH_GAIN, conv_norm, pooled_head, squeeze_excite


def trunk(
    nn: Layers,
    x: Tensor,
    branch: Callable[..., Tensor],
    depths: Sequence[int],
    prefix: str = "",
    dilated: Container[int] = (),
) -> Tensor:
    """A ResNet without its head. The stages in `dilated` keep the map's size, and spread their filters instead."""
    x = nn.relu(nn.batch_norm(f"{prefix}bn1", nn.conv(f"{prefix}conv1", x, 64, 7, stride=2)))
    x, dilation = nn.max_pool(x, 3, stride=2, padding=1), 1
    for stage, depth in enumerate(depths):
        for block in range(depth):
            name = f"{prefix}layer{stage + 1}.{block}"
            stride = 2 if stage > 0 and block == 0 and stage not in dilated else 1
            dilation *= 2 if block == 1 and stage in dilated else 1
            y = branch(nn, name, x, 64 << stage, stride, dilation)
            if stride > 1 or y.channels != x.channels:
                x = conv_norm(nn, f"{name}.downsample", x, y.channels, 1, stride)
            x = nn.add_relu(y, x)
    return x


def resnet(nn: Layers, x: Tensor, branch: Callable[..., Tensor], depths: Sequence[int]) -> Tensor:
    return pooled_head(nn, "fc", trunk(nn, x, branch, depths))


def _basic(nn: Layers, name: str, x: Tensor, planes: int, stride: int, dilation: int) -> Tensor:
    x = nn.relu(nn.batch_norm(f"{name}.bn1", nn.conv(f"{name}.conv1", x, planes, 3, stride, dilation=dilation)))
    return nn.batch_norm(f"{name}.bn2", nn.conv(f"{name}.conv2", x, planes, 3, dilation=dilation), BRANCH_GAIN)


def bottleneck(
    nn: Layers, name: str, x: Tensor, planes: int, stride: int, dilation: int, groups: int = 1, widen: int = 1
) -> Tensor:
    """Version 1.5: the 3x3 convolution takes the stride."""
    width = planes * widen
    x = nn.relu(nn.batch_norm(f"{name}.bn1", nn.conv(f"{name}.conv1", x, width, 1)))
    x = nn.conv(f"{name}.conv2", x, width, 3, stride, groups=groups, dilation=dilation)
    x = nn.relu(nn.batch_norm(f"{name}.bn2", x))
    return nn.batch_norm(f"{name}.bn3", nn.conv(f"{name}.conv3", x, 4 * planes, 1), BRANCH_GAIN)


resnet18 = partial(resnet, branch=_basic, depths=(2, 2, 2, 2))
resnet50 = partial(resnet, branch=bottleneck, depths=(3, 4, 6, 3))
resnext50_32x4d = partial(resnet, branch=partial(bottleneck, groups=32, widen=2), depths=(3, 4, 6, 3))


def regnet_y(nn: Layers, x: Tensor, widths: Sequence[int], depths: Sequence[int], group: int) -> Tensor:
    x = nn.relu(conv_norm(nn, "stem", x, 32, 3, stride=2))
    for stage, (channels, depth) in enumerate(zip(widths, depths, strict=True), start=1):
        for block in range(depth):
            x = _y_block(nn, f"trunk_output.block{stage}.block{stage}-{block}", x, channels, 1 if block else 2, group)
    return pooled_head(nn, "fc", x)


regnet_y_400mf = partial(regnet_y, widths=(48, 104, 208, 440), depths=(1, 3, 6, 6), group=8)
regnet_y_800mf = partial(regnet_y, widths=(64, 144, 320, 784), depths=(1, 3, 8, 2), group=16)


def _y_block(nn: Layers, name: str, x: Tensor, channels: int, stride: int, group: int) -> Tensor:
    shortcut = x if stride == 1 else conv_norm(nn, f"{name}.proj", x, channels, 1, stride)
    y = nn.relu(conv_norm(nn, f"{name}.f.a", x, channels, 1))
    y = nn.relu(conv_norm(nn, f"{name}.f.b", y, channels, 3, stride, groups=channels // group))
    y = squeeze_excite(nn, f"{name}.f.se", y, x.channels // 4, nn.relu)
    return nn.add_relu(conv_norm(nn, f"{name}.f.c", y, channels, 1, gain=BRANCH_GAIN), shortcut)
