"""From a model's declared inputs and the user's flags to the shapes that get plans."""

from .family import ShapeFamily, families
from .flags import LARGEST_EXTENT, NO_NAMES, ShapeFlags
from .unflagged import complete

__all__ = ["LARGEST_EXTENT", "NO_NAMES", "ShapeFamily", "ShapeFlags", "complete", "families"]
