"""What nnprofile finds. Times are in seconds, sizes in bytes, and a multiply-add is two operations."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from ..driver.version import __version__
from ..ir import Precision, Shape

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Timing:
    median: float
    p10: float
    p90: float
    samples: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        median, p10, p90 = map(float, np.percentile(seconds, (50, 10, 90)))
        return cls(median, p10, p90, len(seconds))

    @property
    def spread(self) -> float:
        """The range that holds four samples in five, relative to the median."""
        return (self.p90 - self.p10) / self.median


@dataclass(frozen=True)
class Work:
    """What one kernel does for some layers, summed over its `launches`."""

    kernel: str
    layers: tuple[str, ...]
    algorithm: str
    is_product: bool  # Whether tensor cores could do it.
    launches: int
    flops: int
    bytes: int
    seconds: float

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds


@dataclass(frozen=True)
class Bound:
    """The peak that allows some work the least speed, and how much of it the work reaches."""

    peak: str
    share: float


@dataclass(frozen=True)
class Peaks:
    """Operations and bytes a second. A rate is None where the device has no such arithmetic."""

    fp32: float
    fp16: float | None
    tensor_tf32: float | None
    tensor_fp16: float | None
    read_bandwidth: float
    copy_bandwidth: float

    @property
    def bandwidth(self) -> float:
        return max(self.read_bandwidth, self.copy_bandwidth)

    def for_products(self, precision: Precision) -> tuple[str, float]:
        """Sums are float at every precision, so without tensor cores the float rate is the limit."""
        halves = dict.fromkeys((Precision.FP16, Precision.BF16), self.tensor_fp16)  # The same units, at the same rate.
        rate = {Precision.TF32: self.tensor_tf32, **halves}.get(precision)
        return (f"tensor {precision}", rate) if rate else ("fp32", self.fp32)

    def bound(self, work: Work, precision: Precision) -> Bound:
        name, rate = self.for_products(precision) if work.is_product else ("fp32", self.fp32)
        bounds = Bound(name, work.flops_per_second / rate), Bound("memory", work.bytes_per_second / self.bandwidth)
        return max(bounds, key=lambda bound: bound.share)


@dataclass(frozen=True)
class Memory:
    weights: int
    arenas: int
    inputs_and_outputs: int

    @property
    def total(self) -> int:
        return self.weights + self.arenas + self.inputs_and_outputs


@dataclass(frozen=True)
class Startup:
    """From opening a bundle in a new process to its first result: with empty caches, then with filled ones."""

    cold: float
    warm: float


@dataclass(frozen=True)
class Batch:
    """One set of input shapes."""

    size: int
    shapes: Mapping[str, Shape]
    total: Timing  # From NumPy arrays to NumPy arrays.
    device: Timing  # The launches alone, from the first enqueue to the end of the last kernel.
    transfers: Timing  # The copies in and out, alone.
    memory: Memory
    startup: Startup | None
    work: Sequence[Work]
    dims: Mapping[str, int] = field(default_factory=dict)  # The extent of each range, those of state included.

    @property
    def samples_per_second(self) -> float:
        return self.size / self.total.median


@dataclass(frozen=True)
class Speeds:
    """Of a language model."""

    prompt_tokens: int
    steps: int  # Those that follow the prompt.
    prompt: Timing  # Until the first new token.
    step: Timing  # Each sample is the mean of a run of steps.
    step_bytes: int  # The weights and the cache that one reads.

    @property
    def prompt_tokens_per_second(self) -> float:
        return self.prompt_tokens / self.prompt.median

    @property
    def decode_tokens_per_second(self) -> float:
        return 1 / self.step.median

    @property
    def bytes_per_second(self) -> float:
        return self.step_bytes / self.step.median


@dataclass(frozen=True)
class Device:
    name: str
    platform: str
    driver: str


@dataclass(frozen=True)
class Profile:
    device: Device
    precision: Precision
    model: str | None = None
    batches: Sequence[Batch] = ()
    peaks: Peaks | None = None
    sweep: Sequence[Work] = ()
    speeds: Speeds | None = None

    def to_json(self) -> dict[str, Any]:
        """docs/profiling.md describes the format."""
        return {
            "format_version": FORMAT_VERSION,
            "profiler": f"nncompiler {__version__}",
            "device": asdict(self.device),
            "model": self.model,
            "precision": self.precision,
            "batches": list(map(self._batch_json, self.batches)),
            "peaks": self.peaks and asdict(self.peaks),
            "sweep": list(map(self._work_json, self.sweep)),
            **({"language": self._speeds_json(self.speeds)} if self.speeds else {}),
        }

    @property
    def share_of_bandwidth(self) -> float:
        assert self.speeds and self.peaks, "a language model is only ever measured together with the peaks"
        return self.speeds.bytes_per_second / self.peaks.bandwidth

    def bound(self, work: Work) -> Bound:
        assert self.peaks, "kernels are only ever timed together with the peaks"
        return self.peaks.bound(work, self.precision)

    def _batch_json(self, batch: Batch) -> dict[str, Any]:
        return {
            "batch": batch.size,
            "shapes": batch.shapes,
            "dims": batch.dims,
            "seconds": {name: asdict(getattr(batch, name)) for name in ("total", "device", "transfers")},
            "samples_per_second": batch.samples_per_second,
            "memory_bytes": asdict(batch.memory),
            "startup_seconds": batch.startup and asdict(batch.startup),
            "kernels": list(map(self._work_json, batch.work)),
        }

    def _speeds_json(self, speeds: Speeds) -> dict[str, Any]:
        fields = ("prompt_tokens", "steps", "prompt_tokens_per_second", "decode_tokens_per_second", "step_bytes")
        return {
            **{name: getattr(speeds, name) for name in fields},
            "seconds": {"prompt": asdict(speeds.prompt), "step": asdict(speeds.step)},
            "share_of_bandwidth": self.share_of_bandwidth,
        }

    def _work_json(self, work: Work) -> dict[str, Any]:
        fields = ("kernel", "layers", "algorithm", "launches", "flops", "bytes", "seconds")
        bound = self.bound(work)
        return {**{name: getattr(work, name) for name in fields}, "bound": bound.peak, "share_of_peak": bound.share}
