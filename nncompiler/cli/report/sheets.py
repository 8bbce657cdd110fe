"""A profile's tables, as text that the terminal and the page both show."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log10

from rich.filesize import decimal

from ...ir.types import format_shape
from ...profiling.results import Batch, Peaks, Profile, Speeds, Work


@dataclass(frozen=True)
class Sheet:
    """A column whose title starts with ">" holds numbers."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def figure(value: float) -> str:
    """Three significant digits or a whole number, never an exponent."""
    return f"{value:,.{min(max(2 - floor(log10(value)), 0), 6)}f}" if value > 0 else "0"


def milliseconds(seconds: float) -> str:
    return figure(1e3 * seconds)


def giga(rate: float) -> str:
    return f"{rate / 1e9:,.{int(rate < 1e11)}f}"


def varies_beyond_batch(profile: Profile) -> bool:
    """Or could: where the bundle serves a range, the batch size does not say what was measured."""
    batches = profile.batches
    return len({batch.size for batch in batches}) < len(batches) or any(batch.dims for batch in batches)


def shapes_of(batch: Batch) -> str:
    shapes = " ".join(f"{name}={format_shape(shape)}" for name, shape in batch.shapes.items())
    dims = " ".join(f"{name}={extent}" for name, extent in batch.dims.items())
    return f"{shapes} ({dims})" if dims else shapes


def layers_of(work: Work) -> str:
    """The first layer names the rest well enough; the page and the JSON list them all."""
    first, *rest = work.layers or ("(copy)",)
    return f"{first} +{len(rest)}" if rest else first


def method_of(work: Work) -> str:
    """The algorithm, and which of its stages this is if the kernel's name says so."""
    stage = work.kernel.partition("_")[2]
    name = stage.replace("_", " ") if stage.startswith(work.algorithm) else work.algorithm
    return f"{name} x{work.launches}" if work.launches > 1 else name


def batch_sheet(profile: Profile) -> Sheet:
    columns = [
        ">Batch",
        ">Total\nms",
        ">Spread",
        ">Sample\nms",
        ">Samples\n/s",
        ">Device\nms",
        ">Copies\nms",
        ">Memory",
    ]
    rows = [
        [
            str(batch.size),
            milliseconds(batch.total.median),
            f"{batch.total.spread:.1%}",
            milliseconds(batch.total.median / max(batch.size, 1)),
            figure(batch.samples_per_second),
            milliseconds(batch.device.median),
            milliseconds(batch.transfers.median),
            decimal(batch.memory.total),
            *((f"{batch.startup.cold:.2f}", f"{batch.startup.warm:.2f}") if batch.startup else ()),
            *([shapes_of(batch)] if varies_beyond_batch(profile) else ()),
        ]
        for batch in profile.batches
    ]
    columns += [">Cold\ns", ">Warm\ns"] if profile.batches[0].startup else []
    columns += ["Inputs"] if varies_beyond_batch(profile) else []
    return Sheet(columns, rows)


def speed_sheet(speeds: Speeds, profile: Profile) -> Sheet:
    share, count = profile.share_of_bandwidth, speeds.prompt_tokens
    phases = (
        ("Prompt", count, speeds.prompt_tokens_per_second, speeds.prompt),
        (f"Decode after {count}", speeds.steps, speeds.decode_tokens_per_second, speeds.step),
    )
    rows = [[name, str(tokens), figure(rate), f"{timing.spread:.1%}"] for name, tokens, rate, timing in phases]
    notes = [
        f"A step reads {decimal(speeds.step_bytes)} in {milliseconds(speeds.step.median)} ms: "
        f"{giga(speeds.bytes_per_second)} GB/s, or {share:.0%} of the device's bandwidth."
    ]
    return Sheet(("Phase", ">Tokens", ">Tokens\n/s", ">Spread"), rows, notes + [_FROM_CACHE] * (share >= 1.005))


_FROM_CACHE = "Above 100% of memory, the data came from a cache."
_RATE_COLUMNS = (">ms", ">GFLOP/s", ">GB/s", ">Of peak", "Bound")


def _rates(work: Work, profile: Profile) -> list[str]:
    bound = profile.bound(work)
    rates = giga(work.flops_per_second), giga(work.bytes_per_second)
    return [f"{1e3 * work.seconds:.4f}", *rates, f"{bound.share:.0%}", bound.peak]


def _excess_notes(works: Sequence[Work], profile: Profile) -> list[str]:
    """Say why a share can pass 100%, where one does."""

    def cause(work: Work) -> str:
        if profile.bound(work).peak == "memory":
            return _FROM_CACHE
        if work.algorithm == "winograd" and work in profile.sweep:
            return "Winograd can pass 100%: it needs fewer operations than the definition, whose operations count here."
        return "Above 100% of an arithmetic peak, the machine was busy or the kernel has faster instructions."

    return sorted({cause(work) for work in works if profile.bound(work).share >= 1.005})


def kernel_sheet(batch: Batch, profile: Profile) -> Sheet:
    total = sum(work.seconds for work in batch.work)
    rows = [
        [layers_of(work), method_of(work), f"{work.seconds / total:.1%}", *_rates(work, profile)] for work in batch.work
    ]
    summary = f"{sum(work.launches for work in batch.work)} launches take {milliseconds(total)} ms."
    notes = _excess_notes(batch.work, profile)
    return Sheet(("Layers", "Algorithm", ">Time", *_RATE_COLUMNS), rows, [summary, *notes])


def sweep_sheet(profile: Profile) -> Sheet:
    rows = [[layers_of(work), work.algorithm, *_rates(work, profile)] for work in profile.sweep]
    notes = _excess_notes(profile.sweep, profile)
    return Sheet(("Problem", "Algorithm", *_RATE_COLUMNS), rows, notes)


def peak_sheet(peaks: Peaks) -> Sheet:
    def arithmetic(name: str, rate: float | None, otherwise: str = "") -> list[str]:
        return [name, giga(rate), "GFLOP/s"] if rate else [name, "none", otherwise]

    rows = [
        arithmetic("fp32", peaks.fp32),
        arithmetic("fp16", peaks.fp16, "the device has no cl_khr_fp16"),
        arithmetic("tensor tf32", peaks.tensor_tf32, "the device has no mma.sync for it"),
        arithmetic("tensor fp16", peaks.tensor_fp16, "the device has no mma.sync for it"),
        ["memory, reading", giga(peaks.read_bandwidth), "GB/s"],
        ["memory, copying", giga(peaks.copy_bandwidth), "GB/s"],
    ]
    return Sheet(("Peak", ">Rate", ""), rows)
