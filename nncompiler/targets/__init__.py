"""Targets: the ones that ship as data beside this file, a user's own, and that of a device present."""

from pathlib import Path

from ..ir import require
from .target import Target

__all__ = ["Target", "find_target", "shipped_targets"]


def shipped_targets() -> dict[str, Target]:
    return {path.stem: Target.read(path) for path in sorted(Path(__file__).parent.glob("*.json"))}


def find_target(spec: str, device: str | None) -> Target:
    """The target for a `--target` value. With "auto", a device that was asked for by name must exist."""
    shipped = shipped_targets()
    if spec == "auto":
        from ..runtime import devices  # Only here does compiling touch OpenCL.
        from .discovery import describe

        is_deviceless = not devices.requested_device(device) and not devices.list_devices()
        return shipped["generic"] if is_deviceless else describe(devices.select_device(device))
    if spec in shipped:
        return shipped[spec]
    require(Path(spec).is_file(), f"unknown target {spec!r}: give auto, a JSON file, or one of {', '.join(shipped)}")
    return Target.read(Path(spec))
