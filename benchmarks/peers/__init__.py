"""The runtimes that ours is compared with."""

from ..contenders import Peer
from .cudnn import CuDNN
from .ort import OnnxRuntime

PEERS: dict[str, Peer] = {"onnxruntime": OnnxRuntime(), "cudnn": CuDNN()}
