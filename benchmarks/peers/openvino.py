"""OpenVINO on the CPU. It is imported only when this peer is used."""

import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

from ..contenders import Bind, HostInference, Network, Unavailable
from ..networks.inputs import Feeds


class OpenVino:
    """Default settings, with NumPy arrays in and out, compiled for the shapes that it is given.

    It is held to fp32: left alone, it computes in bf16 on a CPU that can.
    """

    resident = False

    @staticmethod
    def installed() -> bool:
        return find_spec("openvino") is not None

    def describe(self) -> str:
        return f"OpenVINO {_runtime().__version__.partition('-')[0]} fp32 on the CPU"

    def load(self, network: Network) -> Bind:
        return partial(_compile, network)


def _compile(network: Network, feeds: Feeds) -> HostInference:
    core = _runtime().Core()
    model = core.read_model(network.path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    compiled = core.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return HostInference(lambda: compiled(feeds)[0])


def _runtime() -> Any:
    """The package without its model converter, which sends usage telemetry as soon as it is imported."""
    for name in "openvino.tools.ovc", "openvino_telemetry":
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Importing it now raises ImportError.
    try:
        import openvino
    except ImportError as error:
        raise Unavailable(f"the openvino peer needs `pip install openvino` ({error})") from error
    return openvino
