"""The forms in which a bundle carries its model. Each has a target of its own, and a runner takes one when it loads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..ir import require
from .target import Target

PLAIN, NATIVE = "plain", "native"


@dataclass(frozen=True)
class Form:
    name: str
    target: Target
    suits: str = ""  # The kind of device that it is for, "cpu" or "gpu", unless it is for any.
    backs_up: str = ""  # The form that it stands in for. It is needless if that turns out to use no extras.


def forms_of(target: Target) -> list[Form]:
    """In order of preference: those that the target lists, and then the target itself."""
    listed = [Form(own["name"], target.in_form(own), own.get("suits", "")) for own in target.forms]
    forms = [form for one in (*listed, Form(PLAIN, target)) for form in _with_fallback(one)]
    names = [form.name for form in forms]
    require(len(set(names)) == len(names), f"the names of forms must differ, and they are {', '.join(names)}")
    kept = target.only_forms.split("+") if target.only_forms else names
    require(set(kept) <= set(names), f"only_forms must join some of {', '.join(names)} with +")
    return [form for form in forms if form.name in kept]


def _with_fallback(form: Form) -> Iterator[Form]:
    """A form with extras, which a device may lack or get wrong, is followed by the same without any."""
    target = form.target
    plain = replace(target, weight_images=False, half_arithmetic=False, block_reads=False)
    if target.matrix_unit and not target.matrix_unit.is_proven:
        plain = replace(plain, tensor_cores="", tensor_local_memory=0, chain_groups=0)
    if plain == target:
        yield form
        return
    name = NATIVE if form.name == PLAIN else f"{form.name}-{NATIVE}"
    yield replace(form, name=name)
    yield replace(form, target=plain, backs_up=name)
