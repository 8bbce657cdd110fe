"""Targets: the ones that ship as data beside this file, a user's own, and that of a device present."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from ..ir import blame, require
from .forms import Form, forms_of
from .matrix_units import MatrixUnit
from .target import Target

__all__ = ["Form", "MatrixUnit", "Target", "find_target", "forms_of", "largest_buffer", "shipped_targets"]


def shipped_targets() -> dict[str, Target]:
    return {path.stem: Target.read(path) for path in sorted(Path(__file__).parent.glob("*.json"))}


def _split_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """A `--target` value such as "mali,max_work_group=32", as the target that it names and the fields it changes."""
    name, changes = str(spec), dict[str, Any]()
    while match := re.fullmatch(r"(.+),(\w+)=([\w.+-]*)", name, re.DOTALL):
        name, field, text = match.groups()
        try:
            changes.setdefault(field, json.loads(text))
        except ValueError:
            changes.setdefault(field, text)
    return name, changes


def find_target(spec: str, device: str | None) -> Target:
    name, changes = _split_spec(spec)
    target = _named_target(name, device)
    with blame(f"target {str(spec)!r}"):
        target = target.amended(changes)
        forms_of(target)  # Refuses names that it does not have.
    return target


def _named_target(spec: str, device: str | None) -> Target:
    """With "auto", a device that was asked for by name must exist, and a driver that is installed must work."""
    shipped = shipped_targets()
    if spec == "auto":
        from ..runtime import devices  # Only here does compiling touch OpenCL.
        from .discovery import describe

        if devices.requested_device(device) or devices.list_devices() or devices.driver_fault():
            return describe(devices.select_device(device))
        note = "There is no OpenCL device, so the target is generic, which is slower: --target names another"
        logging.getLogger("nncompiler").warning(note)
        return shipped["generic"]
    if spec in shipped:
        return shipped[spec]
    require(Path(spec).is_file(), f"unknown target {spec!r}: give auto, a JSON file, or one of {', '.join(shipped)}")
    return Target.read(Path(spec))


def largest_buffer(target: Target, spec: str, device: str | None) -> int | None:
    """A shipped target of no stated memory stands for many devices, and the runner holds each to its own limit."""
    name, changes = _split_spec(spec)
    if "max_allocation" in changes:
        return target.max_allocation
    if not target.memory and (name in shipped_targets() or target in shipped_targets().values()):
        return None
    if name == "auto" and target.name not in shipped_targets():
        from ..runtime import devices  # Loads OpenCL.

        return devices.select_device(device).max_mem_alloc_size
    return target.max_allocation
