"""Write small quantised models, one call for each layer."""

import numpy as np
from onnx import helper

from tests.kernels.contractions import normal
from tests.kernels.quantised import levels
from tests.onnx_models import make_model, node


class Net:
    """Tensors are names. An array in place of one is a weight, and a Python float is a float32."""

    def __init__(self):
        self.random, self.nodes, self.feeds, self.weights = np.random.default_rng(0), [], {}, {}

    def _name(self, value):
        if isinstance(value, str):
            return value
        name = f"w{len(self.weights)}"
        self.weights[name] = np.float32(value) if type(value) is float else value
        return name

    def __call__(self, op, *inputs, outputs=1, **attributes):
        names = [f"{op}{len(self.nodes)}_{number}" for number in range(outputs)]
        self.nodes.append(node(op, list(map(self._name, inputs)), names, name=f"{op}{len(self.nodes)}", **attributes))
        return names if outputs > 1 else names[0]

    def contrib(self, op, *inputs, **attributes):
        return self(op, *inputs, domain="com.microsoft", **attributes)

    def feed(self, value):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(value)
        return name

    def floats(self, *shape):
        return self.feed(normal(self.random, *shape))

    def bytes(self, *shape, dtype=np.uint8):
        return self.feed(levels(self.random, dtype, *shape))

    def q(self, x, scale=0.0317, zero=np.uint8(101), **attributes):  # noqa: B008
        return self("QuantizeLinear", x, scale, zero, **attributes)

    def dq(self, x, scale=0.0317, zero=np.uint8(101), **attributes):  # noqa: B008
        return self("DequantizeLinear", x, scale, zero, **attributes)

    def qdq(self, x, *parameters, **attributes):
        return self.dq(self.q(x, *parameters, **attributes), *parameters, **attributes)

    def real(self, *shape):
        """An input of bytes, dequantised."""
        return self.dq(self.bytes(*shape))

    def scales(self, count):
        return np.float32(self.random.uniform(0.001, 0.003, count))

    def filters(self, *shape, axis=0):
        """Symmetric weights, with a scale for each slice along `axis`."""
        values, count = levels(self.random, np.int8, *shape), shape[axis]
        return self.dq(values, self.scales(count), np.zeros(count, np.int8), axis=axis)

    def conv(self, x, channels=8, filters=8, size=3):
        return self("Conv", x, self.filters(filters, channels, size, size), pads=[size // 2] * 4)

    def model(self, outputs, **options):
        outputs = [outputs] if isinstance(outputs, str) else outputs
        model = make_model(self.nodes, self.feeds, outputs, self.weights, opset=21, **options)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model
