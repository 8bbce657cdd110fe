"""The intermediate representation. It imports nothing else of ours."""

from . import build
from .errors import CompileError, blame, require
from .graph import Graph, Node, Op
from .precision import Precision
from .scalar import Monoid
from .types import Array, DType, Port, Shape, TensorType
