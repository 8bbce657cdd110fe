"""The runtimes that ours is compared with."""

from collections.abc import Callable
from functools import partial

from ..contenders import Peer
from .cudnn import CuDNN
from .openvino import OpenVino
from .ort import OnnxRuntime

PEERS: dict[str, Callable[[str], Peer]] = {  # Each takes a precision.
    "onnxruntime": lambda precision: OnnxRuntime(),
    "openvino": lambda precision: OpenVino(),
    "cudnn": CuDNN,
    "inductor": partial(CuDNN, inductor=True),
}


def default_peers(gpu: bool) -> list[str]:
    if gpu:
        return ["cudnn"]
    return ["onnxruntime", "openvino"] if OpenVino.installed() else ["onnxruntime"]
