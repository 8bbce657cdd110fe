"""The table of ONNX operators.

A lowering is a plain function. It gets a node's inputs by position, with None for one that is left out, and its
attributes by keyword, with the defaults of the model's opset filled in. So one parameter serves for an attribute that
a later opset turned into an input. A node with an attribute that its lowering does not name is refused. A parameter
called `outputs` gets the number of outputs that the node has.

Where an operator changed its meaning, its entry maps the first opset of each meaning to a lowering.
"""

from . import elementwise, normalization, products, reductions, resize, shapes, windows
from .arguments import Table

OLDEST_OPSET, NEWEST_OPSET = 7, 29

OPERATORS: Table = {
    **elementwise.OPERATORS,
    **normalization.OPERATORS,
    **products.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **shapes.OPERATORS,
    **windows.OPERATORS,
}
