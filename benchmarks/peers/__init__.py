"""The runtimes that ours is compared with."""

from collections.abc import Callable
from functools import partial

from ..contenders import Peer
from .cudnn import CuDNN
from .ort import OnnxRuntime

PEERS: dict[str, Callable[[str], Peer]] = {  # Each takes a precision.
    "onnxruntime": lambda precision: OnnxRuntime(),
    "cudnn": CuDNN,
    "inductor": partial(CuDNN, inductor=True),
}
