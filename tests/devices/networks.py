"""Two networks that are small enough to simulate instruction by instruction."""

import numpy as np

from tests.onnx_models import make_model, node


class _Layers:
    def __init__(self):
        self.nodes, self.weights, self.random = [], {}, np.random.default_rng(0)

    def add(self, op, *inputs, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(value, np.float32)
        return name

    def parameters(self, outputs, *taps):
        weights = self.random.standard_normal((outputs, *taps)) * np.sqrt(2 / np.prod(taps))
        return weights, 0.1 * self.random.standard_normal(outputs)

    def conv(self, x, channels, outputs, size, stride=1, groups=1):
        parameters = self.parameters(outputs, channels // groups, size, size)
        return self.add("Conv", x, *parameters, strides=[stride] * 2, pads=[size // 2] * 4, group=groups)

    def classify(self, x, features, shape):
        """The model, which gives probabilities and an int64 class, and its inputs."""
        scores = self.add("Gemm", self.add("Flatten", x), *self.parameters(10, features), transB=1)
        self.nodes += [node("Softmax", [scores], "y"), node("ArgMax", [scores], "label", axis=1)]
        feeds = {"x": self.random.standard_normal(shape, np.float32)}
        return make_model(self.nodes, feeds, ["y", "label"], self.weights), feeds


def mnist():
    net, x = _Layers(), "x"
    for channels, outputs, size in ((1, 4, 5), (4, 8, 3)):
        x = net.add(
            "MaxPool", net.add("Relu", net.conv(x, channels, outputs, size)), kernel_shape=[2, 2], strides=[2, 2]
        )
    return net.classify(x, 8 * 7 * 7, (1, 1, 28, 28))


def mobilenet():
    """Inverted residual blocks, with depthwise layers of stride 1 and 2."""
    net = _Layers()
    x = net.add("Clip", net.conv("x", 3, 8, 3, stride=2), 0, 6)
    for channels, outputs, stride in ((8, 12, 2), (12, 12, 1)):
        wide = net.add("Clip", net.conv(x, channels, 2 * channels, 1), 0, 6)
        wide = net.add("Clip", net.conv(wide, 2 * channels, 2 * channels, 3, stride, groups=2 * channels), 0, 6)
        projected = net.conv(wide, 2 * channels, outputs, 1)
        x = net.add("Add", x, projected) if stride == 1 else projected
    return net.classify(net.add("GlobalAveragePool", x), 12, (2, 3, 18, 18))
