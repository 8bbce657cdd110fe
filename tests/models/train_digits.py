"""Train the digit classifier, in plain NumPy. From the root of a checkout: python -m tests.models.train_digits"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import cos, pi, prod, sqrt
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import onnx
import onnxruntime
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from sklearn.datasets import load_digits

from benchmarks.layers import Layers

Array: TypeAlias = NDArray[Any]
T = TypeVar("T")

FOLDER = Path(__file__).parent
HELD_OUT = 360
EPOCHS, BATCH = 20, 32
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.05, 0.9, 5e-4
REQUIRED_ACCURACY = 0.97


class Operations(Protocol[T]):
    """The layers that both the trainer and the ONNX writer provide."""

    def conv(self, name: str, x: T, channels: int, kernel: int) -> T: ...
    def linear(self, name: str, x: T, channels: int) -> T: ...
    def batch_norm(self, name: str, x: T) -> T: ...
    def relu(self, x: T) -> T: ...
    def add(self, a: T, b: T) -> T: ...
    def max_pool(self, x: T, kernel: int, stride: int) -> T: ...
    def flatten(self, x: T, pixels: int) -> T: ...


def network(nn: Operations[T], x: T) -> T:
    def conv_norm(name: str, x: T, channels: int) -> T:
        return nn.batch_norm(f"{name}.norm", nn.conv(f"{name}.conv", x, channels, 3))

    x = nn.relu(conv_norm("stem", x, 16))
    branch = conv_norm("block.1", nn.relu(conv_norm("block.0", x, 16)), 16)
    x = nn.max_pool(nn.relu(nn.add(branch, x)), 2, stride=2)
    x = nn.max_pool(nn.relu(conv_norm("head", x, 32)), 2, stride=2)
    return nn.linear("classifier", nn.flatten(x, pixels=2 * 2), 10)


@dataclass
class Value:
    """An array, and the gradient of the loss with respect to it."""

    data: Array
    gradient: Array = field(init=False)

    def __post_init__(self) -> None:
        self.gradient = np.zeros_like(self.data)


class Trainer:
    """Runs layers in training mode, and records on a tape how to carry gradients back through each."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        self._parameters: dict[str, Value] = {}
        self._statistics: dict[str, Array] = {}
        self._tape: list[tuple[Value, Value, Callable[[Array], Array]]] = []

    def weights(self) -> dict[str, Array]:
        return {name: parameter.data for name, parameter in self._parameters.items()} | self._statistics

    def step(self, images: Array, labels: Array, rate: float) -> None:
        """One step of gradient descent with momentum on the cross-entropy."""
        logits = network(self, Value(images))
        odds = np.exp(logits.data - logits.data.max(axis=1, keepdims=True))
        logits.gradient += (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]) / len(labels)
        while self._tape:
            result, operand, pull_back = self._tape.pop()
            operand.gradient += pull_back(result.gradient)
        for parameter in self._parameters.values():
            parameter.data -= rate * (parameter.gradient + WEIGHT_DECAY * parameter.data)
            parameter.gradient *= MOMENTUM  # What remains joins the next step's gradient.

    def conv(self, name: str, x: Value, channels: int, kernel: int) -> Value:
        w = self._filters(name, (channels, x.data.shape[1], kernel, kernel))
        windows = _windows(x.data, kernel)
        return self._record(
            _contract("nchwij,ocij->nohw", windows, w.data),
            (w, lambda dy: _contract("nchwij,nohw->ocij", windows, dy)),
            (x, lambda dy: _contract("nohwij,ocij->nchw", _windows(dy, kernel), np.flip(w.data, (2, 3)))),
        )

    def linear(self, name: str, x: Value, channels: int) -> Value:
        w = self._filters(name, (channels, x.data.shape[1]))
        b = self._parameter(f"{name}.bias", lambda: np.zeros(channels))
        return self._record(
            x.data @ w.data.T + b.data,
            (w, lambda dy: dy.T @ x.data),
            (b, lambda dy: dy.sum(axis=0)),
            (x, lambda dy: dy @ w.data),
        )

    def batch_norm(self, name: str, x: Value) -> Value:
        axes, channels = (0, 2, 3), x.data.shape[1]
        scale = self._parameter(f"{name}.weight", lambda: np.ones(channels))
        shift = self._parameter(f"{name}.bias", lambda: np.zeros(channels))
        mean, variance = x.data.mean(axes), x.data.var(axes)
        for key, value in (f"{name}.running_mean", mean), (f"{name}.running_var", variance):
            self._statistics[key] = 0.95 * self._statistics.get(key, value) + 0.05 * value
        deviation = _per_channel(np.sqrt(variance + 1e-5))
        unit = (x.data - _per_channel(mean)) / deviation

        def pull_back(dy: Array) -> Array:
            centred = dy - _per_channel(dy.mean(axes)) - unit * _per_channel((dy * unit).mean(axes))
            return np.asarray(centred * _per_channel(scale.data) / deviation)

        return self._record(
            unit * _per_channel(scale.data) + _per_channel(shift.data),
            (scale, lambda dy: (dy * unit).sum(axes)),
            (shift, lambda dy: dy.sum(axes)),
            (x, pull_back),
        )

    def relu(self, x: Value) -> Value:
        return self._record(np.maximum(x.data, 0), (x, lambda dy: dy * (x.data > 0)))

    def add(self, a: Value, b: Value) -> Value:
        return self._record(a.data + b.data, (a, lambda dy: dy), (b, lambda dy: dy))

    def max_pool(self, x: Value, kernel: int, stride: int) -> Value:
        assert kernel == stride, "windows must tile the image"
        n, c, h, w = x.data.shape
        y = x.data.reshape(n, c, h // kernel, kernel, w // kernel, kernel).max(axis=(3, 5))

        def enlarge(a: Array) -> Array:
            return a.repeat(kernel, axis=2).repeat(kernel, axis=3)

        return self._record(y, (x, lambda dy: enlarge(dy) * (x.data == enlarge(y))))

    def flatten(self, x: Value, pixels: int) -> Value:
        return self._record(x.data.reshape(-1, x.data.shape[1] * pixels), (x, lambda dy: dy.reshape(x.data.shape)))

    def _record(self, data: Array, *operands: tuple[Value, Callable[[Array], Array]]) -> Value:
        result = Value(data)
        self._tape.extend((result, operand, pull_back) for operand, pull_back in operands)
        return result

    def _filters(self, name: str, shape: tuple[int, ...]) -> Value:
        return self._parameter(f"{name}.weight", lambda: self._random.normal(0, 1 / sqrt(prod(shape[1:])), shape))

    def _parameter(self, name: str, initial: Callable[[], Array]) -> Value:
        if name not in self._parameters:
            self._parameters[name] = Value(initial())
        return self._parameters[name]


def _windows(x: Array, kernel: int) -> Array:
    margin = (kernel // 2, kernel // 2)
    return sliding_window_view(np.pad(x, ((0, 0), (0, 0), margin, margin)), (kernel, kernel), axis=(2, 3))


def _contract(subscripts: str, a: Array, b: Array) -> Array:
    return np.asarray(np.einsum(subscripts, a, b, optimize=True))


def _per_channel(values: Array) -> Array:
    return values.reshape(-1, 1, 1)


def train(images: Array, labels: Array, random: np.random.Generator) -> onnx.ModelProto:
    trainer = Trainer(random)
    for epoch in range(EPOCHS):
        rate = LEARNING_RATE * (1 + cos(pi * epoch / EPOCHS)) / 2
        for rows in np.array_split(random.permutation(len(images)), len(images) // BATCH):
            trainer.step(images[rows], labels[rows], rate)
    nn = Layers("digits", trainer.weights())
    return nn.finish(network(nn, nn.input("x", 1, 8, 8)), "logits")


def main() -> None:
    digits = load_digits()
    images, labels = digits.images[:, np.newaxis], digits.target
    random = np.random.default_rng(0)
    held_out, training = np.split(random.permutation(len(images)), [HELD_OUT])
    model = train(images[training], labels[training], random)

    session = onnxruntime.InferenceSession(model.SerializeToString())
    (logits,) = session.run(None, {"x": images[held_out].astype(np.float32)})
    accuracy = np.mean(logits.argmax(axis=1) == labels[held_out])
    print(f"Held-out accuracy: {accuracy:.1%} of {HELD_OUT} digits")
    if accuracy < REQUIRED_ACCURACY:
        raise SystemExit(f"error: that is below {REQUIRED_ACCURACY:.0%}, so nothing was written")

    onnx.save(model, FOLDER / "digits.onnx")
    np.savez_compressed(
        FOLDER / "digits_heldout.npz",
        images=images[held_out].astype(np.uint8),
        labels=labels[held_out].astype(np.uint8),
    )


if __name__ == "__main__":
    main()
