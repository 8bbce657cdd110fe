"""torchvision's DenseNet, in which each layer reads the results of all the earlier ones in its block."""

from ..graph import Tensor
from ..layers import Layers
from .blocks import pooled_head

GROWTH = 32


def densenet121(nn: Layers, x: Tensor) -> Tensor:
    x = nn.relu(nn.batch_norm("features.norm0", nn.conv("features.conv0", x, 64, 7, stride=2)))
    x = _dense_block(nn, "features.denseblock1", nn.max_pool(x, 3, stride=2, padding=1), depth=6)
    for stage, depth in enumerate([12, 24, 16], start=1):
        x = nn.average_pool(_norm_conv(nn, f"features.transition{stage}", "", x, x.channels // 2, 1), 2)
        x = _dense_block(nn, f"features.denseblock{stage + 1}", x, depth)
    return pooled_head(nn, "classifier", nn.relu(nn.batch_norm("features.norm5", x)))


def _dense_block(nn: Layers, name: str, x: Tensor, depth: int) -> Tensor:
    features = [x]
    for index in range(1, depth + 1):
        layer = f"{name}.denselayer{index}"
        y = _norm_conv(nn, layer, "1", nn.concat(*features), 4 * GROWTH, 1)
        features.append(_norm_conv(nn, layer, "2", y, GROWTH, 3))
    return nn.concat(*features)


def _norm_conv(nn: Layers, name: str, suffix: str, x: Tensor, channels: int, kernel: int) -> Tensor:
    return nn.conv(f"{name}.conv{suffix}", nn.relu(nn.batch_norm(f"{name}.norm{suffix}", x)), channels, kernel)
