"""The table of ONNX operators.

A lowering is a plain function. It gets a node's inputs by position, with None for one that is left out, and its
attributes by keyword, with the defaults of the model's opset filled in. So one parameter serves for an attribute that
a later opset turned into an input. A parameter called `outputs` gets the number of outputs that the node has, and a
subgraph arrives as a function that lowers it. One called `noise` gets the node's own random numbers. `signatures` says
what becomes of anything that a lowering does not name.

A size that depends on data arrives as a live extent, if `sizes` lists that input.

Where an operator changed its meaning, its entry maps the first opset of each meaning to a lowering. An operator
with no entry is expanded from the function body in its schema, if it has one.
"""

from collections.abc import Mapping

from . import (
    containers,
    control,
    elementwise,
    indexing,
    legacy,
    ml,
    normalization,
    products,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    signals,
    windows,
)
from .arguments import Lowering, Table

OPERATORS: Table = {
    **containers.OPERATORS,
    **control.OPERATORS,
    **elementwise.OPERATORS,
    **indexing.OPERATORS,
    **normalization.OPERATORS,
    **products.OPERATORS,
    **quantization.OPERATORS,
    **random.OPERATORS,
    **recurrent.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **sampling.OPERATORS,
    **selection.OPERATORS,
    **shapes.OPERATORS,
    **signals.OPERATORS,
    **windows.OPERATORS,
}

# By domain.
TABLES = {"": OPERATORS, "ai.onnx.ml": ml.OPERATORS}
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}


def find_lowering(domain: str, op_type: str, opset: int) -> Lowering:
    if not domain and (old := legacy.OPERATORS.get(op_type)) and opset < old.until:
        return old.lowering
    entry = TABLES[domain][op_type]
    return entry[max(since for since in entry if since <= opset)] if isinstance(entry, Mapping) else entry
