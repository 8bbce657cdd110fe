"""The classic U-Net, with padded convolutions and batch norm. It gives one logit for each pixel."""

from ..graph import Tensor
from ..layers import Layers

SIZE = 256
WIDTHS = (32, 64, 128, 256)


def unet(nn: Layers, x: Tensor) -> Tensor:
    skips = []
    for level, channels in enumerate(WIDTHS, start=1):
        skips.append(_double_conv(nn, f"encoder{level}", x, channels))
        x = nn.max_pool(skips[-1], 2, stride=2)
    x = _double_conv(nn, "bottleneck", x, 2 * x.channels)
    for level, skip in reversed(list(enumerate(skips, start=1))):
        x = nn.conv_transpose(f"upconv{level}", x, skip.channels, stride=2)
        x = _double_conv(nn, f"decoder{level}", nn.concat(x, skip), skip.channels)
    return nn.conv("head", x, 1, 1, bias=True)


def _double_conv(nn: Layers, name: str, x: Tensor, channels: int) -> Tensor:
    for index in 1, 2:
        x = nn.relu(nn.batch_norm(f"{name}.norm{index}", nn.conv(f"{name}.conv{index}", x, channels, 3)))
    return x
