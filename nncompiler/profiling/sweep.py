"""Typical matrix products, convolutions and their gradients, through the compiler, to set beside a device's peaks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np
import pyopencl as cl

from ..driver.compilation import Compilation
from ..driver.options import Options
from ..driver.stages import simplify
from ..ir import Graph, Node, Precision, Shape, TensorType, build, nn
from ..ir.nn.gradients import conv_data_gradient, conv_filter_gradient
from ..ir.ops import Sliding
from ..ir.types import FLOAT32
from .measure import time_kernels
from .results import Peaks, Work
from .subjects import compiled

DEFAULT_BATCHES = (16,)
_LONGEST_SECONDS = 0.1  # At the device's peak. Anything longer would only repeat what a smaller shape has shown.


def _weights(*shape: int) -> Node:
    return build.constant(np.random.default_rng(0).random(shape, np.float32) - np.float32(0.5))


def _image(builder: build.GraphBuilder, name: str, batch: int, channels: int, size: int) -> Node:
    image = build.move_axis(builder.input(name, TensorType(FLOAT32, (batch, size, size, channels))), 3, 1)
    builder.label("input", [image])
    return image


@dataclass(frozen=True)
class Gemm:
    """m rows of k activations, by k x n weights."""

    m: int
    n: int
    k: int

    @property
    def name(self) -> str:
        return f"gemm {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def elements(self) -> int:
        return self.m * self.k + self.k * self.n + self.m * self.n

    def graph(self) -> Graph:
        builder = build.GraphBuilder()
        y = build.matmul(builder.input("x", TensorType(FLOAT32, (self.m, self.k))), _weights(self.k, self.n))
        builder.label(self.name, [y])
        return builder.finish({"y": y})


@dataclass(frozen=True)
class Conv:
    """A padded, square convolution. It is channels-last at both ends, as it would be inside a network."""

    batch: int
    size: int
    channels: int
    filters: int
    kernel: int
    stride: int = 1
    groups: int = 1

    @property
    def name(self) -> str:
        kind, stride = "conv" if self.groups == 1 else "depthwise", f"/{self.stride}" if self.stride > 1 else ""
        image = f"{self.batch}x{self.channels}x{self.size}x{self.size}"
        return f"{kind} {self.kernel}x{self.kernel}{stride} {image} to {self.filters}"

    @property
    def weight_shape(self) -> Shape:
        return self.filters, self.channels // self.groups, self.kernel, self.kernel

    @property
    def window(self) -> list[Sliding]:
        return [Sliding(self.kernel, self.stride, before=self.kernel // 2, after=self.kernel // 2)] * 2

    @property
    def _pixels(self) -> int:
        return self.batch * (self.size // self.stride) ** 2

    @property
    def flops(self) -> int:
        return 2 * self._pixels * prod(self.weight_shape)

    @property
    def elements(self) -> int:
        return self.batch * self.size**2 * self.channels + prod(self.weight_shape) + self._pixels * self.filters

    def graph(self) -> Graph:
        builder = build.GraphBuilder()
        x = _image(builder, "x", self.batch, self.channels, self.size)
        y = nn.conv(x, _weights(*self.weight_shape), None, self.window, self.groups)
        builder.label(self.name, [y])
        return builder.finish({"y": build.move_axis(y, 1, 3)})


@dataclass(frozen=True)
class Gradient:
    """The gradient of a convolution's input or of its weights. As in training, the weights arrive at run time."""

    conv: Conv
    of: Literal["data", "filter"]

    @property
    def name(self) -> str:
        return f"backward-{self.of} {self.conv.name}"

    @property
    def flops(self) -> int:
        return self.conv.flops

    @property
    def elements(self) -> int:
        return self.conv.elements

    def graph(self) -> Graph:
        builder, conv = build.GraphBuilder(), self.conv
        dy = _image(builder, "dy", conv.batch, conv.filters, conv.size // conv.stride)
        if self.of == "data":
            w = builder.input("w", TensorType(FLOAT32, conv.weight_shape))
            shape = conv.batch, conv.channels, conv.size, conv.size
            y = build.move_axis(conv_data_gradient(dy, w, conv.window, conv.groups, shape), 1, 3)
        else:
            x = _image(builder, "x", conv.batch, conv.channels, conv.size)
            y = conv_filter_gradient(x, dy, conv.window, conv.groups)
        builder.label(self.name, [y])
        return builder.finish({"y": y})


Problem = Gemm | Conv | Gradient


def problems(batches: Sequence[int], peaks: Peaks, precision: Precision) -> list[Problem]:
    """Square products, dense layers, and layers of ResNet and MobileNet, as far as the device is fast enough."""
    _, rate = peaks.for_products(precision)
    return [problem for problem in _problems(batches) if problem.flops / rate <= _LONGEST_SECONDS]


def _problems(batches: Sequence[int]) -> Iterator[Problem]:
    yield from (Gemm(size, size, size) for size in (256, 512, 1024, 2048, 4096))
    yield from (Gemm(rows, 4096, 4096) for rows in (1, 64))
    for batch in batches or DEFAULT_BATCHES:
        yield Conv(batch, 224, 3, 64, 7, stride=2)
        yield from (Conv(batch, size, wide, wide, 3) for size, wide in ((56, 64), (28, 128), (14, 256), (7, 512)))
        yield Conv(batch, 56, 128, 128, 3, stride=2)
        yield Conv(batch, 56, 64, 256, 1)
        yield Conv(batch, 14, 1024, 256, 1)
        yield Conv(batch, 56, 144, 144, 3, groups=144)
        for conv in (
            Conv(batch, 28, 128, 128, 3),
            Conv(batch, 56, 128, 128, 3, stride=2),
            Conv(batch, 14, 1024, 256, 1),
            Conv(batch, 56, 144, 144, 3, groups=144),
        ):
            yield from (Gradient(conv, "data"), Gradient(conv, "filter"))


def solve(problem: Problem, device: cl.Device, options: Options, seconds: float) -> Work:
    """Operations and bytes are those of the definition, whatever the algorithm, so that the rates can be compared."""
    graph = problem.graph()
    with compiled(Compilation.of(simplify(graph, fuse=options.fuse)), options) as case:
        parts = [work for work in time_kernels(case, device, seconds) if problem.name in work.layers]
    return Work(
        kernel=max(parts, key=lambda work: work.seconds).kernel,
        layers=(problem.name,),
        algorithm=max(parts, key=lambda work: work.flops).algorithm,
        is_product=any(work.is_product for work in parts),
        launches=sum(work.launches for work in parts),
        flops=problem.flops,
        bytes=problem.elements * (options.precision or Precision.FP32).storage.itemsize,
        seconds=sum(work.seconds for work in parts),
    )
