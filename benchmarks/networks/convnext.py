"""torchvision's ConvNeXt, whose norms and dense layers work channels-last, between transposes."""

from ..graph import Tensor
from ..layers import Layers
from .blocks import BRANCH_GAIN, CLASSES

EPSILON = 1e-6
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def convnext_tiny(nn: Layers, x: Tensor) -> Tensor:
    x = _norm(nn, "features.0.1", nn.conv("features.0.0", x, 96, 4, stride=4, padding=0, bias=True))
    for stage, depth in enumerate([3, 3, 9, 3]):
        if stage > 0:
            x = _norm(nn, f"features.{2 * stage}.0", x)
            x = nn.conv(f"features.{2 * stage}.1", x, 2 * x.channels, 2, stride=2, padding=0, bias=True)
        for block in range(depth):
            x = _block(nn, f"features.{2 * stage + 1}.{block}", x)
    return nn.linear("classifier.2", nn.flatten(_norm(nn, "classifier.0", nn.global_average_pool(x))), CLASSES)


def _block(nn: Layers, name: str, x: Tensor) -> Tensor:
    y = nn.conv(f"{name}.block.0", x, x.channels, 7, groups=x.channels, bias=True)
    y = nn.layer_norm(f"{name}.block.2", nn.transpose(y, *CHANNELS_LAST), EPSILON)
    y = nn.gelu(nn.project(f"{name}.block.3", y, 4 * x.channels))
    y = nn.transpose(nn.project(f"{name}.block.5", y, x.channels), *CHANNELS_FIRST)
    nn.scope = name
    scale = nn.parameter("layer_scale", (x.channels, 1, 1), 0.5 * BRANCH_GAIN, 1.5 * BRANCH_GAIN)
    return nn.add(Tensor(nn.node("Mul", scale, y.name), y.channels, y.power * BRANCH_GAIN**2), x)


def _norm(nn: Layers, name: str, x: Tensor) -> Tensor:
    return nn.transpose(nn.layer_norm(name, nn.transpose(x, *CHANNELS_LAST), EPSILON), *CHANNELS_FIRST)
