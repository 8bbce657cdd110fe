"""onnxruntime on the CPU: a peer, and the reference for every output."""

from functools import partial

import onnxruntime

from ..contenders import Bind, HostInference, Network
from ..layers import Floats
from ..networks import INPUT

PROVIDERS = ["CPUExecutionProvider"]


class OnnxRuntime:
    """Default settings, with NumPy arrays in and out."""

    resident = False

    def describe(self) -> str:
        return f"onnxruntime {onnxruntime.__version__} on the CPU"

    def load(self, network: Network) -> Bind:
        session = onnxruntime.InferenceSession(network.path, providers=PROVIDERS)
        return partial(HostInference, partial(_run, session))


def reference(network: Network, x: Floats) -> Floats:
    """The output of the graph exactly as written: no layer is folded, fused or given another layout."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _run(onnxruntime.InferenceSession(network.path, options, providers=PROVIDERS), x)


def _run(session: onnxruntime.InferenceSession, x: Floats) -> Floats:
    outputs: list[Floats] = session.run(None, {INPUT: x})
    return outputs[0]
