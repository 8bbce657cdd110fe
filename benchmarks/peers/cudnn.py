"""PyTorch with cuDNN. PyTorch is imported only when this peer is used."""

import gc
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..contenders import Bind, Network, Unavailable
from ..graph import Floats
from ..networks.inputs import Feeds

WARM_UP_RUNS = 3


@dataclass(frozen=True)
class CuDNN:
    """A network's twin with batch norm folded, cuDNN choosing algorithms by timing, replayed as a CUDA graph.

    Below fp32 it works channels-last, on images that are already in that layout and type.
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
        from .twins import for_inference, twin

        module = for_inference(twin(network, "cuda"))
        return lambda feeds: GraphReplay(*self.prepare(module, feeds, "cuda"))

    def prepare(self, module: Any, feeds: Feeds, device: str) -> tuple[Any, list[Any]]:
        """The module and its inputs, in this peer's type and layout."""
        import torch

        # These switches are global, but a captured graph keeps the kernels that were chosen under them.
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision == "tf32"
        form = {
            "dtype": {"fp16": torch.float16, "bf16": torch.bfloat16}.get(self.precision, torch.float32),
            "memory_format": torch.contiguous_format if self.precision == "fp32" else torch.channels_last,
        }
        module = module.to(**form)
        if self.inductor:
            torch.compiler.reset()
            importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
            module = torch.compile(module, dynamic=False)
        inputs = (torch.tensor(array, device=device) for array in feeds.values())
        inputs = (x.to(form["dtype"]) if x.is_floating_point() else x for x in inputs)
        return module, [x.to(**form) if x.dim() == 4 else x for x in inputs]


class GraphReplay:
    """One forward pass, captured as a CUDA graph."""

    def __init__(self, module: Any, inputs: Sequence[Any]) -> None:
        import torch

        self._operands = module, inputs  # The graph holds only their addresses.
        self._synchronize = torch.cuda.synchronize
        self._graph = torch.cuda.CUDAGraph()

        # Searching for algorithms, creating library handles and freeing old graphs are all illegal during a capture.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad(), torch.cuda.stream(stream):
            for _ in range(WARM_UP_RUNS):
                module(*inputs)
        torch.cuda.synchronize()
        gc.collect()

        with torch.no_grad(), torch.cuda.graph(self._graph, stream=stream):
            self._y = module(*inputs)

    def run(self) -> None:
        self._graph.replay()
        self._synchronize()

    def output(self) -> Floats:
        y: Floats = self._y.float().cpu().numpy()
        return y
