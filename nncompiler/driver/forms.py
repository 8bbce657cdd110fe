"""What the forms of one bundle share as they are compiled, and the stages that begin and end each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import BinaryIO

from ..bundle.forms import DescribedForm, join
from ..schedule.weights import WeightFile
from ..targets import Form, Target
from .compilation import Compilation
from .known_products import Compile, checks_for


@dataclass(frozen=True)
class Shared:
    """One file of weights, which holds equal ones once, and one numbering of kernels."""

    stream: Callable[[], BinaryIO]
    offsets: dict[bytes, int] = field(default_factory=dict)
    numbers: Iterator[int] = field(default_factory=count)

    def weights(self, target: Target) -> WeightFile:
        return WeightFile(self.stream(), target.largest_shared_buffer, self.offsets)


def start_form(_: Compilation, *, specialised: Compilation) -> Compilation:
    return specialised


def add_checks(unit: Compilation, *, target: Target, compile: Compile, shared: Shared) -> Compilation:
    return replace(unit, checks=list(checks_for(unit, target, compile, lambda: shared.weights(target))))


def uses_extras(unit: Compilation) -> bool:
    """Whether it relies on anything that its plain form would do without."""
    assert unit.bundle
    return bool(unit.checks or set(unit.bundle.manifest["requires"]["extensions"]) - {"cl_khr_fp64"})


def describe_bundle(_: Compilation, *, forms: Sequence[tuple[Form, Compilation]], target: Target) -> Compilation:
    """Goes on as the form that is the target's own, if that is among them."""
    own = next((unit for form, unit in forms if form.target is target), forms[0][1])
    described = [DescribedForm(form, unit.bundle, unit.checks) for form, unit in forms if unit.bundle]
    assert own.bundle
    bundle = join(described, own.bundle)
    named = {form.name: unit for form, unit in forms} if "forms" in bundle.manifest else {}
    return replace(own, bundle=bundle, forms=named)
