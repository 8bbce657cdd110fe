"""Several forms of a model as one bundle. Each has been described as if it were alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..targets import Form
from .manifest import Bundle, checksums


class Check(NamedTuple):
    """A small product that a runner computes, and compares with the known result, before it relies on a form."""

    description: dict[str, Any]
    kernels: dict[str, str]


class DescribedForm(NamedTuple):
    form: Form
    bundle: Bundle
    checks: Sequence[Check]


def join(forms: Sequence[DescribedForm], own: Bundle) -> Bundle:
    """The manifest is that of `own`, which is one of them, and each form lists the members in which it differs."""
    if len(forms) == 1 and not forms[0].checks:
        weights = {key: value for key, value in own.manifest["weights"].items() if key != "extents"}
        return own._replace(manifest=own.manifest | {"weights": weights})
    kernels = {name: source for one in forms for name, source in one.bundle.kernels.items()}
    kernels |= {name: source for one in forms for check in one.checks for name, source in check.kernels.items()}
    listed = {"kernels": checksums(kernels), "forms": [_entry(one, own.manifest) for one in forms]}
    return own._replace(manifest=own.manifest | listed, kernels=kernels)


def _entry(described: DescribedForm, shared: dict[str, Any]) -> dict[str, Any]:
    form, manifest = described.form, described.bundle.manifest
    suits: dict[str, Any] = {"type": form.suits} if form.suits else {}
    if form.suits and form.target.local_memory:
        suits["local_memory"] = form.target.local_memory
    checks = {"checks": [check.description for check in described.checks]} if described.checks else {}
    differing = [key for key in shared | manifest if key != "kernels" and manifest.get(key) != shared.get(key)]
    return {"name": form.name, "suits": suits} | checks | {key: manifest.get(key) for key in differing}


def as_check(bundle: Bundle, operand: tuple[int, int], result_bytes: int, crc32: int, subject: str) -> Check:
    """`bundle` has one plan. Its input becomes the `operand`'s segment and offset, and its output one more arena."""
    (plan,) = bundle.manifest["plans"]

    def moved(tensor: dict[str, Any]) -> dict[str, Any]:
        if tensor["space"] == "input":
            return {"space": "weights", "index": operand[0], "offset": operand[1] + tensor["offset"]}
        return tensor | {"space": "arena", "index": len(plan["arenas"])} if tensor["space"] == "output" else tensor

    no_ports: dict[str, Any] = {"inputs": [], "outputs": []}
    launches = [launch | {"tensors": list(map(moved, launch["tensors"]))} for launch in plan["launches"]]
    closed = plan | no_ports | {"arenas": [*plan["arenas"], result_bytes], "launches": launches}
    description = {"subject": subject, "crc32": crc32, "weights": bundle.manifest["weights"], "plans": [closed]}
    return Check(description | no_ports, bundle.kernels)
