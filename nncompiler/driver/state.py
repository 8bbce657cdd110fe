"""`--state`: pair outputs with the inputs that they feed in the next call."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ..ir import Graph, Node, blame, require
from ..ir.sizes import Extent, high, is_live, low
from ..ir.types import format_shape

_SHOWN = 12  # Names, in a message.


def check_pattern(output: object, input: object) -> None:
    is_text = isinstance(output, str) and isinstance(input, str)
    require(
        is_text and output and input, f"state must map names of outputs to names of inputs, not {output!r}: {input!r}"
    )
    with blame(f"--state {output}={input}"):
        require(str(output).count("*") == str(input).count("*"), "both sides need the same number of *")
        require("**" not in f"{output}={input}", "two * need some text between them")


def _regex(pattern: str, *, repeats: bool = False) -> str:
    """Each * is a group, or else `repeats` the text of that group."""
    first, *others = map(re.escape, pattern.split("*"))
    return first + "".join((f"(?:\\{n})" if repeats else "(.*)") + text for n, text in enumerate(others, 1))


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.fullmatch(_regex(pattern), name, re.DOTALL)]


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, list(names)[:_SHOWN])) + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)


def carried_inputs(patterns: Mapping[str, str], inputs: Collection[str]) -> list[str]:
    """Those that may be state. This much is known before the model is imported."""
    found = []
    for output, input in patterns.items():
        found += (matching := _matching(input, inputs))
        require(matching, f"--state {output}={input}: no input is {input!r}; the model has {_listed(inputs) or 'none'}")
    return found


def add_state(graph: Graph, patterns: Mapping[str, str]) -> Graph:
    state = dict(graph.state)
    for output, input in patterns.items():
        with blame(f"--state {output}={input}"):
            for source, sink in _pairs(graph, output, input):
                require(state.setdefault(source, sink) == sink, f"output {source!r} already feeds {state[source]!r}")
                first = next(name for name in state if state[name] == sink)
                require(first == source, f"input {sink!r} is already fed by {first!r}")
                with blame(f"output {source!r} cannot feed input {sink!r}"):
                    _check_feed(graph.outputs[source], graph.inputs[sink])
    return replace(graph, state=state) if patterns else graph


def _pairs(graph: Graph, output: str, input: str) -> list[tuple[str, str]]:
    sources, sinks = _matching(output, graph.outputs), _matching(input, graph.inputs)
    require(sources, f"no output is {output!r}; the model has {_listed(graph.outputs)}")
    both = re.compile(f"{_regex(output)}\0{_regex(input, repeats=True)}", re.DOTALL)
    pairs = [(source, sink) for source in sources for sink in sinks if both.fullmatch(f"{source}\0{sink}")]
    require(pairs, f"* does not match the same text in any output ({_listed(sources)}) and input ({_listed(sinks)})")
    return pairs


def _check_feed(output: Node, input: Node) -> None:
    """Where it depends on the call, the runners refuse the next one."""
    require(output.dtype == input.dtype, f"it is {output.dtype}, and the input is {input.dtype}")
    mismatch = f"it is {format_shape(output.shape)}, and the input is {format_shape(input.shape)}"
    require(output.rank == input.rank, mismatch)
    for axis, (given, taken) in enumerate(zip(output.shape, input.shape, strict=True)):
        grows = not is_live(taken) and low(given) > taken
        require(_may_equal(given, taken), mismatch + f": give axis {axis} a range, such as 0..511" * grows)


def _may_equal(given: Extent, taken: Extent) -> bool:
    """In different calls."""
    return low(given) <= high(taken) and low(taken) <= high(given)
