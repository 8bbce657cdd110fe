"""Compiled graphs, kept on disk for later processes. The drivers' caches then have their kernels too."""

import hashlib
import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .. import templates
from ..driver.compilation import Compilation
from ..driver.options import Options
from ..driver.output import Output
from ..driver.stages import run
from ..ir import Graph
from ..ir.live import dimensions_of
from ..ir.ops import Constant
from ..ir.printer import format_graph
from ..runtime.building import sealed, unsealed
from ..runtime.caches import cache_directory, write_whole
from ..targets import find_target

_FORMAT_VERSION = 1
_MOST_WEIGHTS = 64 << 20  # Bytes. Parameters are inputs, so these are only a graph's tables and captured tensors.


class Compiled(NamedTuple):
    manifest: dict[str, Any]
    kernels: dict[str, str]
    weights: bytes


def compiled(graph: Graph, options: Options) -> Compiled:
    """Any fault in the cache means a compile."""
    key = _key(graph, options)
    path = cache_directory() / f"{key}.graph"
    with suppress(OSError):
        if entry := unsealed(key, path.read_bytes()):
            text, _, weights = entry.partition(b"\0")
            manifest, kernels = json.loads(text)
            return Compiled(manifest, kernels, weights)
    found = _compile(graph, options)
    if len(found.weights) <= _MOST_WEIGHTS:
        with suppress(OSError):
            write_whole(path, sealed(key, json.dumps(found[:2]).encode() + b"\0" + found.weights))
    return found


def _compile(graph: Graph, options: Options) -> Compiled:
    with Output() as output:
        unit = Compilation.of(graph, has_one_plan=True)
        bundle = run(unit, options, output, after="specialise", until="describe_bundle").bundle
        output.weights.seek(0)
        return Compiled(bundle.manifest, bundle.kernels, output.weights.read())


def _key(graph: Graph, options: Options) -> str:
    target, usual = find_target(options.target, options.device), [dim.typical for dim in dimensions_of(graph)]
    settings = _FORMAT_VERSION, _compiler_digest(), target.to_json(), options.precision, graph.is_training, usual
    digest = hashlib.sha256(f"{settings}{format_graph(graph)}".encode())
    for node in graph.nodes:
        digest.update(node.op.value.tobytes() if isinstance(node.op, Constant) else b"")
    return digest.hexdigest()


@cache
def _compiler_digest() -> str:
    """Of its sources, since a checkout changes while its version does not."""
    files = {*Path(__file__).parents[1].rglob("*"), *templates.ROOT.rglob("*")}
    sources = sorted(path for path in files if path.suffix in (".py", ".j2", ".toml", ".json"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
