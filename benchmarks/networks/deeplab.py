"""torchvision's DeepLabV3, without its auxiliary head. It gives each pixel a logit for each class."""

from ..graph import Tensor
from ..layers import Layers
from .blocks import conv_norm
from .residual import bottleneck, trunk

SIZE, CLASSES = 520, 21
WIDTH, RATES = 256, (12, 24, 36)


def deeplabv3_resnet50(nn: Layers, x: Tensor) -> Tensor:
    y = _pyramid(nn, "classifier.0", trunk(nn, x, bottleneck, (3, 4, 6, 3), "backbone.", dilated=(2, 3)))
    y = nn.relu(nn.batch_norm("classifier.2", nn.conv("classifier.1", y, WIDTH, 3)))
    return nn.interpolate(nn.conv("classifier.4", y, CLASSES, 1, bias=True), like=x)


def _pyramid(nn: Layers, name: str, x: Tensor) -> Tensor:
    """Atrous spatial pyramid pooling: filters of several reaches side by side, from one pixel to the whole map."""
    branches = [nn.relu(conv_norm(nn, f"{name}.convs.0", x, WIDTH, 1))]
    for index, rate in enumerate(RATES, start=1):
        y = nn.conv(f"{name}.convs.{index}.0", x, WIDTH, 3, dilation=rate)
        branches.append(nn.relu(nn.batch_norm(f"{name}.convs.{index}.1", y)))
    y = nn.batch_norm(f"{name}.convs.4.2", nn.conv(f"{name}.convs.4.1", nn.global_average_pool(x), WIDTH, 1))
    branches.append(nn.interpolate(nn.relu(y), like=x))
    return nn.relu(conv_norm(nn, f"{name}.project", nn.concat(*branches), WIDTH, 1))
