"""How large a model may be. Each limit is well above real models, and is checked before memory is spent."""

from collections.abc import Iterable

from ...ir import require
from ...ir.sizes import high

MIB, GIB = 1 << 20, 1 << 30

LARGEST_TEXT = 16 * MIB  # A graph in a text format.
LARGEST_SAVED_IR = 256 * MIB  # Its graph.json, which has several nodes for each layer.
LARGEST_PROTOBUF = 2 * GIB - 1  # An ONNX file or a caffemodel; protobuf itself goes no further.
LARGEST_NNEF_TENSOR = 4 * GIB + 127  # A .dat file, whose header counts its data in 32 bits.
LARGEST_WEIGHTS = 64 * GIB  # All the weights that one model reads, unpacks or draws at random.
LARGEST_CALIBRATION_TENSOR = 1 * GIB  # In the run on the host that calibrates random weights.
MOST_NODES = 200_000  # Layers in a graph, and files in an archive.
DEEPEST_NESTING = 64  # Brackets, messages and subgraphs inside one another.
HIGHEST_RANK = 16
LARGEST_EXTENT = 1 << 24  # Along one axis of a window, of its padding, or of a resized image.
LARGEST_EXPANSION = 200  # How many times its own size a compressed file may unpack to ...
FREE_EXPANSION = 256 * MIB  # ... once it unpacks to more than this.
PARSER_SECONDS, PARSER_MEMORY = 60, 2 * GIB  # For NNEF, whose fragments can expand without end.


def require_size(what: str, size: int, limit: int) -> None:
    require(size <= limit, f"{what} {size:,} bytes, and the limit is {limit:,}")


def require_node_count(count: int) -> None:
    require(count <= MOST_NODES, f"it has more than {MOST_NODES:,} layers, which is the limit")


def require_nesting(depth: int) -> None:
    require(depth <= DEEPEST_NESTING, f"it nests more than {DEEPEST_NESTING} levels deep, which is the limit")


def require_extents(what: str, extents: Iterable[int]) -> None:
    largest = max((high(abs(extent)) for extent in extents), default=0)
    require(
        largest <= LARGEST_EXTENT, f"{what} reaches {largest:,} along one axis, and the limit is {LARGEST_EXTENT:,}"
    )


def most_unpacked(packed: int) -> int:
    """The number of bytes that a compressed file of `packed` bytes may expand to."""
    return min(max(packed * LARGEST_EXPANSION, FREE_EXPANSION), LARGEST_WEIGHTS)
