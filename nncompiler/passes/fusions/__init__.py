"""Rules that find several ops which one kernel could compute, and offer a fused op in their place."""

from .attention import fuse_attention
from .offer import Fusion, fuse
from .pooling import fuse_max_pool

__all__ = ["FUSIONS", "fuse"]

FUSIONS: tuple[Fusion, ...] = (fuse_attention, fuse_max_pool)
