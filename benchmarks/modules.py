"""Networks as PyTorch modules, with the structure of torchvision's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from .networks.blocks import BRANCH_GAIN


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, branch: Any, shortcut: Any) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Any) -> Any:
        return self.branch(x) + self.shortcut(x)


def _conv_norm(channels: int, filters: int, kernel: int, stride: int = 1, groups: int = 1) -> list[Any]:
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(filters)]


def _relu() -> Any:
    return nn.ReLU(inplace=True)


def _basic(channels: int, width: int, stride: int) -> list[Any]:
    return [*_conv_norm(channels, width, 3, stride), _relu(), *_conv_norm(width, width, 3)]


def _bottleneck(channels: int, width: int, stride: int) -> list[Any]:
    narrow = [*_conv_norm(channels, width, 1), _relu(), *_conv_norm(width, width, 3, stride), _relu()]
    return [*narrow, *_conv_norm(width, 4 * width, 1)]


def resnet(
    branch: Callable[[int, int, int], list[Any]], depths: Sequence[int], classes: int = 1000, gain: float = BRANCH_GAIN
) -> Any:
    layers, channels = [*_conv_norm(3, 64, 7, 2), _relu(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            steps = branch(channels, 64 << stage, stride)
            nn.init.constant_(steps[-1].weight, gain)
            filters = steps[-1].num_features
            shortcut = _conv_norm(channels, filters, 1, stride) if stride > 1 or filters != channels else []
            layers += [Residual(nn.Sequential(*steps), nn.Sequential(*shortcut)), _relu()]
            channels = filters
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def inverted_residual(channels: int, filters: int, stride: int) -> Any:
    """A block of MobileNetV2."""
    wide = 6 * channels
    branch = nn.Sequential(
        *(*_conv_norm(channels, wide, 1), nn.ReLU6(inplace=True)),
        *(*_conv_norm(wide, wide, 3, stride, groups=wide), nn.ReLU6(inplace=True)),
        *_conv_norm(wide, filters, 1),
    )
    return Residual(branch, nn.Identity()) if stride == 1 and channels == filters else branch


MODULES = {"resnet18": partial(resnet, _basic, (2, 2, 2, 2)), "resnet50": partial(resnet, _bottleneck, (3, 4, 6, 3))}
