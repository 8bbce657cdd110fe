"""torchvision's Swin Transformer, which attends within windows of a channels-last map, and shifts them by turns."""

from dataclasses import replace

import numpy as np

from ..graph import Extent, Tensor
from ..layers import Layers
from .blocks import BRANCH_GAIN, pooled_head
from .convnext import CHANNELS_FIRST, CHANNELS_LAST

PATCH, PATCHES = 4, 56
WINDOW, SHIFT = 7, 3
TOKENS = WINDOW * WINDOW
HEAD_SIZE = 32
EPSILON = 1e-5
MASKED = -100


def swin_t(nn: Layers, x: Tensor) -> Tensor:
    batch = nn.extent(x, 0)
    x = nn.conv("features.0.0", x, 96, PATCH, stride=PATCH, padding=0, bias=True)
    x = nn.layer_norm("features.0.2", nn.transpose(x, *CHANNELS_LAST), EPSILON)
    for stage, depth in enumerate([2, 2, 6, 2]):
        if stage > 0:
            x = _merge_patches(nn, f"features.{2 * stage}", x)
        side = PATCHES >> stage
        for block in range(depth):
            name, shifted = f"features.{2 * stage + 1}.{block}", block % 2 == 1 and side > WINDOW
            y = nn.layer_norm(f"{name}.norm1", x, EPSILON)
            x = nn.add(x, _in_windows(nn, f"{name}.attn", y, batch, side, shifted))
            y = nn.gelu(nn.project(f"{name}.mlp.0", nn.layer_norm(f"{name}.norm2", x, EPSILON), 4 * x.channels))
            x = nn.add(x, nn.project(f"{name}.mlp.3", y, x.channels, BRANCH_GAIN))
    return pooled_head(nn, "head", nn.transpose(nn.layer_norm("norm", x, EPSILON), *CHANNELS_FIRST))


def _merge_patches(nn: Layers, name: str, x: Tensor) -> Tensor:
    x = _pad(nn, x)
    corners = [nn.slice(nn.slice(x, 1, row, step=2), 2, column, step=2) for column in (0, 1) for row in (0, 1)]
    y = replace(x, name=nn.node("Concat", *(corner.name for corner in corners), axis=-1), channels=4 * x.channels)
    return nn.multiply(f"{name}.reduction", nn.layer_norm(f"{name}.norm", y, EPSILON), 2 * x.channels)


def _in_windows(nn: Layers, name: str, x: Tensor, batch: Extent, side: int, shifted: bool) -> Tensor:
    across, channels = side // WINDOW, x.channels
    x = _pad(nn, x)
    if shifted:
        x = nn.roll(nn.roll(x, 1, -SHIFT), 2, -SHIFT)
    x = nn.transpose(nn.reshape(x, batch, across, WINDOW, across, WINDOW, channels), 0, 1, 3, 2, 4, 5)
    x = _attention(nn, name, nn.reshape(x, -1, TOKENS, channels), batch, side, shifted)
    x = nn.transpose(nn.reshape(x, batch, across, across, WINDOW, WINDOW, channels), 0, 1, 3, 2, 4, 5)
    x = nn.reshape(x, batch, side, side, channels)
    if shifted:
        x = nn.roll(nn.roll(x, 1, SHIFT), 2, SHIFT)
    return nn.slice(nn.slice(x, 1, 0, side), 2, 0, side)


def _attention(nn: Layers, name: str, x: Tensor, batch: Extent, side: int, shifted: bool) -> Tensor:
    """On [window, token, channel]."""
    windows, heads = nn.extent(x, 0), x.channels // HEAD_SIZE
    packed = nn.reshape(nn.project(f"{name}.qkv", x, 3 * x.channels), windows, TOKENS, 3, heads, HEAD_SIZE)
    packed = nn.transpose(packed, 2, 0, 3, 1, 4)
    query, key, value = (nn.select(packed, axis=0, index=index) for index in range(3))
    scores = nn.apply(
        "MatMul", nn.apply("Mul", query, nn.constant(HEAD_SIZE**-0.5)), nn.transpose(key, 0, 1, 3, 2).name
    )
    scores = nn.apply("Add", scores, _position_bias(nn, name, heads))
    if shifted:
        scores = nn.apply("Add", nn.reshape(scores, batch, -1, heads, TOKENS, TOKENS), _seam_mask(nn, side))
        scores = nn.reshape(scores, -1, heads, TOKENS, TOKENS)
    y = Tensor(nn.node("MatMul", nn.node("Softmax", scores.name, axis=-1), value.name), x.channels, 1 / 2)
    y = nn.reshape(nn.transpose(y, 0, 2, 1, 3), windows, TOKENS, x.channels)
    return nn.project(f"{name}.proj", y, x.channels, BRANCH_GAIN)


def _position_bias(nn: Layers, name: str, heads: int) -> str:
    """Each head has a parameter for each offset from one token of a window to another."""
    nn.scope, reach = name, 2 * WINDOW - 1
    rows, columns = (np.subtract.outer(at, at) + WINDOW - 1 for at in np.divmod(np.arange(TOKENS), WINDOW))
    table = Tensor(nn.parameter("relative_position_bias_table", (reach * reach, heads), -1, 1), heads)
    bias = nn.reshape(nn.apply("Gather", table, nn.integers((rows * reach + columns).ravel())), TOKENS, TOKENS, -1)
    return nn.node("Unsqueeze", nn.transpose(bias, 2, 0, 1).name, nn.integers([0]))


def _seam_mask(nn: Layers, side: int) -> str:
    """Parts the tokens that share a window only because the map was rolled. It is [1, window, 1, token, token]."""
    bands, across = np.digitize(np.arange(side), [side - WINDOW, side - SHIFT]), side // WINDOW
    regions = nn.reshape(Tensor(nn.constant(np.add.outer(3 * bands, bands)), 0), across, WINDOW, across, WINDOW)
    regions = nn.reshape(nn.transpose(regions, 0, 2, 1, 3), -1, TOKENS)
    apart = nn.node("Sub", *(nn.node("Unsqueeze", regions.name, nn.integers([axis])) for axis in (1, 2)))
    mask = nn.node("Where", nn.node("Equal", apart, nn.constant(0)), nn.constant(0), nn.constant(MASKED))
    return nn.node("Unsqueeze", mask, nn.integers([0, 2]))


def _pad(nn: Layers, x: Tensor) -> Tensor:
    """Maps are padded to whole windows and pairs. At this size that adds nothing, but an export keeps the node."""
    return nn.apply("Pad", x, nn.integers([0] * 8), mode="constant")
