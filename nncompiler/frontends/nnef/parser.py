"""Have Khronos' parser turn a graph into a flat list of operations, with its fragments expanded."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...ir import CompileError, blame, require
from ..common import limits
from ..common.text import check_nesting, line_at, syntax_error

QUANTIZATION_FILE = "graph.quant"
_SKIPPED = r""""[^"]*+"?|'[^']*+'?|#[^\n]*+"""


class Operation(NamedTuple):
    """An input is the name of a tensor, or a literal. Lists of tensors are flattened."""

    kind: str
    dtype: str | None
    inputs: list[str | float]
    outputs: list[str]
    attributes: dict[str, Any]


class ParsedGraph(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    operations: list[Operation]
    quantization: Mapping[str, Mapping[str, Any]]


def _run(request: Mapping[str, Any]) -> Any:
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        child = subprocess.run(
            command,
            input=json.dumps(request).encode(),
            capture_output=True,
            env=environment,
            timeout=limits.PARSER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(
            f"its fragments did not expand in {limits.PARSER_SECONDS} seconds, which is the limit"
        ) from None
    causes = "look for a division by zero, or a fragment that calls itself without end"
    require(child.returncode == 0, f"the NNEF parser crashed on it (status {child.returncode}): {causes}")
    reply = json.loads(child.stdout)
    is_exhausted = reply.get("error") in ("", "std::bad_alloc")  # Python's MemoryError has no message.
    require(not is_exhausted, f"it expands past {limits.PARSER_MEMORY:,} bytes of memory, which is the limit")
    return reply


def _check_tokens(code: str) -> None:
    """The parser cannot report a character that is not ASCII, and it would wrap a large integer."""
    if stray := re.search(r"[^\x00-\x7f]", code):
        raise syntax_error(line_at(code, stray.start()), f"{stray[0]!r} may appear only in a string or a comment")
    for number in re.finditer(r"(?<![\w.])\d{10,}+(?![.eE])", code):
        if float(number[0]) >= 1 << 31:
            raise syntax_error(line_at(code, number.start()), f"{number[0][:30]} is too large for an integer")


def parse(text: str, name: str, quantization: str | None, expanded: Iterable[str]) -> ParsedGraph:
    """`name` is the file's, for messages. `expanded` lists standard operators to replace with their definitions."""
    code = re.sub(_SKIPPED, lambda match: "\n" * match[0].count("\n") or " ", text)
    with blame(name):
        check_nesting(text, skipping=_SKIPPED)
        _check_tokens(code)
        lowered = [*expanded, *re.findall(r"\bfragment\s+(\w+)", code)]
        bounds = {"memory": limits.PARSER_MEMORY, "most_operations": limits.MOST_NODES}
        reply = _run({"graph": text, "quantization": quantization, "lowered": lowered, **bounds})
    if "missing" in reply:
        raise CompileError(f"reading NNEF needs Khronos' parser: pip install nnef ({reply['missing']})")
    if "error" in reply:
        place = re.match(r"Parse error in '(\w+)' \[(\d+):\d+\] (.*)", reply["error"])
        with blame(QUANTIZATION_FILE if place and place[1] == "quantization" else name):
            raise (
                syntax_error(int(place[2]), place[3]) if place else CompileError(f"the parser failed: {reply['error']}")
            )
    limits.require_node_count(len(reply["operations"]))
    operations = [Operation(*fields) for fields in reply["operations"]]
    return ParsedGraph(reply["inputs"], reply["outputs"], operations, reply["quantization"])
