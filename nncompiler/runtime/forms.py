"""Choosing among a bundle's forms: the first that suits the device, builds on it and passes its checks."""

import logging
import os
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyopencl as cl

from .bundle import Prebuilt, forms_in
from .devices import check_requirements, understates_kernel_limits, unfit
from .errors import BundleError, DeviceError
from .memory import Weights, finish, load_weights
from .plans import Plan
from .programs import Programs
from .quirks import Forms


class Loaded(NamedTuple):
    manifest: dict[str, Any]  # As if the bundle had only this form.
    programs: Programs
    weights: Weights


def load_form(
    queue: cl.CommandQueue,
    manifest: dict[str, Any],
    sources: Mapping[str, str],
    weights: BinaryIO,
    prebuilt: Mapping[str, Prebuilt] | None,
    name: str | None,
) -> Loaded:
    def load(form: dict[str, Any], *, can_give_way: bool) -> Loaded:
        check_requirements(queue.device, form["requires"])
        programs = Programs(queue, sources, form["target"]["kernels_per_program"], prebuilt)
        for check in form.get("checks", ()):
            _run_check(queue, check, programs, weights)
        if can_give_way and form["requires"]["work_group"] > 1 and not understates_kernel_limits(queue.device):
            _build_every_plan(queue, form, programs)
        return Loaded(form, programs, load_weights(queue, weights, form["weights"]))

    *preferred, last = _candidates(queue.device, manifest, name)
    for form in preferred:
        try:
            return load(form, can_give_way=True)
        except (DeviceError, cl.Error) as reason:
            first_line = str(reason).partition("\n")[0].removesuffix(":")
            logging.getLogger("nncompiler").warning(Forms.SKIPPED, form["name"], queue.device.name.strip(), first_line)
    try:
        return load(last, can_give_way=False)
    except DeviceError as reason:
        raise unfit(queue.device, last, reason) from None


def _candidates(device: cl.Device, manifest: dict[str, Any], name: str | None) -> list[dict[str, Any]]:
    """The form that is asked for, or else those that suit the device, and the last."""
    forms = forms_in(manifest)
    name = name or (os.environ.get(Forms.VARIABLE) if "forms" in manifest else None)
    if not name:
        return [form for form in forms[:-1] if _suits(device, form["suits"])] + forms[-1:]
    if named := [form for form in forms if form.get("name") == name]:
        return named
    raise BundleError(Forms.NO_MATCH % name + (", ".join(form.get("name", "") for form in forms) or Forms.NO_CHOICE))


def _suits(device: cl.Device, wanted: Mapping[str, Any]) -> bool:
    kind = {"cpu": cl.device_type.CPU, "gpu": cl.device_type.GPU}.get(wanted.get("type", ""))
    is_fast = device.local_mem_type == cl.device_local_mem_type.LOCAL
    return bool((not kind or device.type & kind) and wanted.get("local_memory", 0) <= device.local_mem_size * is_fast)


def _run_check(queue: cl.CommandQueue, check: dict[str, Any], programs: Programs, weights: BinaryIO) -> None:
    """Its plan finds its operands among its weights, and leaves their product in its last arena."""
    plan = Plan(queue, check["plans"][0], check)
    operands = load_weights(queue, weights, check["weights"])
    try:
        plan.prepare(programs, operands)
        plan.launch()
        product = np.empty(plan.arenas[-1].size, np.uint8)
        cl.enqueue_copy(queue, product, plan.arenas[-1])
    finally:
        finish(queue)  # On a CPU, kernels may still be using memory that NumPy is about to free.
    if zlib.crc32(product.data) != check["crc32"]:
        raise DeviceError(Forms.WRONG % check["subject"])


def _build_every_plan(queue: cl.CommandQueue, form: dict[str, Any], programs: Programs) -> None:
    """A driver tells a kernel's own limit only once it has built it, and by a plan's first call it is too late."""
    for part in (form, *form.get("decoder", {}).get("samplers", {}).values()):
        for description in part["plans"]:
            Plan(queue, description, part).build(programs)
