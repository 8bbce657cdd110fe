"""Find a model's weights, check them against what its layers need, and read each only once."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ...ir import Array, CompileError, Node, Shape, TensorType, blame, build, require
from ...ir.sizes import is_live
from ...ir.types import format_shape
from .files import find_file, reading, require_content, sidecar
from .limits import LARGEST_WEIGHTS, require_size
from .lowering import Layer, Weights
from .network import check_shape
from .random_weights import draw

ADVICE = "--random-weights makes weights up, for profiling"


class WeightStore:
    """The weights that one model has used so far. If they are random, no file is touched."""

    def __init__(self, *, random: bool) -> None:
        self._random = random
        self._arrays: dict[tuple[str, TensorType], Array | Node] = {}
        self._bytes = 0

    def get(self, name: str, type: TensorType, read: Callable[[], Array | Node]) -> Node:
        """`read` gives a node for weights that stay encoded."""
        if (name, type) not in self._arrays:
            with blame(f"weight {name!r}"), reading(), np.errstate(all="ignore"):
                require(not is_live(*type.shape), f"its shape, {format_shape(type.shape)}, must not depend on a range")
                check_shape(type.shape)
                self._bytes += type.nbytes
                require_size("with it the weights take", self._bytes, LARGEST_WEIGHTS)
                array = draw(name, type) if self._random else read()
                require_shape(array.shape, type.shape)
                self._arrays[name, type] = array if isinstance(array, Node) else np.require(array, type.dtype, "A")
        found = self._arrays[name, type]
        return found if isinstance(found, Node) else build.constant(found)

    def layer(self, kind: str, output: str, name: str, type: TensorType, read: Callable[[], Array | Node]) -> Layer:
        """For formats in which a weight is a tensor of the graph. Its lowering is `stored_weight`."""
        return Layer(output, kind, (), (output,), weights=lambda _: [self.get(name, type, read)])


def stored_weight(*, weights: Weights) -> list[Node]:
    return weights([])


def require_shape(stored: Shape, needed: Shape) -> None:
    require(stored == needed, f"it is stored as {format_shape(stored)}, but the layer needs {format_shape(needed)}")


def weights_file(model: Path, given: Path | None, suffixes: Sequence[str]) -> Path | None:
    """The file that `--weights` names, or else the one that has the model's stem and lies beside it."""
    path = given or find_file(model.parent, model.stem, suffixes)
    if path is not None:
        with blame(f"weights file {str(path)!r}"):
            if given:
                require(path.exists(), "there is no such file")
                require_content(path)
            else:
                sidecar(model, path.name)
    return path


def no_weights_file(model: Path, suffixes: Sequence[str]) -> CompileError:
    names = " or ".join(repr(model.stem + suffix) for suffix in suffixes)
    return CompileError(f"there is no {names} beside the model: name its weights with --weights; {ADVICE}")


def tensor_file(graph: Path, stem: str, suffix: str) -> Path:
    """The file of one weight, for formats that keep one for each in the folder of their graph."""
    name = stem + suffix
    with blame(f"file {name!r}"):
        require(".." not in Path(name).parts and not Path(name).anchor, "it lies outside the model's folder")
        found = find_file(graph.parent, stem, [suffix])
        if found is None:
            raise CompileError(f"it is missing from the model's folder, {str(graph.parent)!r}; {ADVICE}")
        return sidecar(graph, stem + found.name[-len(suffix) :])
