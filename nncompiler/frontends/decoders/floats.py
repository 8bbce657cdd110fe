"""The tensor types that are plain floats."""

from collections.abc import Sequence

import numpy as np

from ...ir import Array, Node, nn
from ...ir.types import FLOAT32

TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def matrix(type_name: str, parts: Sequence[Array]) -> Node:
    return nn.widened_weights(TYPES[type_name], np.concatenate(parts).view(TYPES[type_name]))


def dequantised(type_name: str, raw: Array) -> Array:
    return raw.view(TYPES[type_name]).astype(FLOAT32)
