"""ONNX's standard backend interface: pass this module wherever a backend is wanted.

A model is compiled on its first run, and again for each new set of input shapes. An input whose values decide a shape
or the flow of control is compiled in as a constant, so each new value of it compiles again too.
"""

import shutil
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, defs, helper, numpy_helper
from onnx.backend import base

from .. import compile, load
from ..frontends.onnx import NeedsValuesError
from ..frontends.onnx.tensors import port
from ..ir import Array, CompileError, blame
from ..ir.types import format_shape
from ..runtime import devices, errors

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_BUNDLES_KEPT = 16


class _Bundle:
    """A compiled model in a folder that lives as long as it does."""

    def __init__(self, model: ModelProto, device: str | None, options: Mapping[str, Any]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="nncompiler-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        source = folder / "model.onnx"
        try:
            onnx.save(model, source)
            compile(source, folder / "bundle", device=device, **options)
        except CompileError as error:
            error.args = (str(error).removeprefix(f"{str(source)!r}: "),)  # The caller never saw that file.
            raise
        finally:
            source.unlink(missing_ok=True)
        self._model = load(folder / "bundle", device)
        self._state = self._model.new_state()  # So that random operators draw anew in each run.

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return self._model.run({spec.name: feeds[spec.name] for spec in self._model.inputs}, state=self._state)


class PreparedModel(base.BackendRep):
    def __init__(self, model: ModelProto, device: str | None, options: Mapping[str, Any]) -> None:
        self._model, self._device, self._options = model, device, options
        self._ports = {}
        for value in model.graph.input:
            with blame(f"input {value.name!r}"):
                self._ports[value.name] = port(value)
        weights = [*model.graph.initializer, *(tensor.values for tensor in model.graph.sparse_initializer)]
        defaults = {tensor.name for tensor in weights}
        self._required = [name for name in self._ports if name not in defaults]
        self._results = base.namedtupledict("Outputs", [value.name for value in model.graph.output])
        self._bundles: OrderedDict[Hashable, _Bundle] = OrderedDict()
        self._lock = threading.Lock()
        self.specialised: frozenset[str] = frozenset()  # The inputs whose values have had to be compiled in.

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name. `inputs` is one array, a sequence of them, or a dict by name."""
        if kwargs:
            raise TypeError(f"run() takes no options, but was given {list(kwargs)}: pass them to prepare()")
        feeds = self._feeds(inputs)
        with self._lock:
            bundle = self._bundle(feeds)
        outputs = bundle.run(feeds)
        return self._results(*(outputs[value.name] for value in self._model.graph.output))

    def _feeds(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(given) != len(self._required):
                raise errors.InputError(f"the model's inputs are {self._required}, but it was given {len(given)}")
            inputs = dict(zip(self._required, given, strict=True))
        if not set(self._required) <= inputs.keys() <= self._ports.keys():
            raise errors.InputError(f"the model's inputs are {self._required}, but it was given {list(inputs)}")
        feeds = {name: np.asarray(inputs[name]) for name in self._ports if name in inputs}
        for name, value in feeds.items():
            wanted = self._ports[name]
            shape = value.shape if wanted.shape is None else wanted.shape
            fixed = all(n == m for n, m in zip(shape, value.shape, strict=False) if isinstance(n, int))
            if value.dtype != wanted.dtype or value.ndim != len(shape) or not fixed:
                found = f"{value.dtype} {format_shape(value.shape)}"
                raise errors.InputError(f"input {name!r} must be {wanted.dtype} {format_shape(shape)}, not {found}")
        return feeds

    def _bundle(self, feeds: Mapping[str, Array]) -> _Bundle:
        while True:
            key = tuple((name, x.shape, name in self.specialised and x.tobytes()) for name, x in feeds.items())
            try:
                bundle = self._bundles.pop(key, None) or _Bundle(self._bound(feeds), self._device, self._options)
            except NeedsValuesError as error:
                if not error.inputs <= feeds.keys():  # It depends on a random number.
                    raise
                if error.inputs <= self.specialised:
                    raise
                self.specialised |= error.inputs
                continue
            self._bundles[key] = bundle
            if len(self._bundles) > _BUNDLES_KEPT:
                self._bundles.popitem(last=False)
            return bundle

    def _bound(self, feeds: Mapping[str, Array]) -> ModelProto:
        """The model with the shapes of `feeds`, and with the values of those that are specialised."""
        model = ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        for tensor in [tensor for tensor in graph.initializer if tensor.name in feeds]:
            graph.initializer.remove(tensor)
        for sparse in [sparse for sparse in graph.sparse_initializer if sparse.values.name in feeds]:
            graph.sparse_initializer.remove(sparse)
        for value in (value for value in graph.input if value.name in feeds):
            value.CopyFrom(_declared(value.name, feeds[value.name]))
            if value.name in self.specialised:
                graph.initializer.append(numpy_helper.from_array(feeds[value.name], value.name))
        return model


def _declared(name: str, value: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _device_spec(device: str) -> str | None:
    """ONNX's "CPU" is its default, so it stands for ours. "CUDA" is any GPU, and the rest are our own specs."""
    return {"CPU": None, "CUDA": "gpu", "CUDA:0": "gpu"}.get(device, device)


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """`kwargs` go to `nncompiler.compile`, but for the tolerances that ONNX's test runner passes along."""
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(model, _device_spec(device), options)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        opset = helper.make_opsetid("", kwargs.pop("opset_version", defs.onnx_opset_version()))
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs, strict=True))
        declared = [_declared(name, np.asarray(value)) for name, value in feeds.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, outputs), opset_imports=[opset])
        return cls.run_model(model, feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            devices.select_device(_device_spec(device))
        except errors.DeviceError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
