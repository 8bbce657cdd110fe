"""Tensors whose shapes depend on data, built from the ordinary primitives.

Such a tensor is a node of the largest shape that it can have, with a run-time count for each axis that may be shorter.
What lies beyond a count is padding. It may hold anything, so whatever reads along that axis masks it first. None of
this outlives a model's import: the graph that results has static shapes, and one more output that lists the counts.
"""

from .extents import Count, Extent
from .lifting import lift
from .outputs import finish
from .tensor import Bounded, as_bounded, settle
