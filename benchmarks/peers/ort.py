"""onnxruntime on the CPU: a peer, and the reference for every output."""

from functools import partial
from pathlib import Path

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


def reference(network: Network, feeds: Feeds, threads: int = 0) -> Floats:
    """The output of the graph exactly as written: no layer is folded, fused or given another layout."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # With 0, one for each core.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _run(onnxruntime.InferenceSession(network.path, options, providers=PROVIDERS), feeds)


def integer_reference(model: Path | bytes, feeds: Feeds) -> Feeds:
    """Every output of a quantised model. The setting that keeps sums from saturating works by a graph rewrite."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(model, options, providers=PROVIDERS)
    return {port.name: value for port, value in zip(session.get_outputs(), session.run(None, feeds), strict=True)}


def _run(session: onnxruntime.InferenceSession, feeds: Feeds) -> Floats:
    outputs: list[Floats] = session.run(None, feeds)
    return outputs[0]
