"""Where the marks of a profile's charts go. templates/report draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor, log, log10
from typing import Self

from ...profiling.results import Profile, Work
from .sheets import figure, giga, layers_of, method_of, milliseconds, shapes_of

WIDTH, HEIGHT = 540, 300
LEFT, RIGHT, TOP, BOTTOM = 58, WIDTH - 18, 14, HEIGHT - 44
_ALGORITHMS = ("gemm", "winograd", "depthwise", "direct")  # Each has a colour. The others share one.


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]
    low: float
    high: float
    pixels: tuple[int, int]
    is_logarithmic: bool

    @classmethod
    def from_zero(cls, title: str, largest: float, pixels: tuple[int, int]) -> Self:
        unit = 10.0 ** floor(log10(largest / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= largest)
        ticks = [step * number for number in range(ceil(1.05 * largest / step) + 1)]
        return cls(title, ticks, 0, ticks[-1], pixels, False)

    @classmethod
    def decades(cls, title: str, values: Sequence[float], pixels: tuple[int, int]) -> Self:
        low, high = min(values) / 1.6, max(values) * 1.6
        factors = (1, 3) if high / low < 1e4 else (1,)
        ticks = [factor * 10.0**power for power in range(floor(log10(low)), ceil(log10(high))) for factor in factors]
        return cls(title, [tick for tick in ticks if low <= tick <= high], low, high, pixels, True)

    def __call__(self, value: float) -> float:
        scale = log if self.is_logarithmic else float
        fraction = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return round(self.pixels[0] + fraction * (self.pixels[1] - self.pixels[0]), 1)

    @property
    def labels(self) -> list[tuple[float, str]]:
        return [(self(tick), f"{tick:,.0f}" if tick >= 100 else f"{tick:g}") for tick in self.ticks]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    radius: float
    kind: str
    title: str


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]
    kind: str
    label: str = ""  # Written at the left edge, level with its last point.


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: Sequence[Line]
    dots: Sequence[Dot]
    legend: dict[str, str]  # The meaning of each kind of mark.


def kind_of(work: Work) -> str:
    return work.algorithm if work.algorithm in _ALGORITHMS else "other"


def batch_curve(profile: Profile) -> Chart:
    """Throughput against batch size. Inputs that differ in more than their batch get lines of their own."""
    sizes = sorted({max(batch.size, 1) for batch in profile.batches})
    x = Axis("Batch size", sizes, sizes[0] / 1.25, sizes[-1] * 1.25, (LEFT, RIGHT), True)
    fastest = max(max(b.size, 1) / min(b.device.median, b.total.median) for b in profile.batches)
    y = Axis.from_zero("Samples a second", fastest, (BOTTOM, TOP))
    series: dict[tuple[str, object], list[Dot]] = {}
    for kind in ("device", "total"):
        for batch in profile.batches:
            seconds, rest = getattr(batch, kind).median, tuple(shape[1:] for shape in batch.shapes.values())
            title = f"{shapes_of(batch)}: {milliseconds(seconds)} ms, {figure(batch.size / seconds)} a second"
            dot = Dot(x(max(batch.size, 1)), y(batch.size / seconds), 3.5, kind, title)
            series.setdefault((kind, rest), []).append(dot)
    lines = [Line([(dot.x, dot.y) for dot in dots], kind) for (kind, _), dots in series.items()]
    legend = {"total": "with copies", "device": "on the device"}
    return Chart("Throughput", x, y, lines, [dot for dots in series.values() for dot in dots], legend)


def roofline(works: Sequence[Work], profile: Profile) -> Chart:
    """Each kernel's rate against its operations a byte, under the peaks. A dot's area grows with its time."""
    assert profile.peaks
    roofs = dict([("fp32", profile.peaks.fp32), profile.peaks.for_products(profile.precision)])
    bandwidth = profile.peaks.bandwidth
    drawn = sorted((work for work in works if work.flops and work.bytes), key=lambda work: -work.seconds)
    ridges = [factor * rate / bandwidth for rate in roofs.values() for factor in (0.1, 8)]
    x = Axis.decades("Operations a byte", [*ridges, *(work.flops / work.bytes for work in drawn)], (LEFT, RIGHT))
    rates = [*roofs.values(), 1.6 * x.low * bandwidth, *(work.flops_per_second for work in drawn)]
    y = Axis.decades("GFLOP/s", [rate / 1e9 for rate in rates], (BOTTOM, TOP))

    def roof(name: str, rate: float) -> Line:
        corners = ((x.low, x.low * bandwidth), (rate / bandwidth, rate), (x.high, rate))
        label = f"{name} {giga(rate)} GFLOP/s, {giga(bandwidth)} GB/s"
        return Line([(x(intensity), y(height / 1e9)) for intensity, height in corners], "roof", label)

    def dot(work: Work) -> Dot:
        title = f"{layers_of(work)} ({method_of(work)}): {milliseconds(work.seconds)} ms"
        radius = round(2.5 + 6.5 * (work.seconds / drawn[0].seconds) ** 0.5, 1)
        return Dot(x(work.flops / work.bytes), y(work.flops_per_second / 1e9), radius, kind_of(work), title)

    legend = {kind: kind for kind in (*_ALGORITHMS, "other") if kind in map(kind_of, works)}
    return Chart("Roofline", x, y, [roof(*pair) for pair in roofs.items()], list(map(dot, drawn)), legend)
