"""nncompiler as a contender, through its public interface alone."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import pyopencl as cl
import pyopencl.array as cl_array

import nncompiler

from .contenders import Bind, HostInference, Inference, Network
from .graph import Floats
from .layers import Layers
from .networks.inputs import Feeds


class DeviceInference:
    """An inference whose inputs and output stay on the device."""

    def __init__(self, model: Any, feeds: Feeds) -> None:
        self._model, self._inputs = model, [cl_array.to_device(model.queue, array) for array in feeds.values()]

    def run(self) -> None:
        self._y = self._model(*self._inputs)
        self._model.queue.finish()

    def output(self) -> Floats:
        y: Floats = self._y.get()
        return y


def bind(model: Any, feeds: Feeds, resident: bool) -> Inference:
    """A loaded bundle on these inputs. Of several outputs, only the first is looked at."""
    if resident:
        return DeviceInference(model, feeds)
    if len(model.outputs) > 1:
        return HostInference(lambda: model(*feeds.values())[0])
    return HostInference(partial(model, *feeds.values()))


def describe(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.max_compute_units} compute units, driver {device.driver_version})"


@dataclass(frozen=True)
class Ours:
    """The settings with which networks are compiled."""

    device: str | None = None
    conv: str = "auto"
    precision: str = "fp32"
    tune: bool = False

    def __str__(self) -> str:
        flags = f"--precision {self.precision} --conv {self.conv}{' --tune' * self.tune}"
        return f"nncompiler {nncompiler.__version__}, {flags}"

    def load(self, network: Network, batches: Sequence[int], resident: bool) -> Bind:
        model = self.compile(network.path, network.path.with_suffix(""), batch=list(batches))
        return partial(bind, model, resident=resident)

    def find_device(self) -> cl.Device:
        """The device that these settings select, as a one-layer model reports it."""
        nn = Layers("probe")
        model = nn.finish(nn.relu(nn.flatten(nn.input("x", 1, 1, 1))), "y")
        with TemporaryDirectory() as folder:
            path = Path(folder, "probe.onnx")
            onnx.save(model, path)
            device: cl.Device = self.compile(path, path.with_suffix(""), batch=1).queue.device
        return device

    def compile(self, path: Path, bundle: Path, **shapes: Any) -> Any:
        """The bundle, loaded."""
        nncompiler.compile(path, bundle, **shapes, **asdict(self))
        return nncompiler.load(bundle, device=self.device)
