"""The table of ONNX operators.

A lowering is a plain function. It gets a node's inputs by position, with None for one that is left out, and its
attributes by keyword, with the defaults of the model's opset filled in. So one parameter serves for an attribute that
a later opset turned into an input. A node with an attribute that its lowering does not name is refused. A parameter
called `outputs` gets the number of outputs that the node has, and a subgraph arrives as a function that lowers it.

Where an operator changed its meaning, its entry maps the first opset of each meaning to a lowering. An operator
with no entry is expanded from the function body in its schema, if it has one.
"""

from . import (
    bounded,
    containers,
    control,
    elementwise,
    indexing,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    signals,
    windows,
)
from .arguments import Table

OLDEST_OPSET, NEWEST_OPSET = 7, 29

OPERATORS: Table = {
    **containers.OPERATORS,
    **control.OPERATORS,
    **elementwise.OPERATORS,
    **indexing.OPERATORS,
    **normalization.OPERATORS,
    **products.OPERATORS,
    **quantization.OPERATORS,
    **recurrent.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **sampling.OPERATORS,
    **selection.OPERATORS,
    **shapes.OPERATORS,
    **signals.OPERATORS,
    **windows.OPERATORS,
}

# For inputs whose shapes depend on data: the operators that have a second lowering, and those that need none.
BOUNDED_OPERATORS = bounded.OPERATORS
TAKES_ANY_TENSOR = frozenset([*selection.OPERATORS, *control.OPERATORS])
