"""onnxruntime on the CPU: a peer, and the reference for every output."""

from functools import partial

import onnxruntime

from ..contenders import Bind, HostInference, Network
from ..graph import Floats
from ..networks.inputs import Feeds

PROVIDERS = ["CPUExecutionProvider"]


class OnnxRuntime:
    """Default settings, with NumPy arrays in and out."""

    resident = False

    def describe(self) -> str:
        return f"onnxruntime {onnxruntime.__version__} on the CPU"

    def load(self, network: Network) -> Bind:
        session = onnxruntime.InferenceSession(network.path, providers=PROVIDERS)
        return lambda feeds: HostInference(partial(_run, session, feeds))


def reference(network: Network, feeds: Feeds) -> Floats:
    """The output of the graph exactly as written: no layer is folded, fused or given another layout."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _run(onnxruntime.InferenceSession(network.path, options, providers=PROVIDERS), feeds)


def _run(session: onnxruntime.InferenceSession, feeds: Feeds) -> Floats:
    outputs: list[Floats] = session.run(None, feeds)
    return outputs[0]
