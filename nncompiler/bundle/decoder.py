"""What the bundle of a language model has besides its plans."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..ir import Node
from ..ir.decoder import Decoder
from ..runtime.bundle import TEMPLATE_FILE, TOKENIZER_FILE
from ..schedule.plan import PlacedPlan
from .kernels import KernelFiles
from .plans import describe_plan

_SAMPLERS = ("greedy", "random")


class Language(NamedTuple):
    """A language model as it is being compiled."""

    decoder: Decoder
    context: int  # The most tokens that a state holds.
    block: int  # The most that one run takes.


def text_files(decoder: Decoder) -> dict[str, str]:
    text = decoder.text
    files = {TOKENIZER_FILE: text.tokenizer, TEMPLATE_FILE: text.chat_template} if text else {}
    return {name: contents for name, contents in files.items() if contents}


def describe_decoder(
    language: Language, files: dict[str, int], samplers: Sequence[PlacedPlan[str]], kernels: KernelFiles
) -> dict[str, Any]:
    """`files` has the checksums of its text files."""
    decoder = language.decoder
    return {
        "vocabulary": decoder.vocabulary,
        "context": language.context,
        "block": language.block,
        "end_tokens": list(decoder.end_tokens),
        "special_tokens": dict(decoder.text.special_tokens) if decoder.text else {},
        "files": files,
        "samplers": {name: _sampler(plan, kernels) for name, plan in zip(_SAMPLERS, samplers, strict=True)},
    }


def _sampler(placed: PlacedPlan[str], kernels: KernelFiles) -> dict[str, Any]:
    """In the form of a manifest, so that runners read it as they do the model."""

    def ports(nodes: Mapping[str, Node]) -> list[dict[str, Any]]:
        return [{"name": name, "dtype": node.dtype.name, "shape": node.shape} for name, node in nodes.items()]

    graph, plan = placed.plan.graph, describe_plan(placed, (), (), 0, kernels)
    return {"inputs": ports(graph.inputs), "outputs": ports(graph.outputs), "plans": [plan]}
