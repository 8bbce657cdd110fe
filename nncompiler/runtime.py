"""The runner that bundles carry, as the compiler's own modules import it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from templates.python import bundle, devices, errors, model, plans, programs
else:
    from .templates.python import bundle, devices, errors, model, plans, programs

__all__ = ["bundle", "devices", "errors", "model", "plans", "programs"]
