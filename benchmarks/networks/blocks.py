"""What several families of networks share."""

from collections.abc import Callable

from ..graph import Tensor
from ..layers import Layers

CLASSES = 1000

# As in a trained network, a residual branch is weaker than the shortcut it joins.
BRANCH_GAIN = 0.5

# Near unit scale SiLU magnifies any drift in scale, layer after layer. Further out it is as steady as ReLU.
SILU_GAIN = 4.0


def conv_norm(
    nn: Layers,
    name: str,
    x: Tensor,
    channels: int,
    kernel: int,
    stride: int = 1,
    groups: int = 1,
    gain: float = 1.0,
    epsilon: float = 1e-5,
) -> Tensor:
    return nn.batch_norm(f"{name}.1", nn.conv(f"{name}.0", x, channels, kernel, stride, groups=groups), gain, epsilon)


def squeeze_excite(
    nn: Layers, name: str, x: Tensor, squeezed: int, activation: Callable[[Tensor], Tensor], hard: bool = False
) -> Tensor:
    y = activation(nn.conv(f"{name}.fc1", nn.global_average_pool(x), squeezed, 1, bias=True))
    return (nn.hard_gate if hard else nn.gate)(x, by=nn.conv(f"{name}.fc2", y, x.channels, 1, bias=True))


def pooled_head(nn: Layers, name: str, x: Tensor) -> Tensor:
    return nn.linear(name, nn.flatten(nn.global_average_pool(x)), CLASSES)
