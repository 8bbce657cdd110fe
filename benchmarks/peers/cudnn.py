"""PyTorch with cuDNN. PyTorch is imported only when this peer is used."""

import gc
import importlib
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import onnx
from onnx import numpy_helper

from ..contenders import Bind, Network, Unavailable
from ..layers import Floats

WARM_UP_RUNS = 3


@dataclass(frozen=True)
class CuDNN:
    """torchvision's model with batch norm folded, cuDNN choosing algorithms by timing, replayed as a CUDA graph.

    Below fp32 it works channels-last, on an input that is already in that layout and type.
    `inductor` passes the model through torch.compile, with freezing, first.
    """

    precision: str = "fp32"
    inductor: bool = False
    resident = True

    def describe(self) -> str:
        try:
            import torch
            import torchvision
        except ImportError as error:
            raise Unavailable(f"the cuDNN peer needs torch and torchvision ({error})") from error
        if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
            raise Unavailable(f"PyTorch {torch.__version__} finds no CUDA device, or no cuDNN")
        return (
            f"{'torch.compile with ' * self.inductor}cuDNN {torch.backends.cudnn.version()} {self.precision} "
            f"(PyTorch {torch.__version__}, torchvision {torchvision.__version__}) on {torch.cuda.get_device_name()}"
        )

    def load(self, network: Network) -> Bind:
        return partial(self._capture, _fold_batch_norms(_torchvision_model(network, "cuda")))

    def _capture(self, module: Any, x: Floats) -> "GraphReplay":
        import torch

        # These switches are global, but a captured graph keeps the kernels that were chosen under them.
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"
        form = {
            "dtype": torch.float16 if self.precision == "fp16" else torch.float32,
            "memory_format": torch.contiguous_format if self.precision == "fp32" else torch.channels_last,
        }
        module = module.to(**form)
        if self.inductor:
            torch.compiler.reset()
            importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
            module = torch.compile(module, dynamic=False)
        return GraphReplay(module, torch.tensor(x, device="cuda").to(**form))


class GraphReplay:
    """One forward pass, captured as a CUDA graph."""

    def __init__(self, module: Any, x: Any) -> None:
        import torch

        self._operands = module, x  # The graph holds only their addresses.
        self._synchronize = torch.cuda.synchronize
        self._graph = torch.cuda.CUDAGraph()

        # Searching for algorithms, creating library handles and freeing old graphs are all illegal during a capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad(), torch.cuda.stream(stream):
            for _ in range(WARM_UP_RUNS):
                module(x)
        torch.cuda.synchronize()
        gc.collect()

        with torch.no_grad(), torch.cuda.graph(self._graph, stream=stream):
            self._y = module(x)

    def run(self) -> None:
        self._graph.replay()
        self._synchronize()

    def output(self) -> Floats:
        y: Floats = self._y.float().cpu().numpy()
        return y


def _torchvision_model(network: Network, device: str) -> Any:
    import torch
    import torchvision

    with torch.device(device):  # Drawing the initial weights on the host would take seconds.
        module = torchvision.models.get_model(network.name, weights=None)
    initializers = onnx.load(network.path).graph.initializer
    module.load_state_dict({tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in initializers})
    return module.eval().requires_grad_(False)


def _fold_batch_norms(module: Any) -> Any:
    """In torchvision's classifiers, each batch norm is the next sibling of the convolution that feeds it."""
    from torch import nn
    from torch.nn.utils.fusion import fuse_conv_bn_eval

    for parent in list(module.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return module
