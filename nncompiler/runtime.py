"""The runner that bundles carry, as the compiler's own modules import it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from templates.python import bundle, caches, devices, errors, model, plans, pocl, programs
else:
    from .templates.python import bundle, caches, devices, errors, model, plans, pocl, programs

__all__ = ["bundle", "caches", "devices", "errors", "model", "plans", "pocl", "programs"]
