"""How fast a language model reads a prompt and generates, and how much memory each of its steps reads."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..ir import require
from ..ir.decoder import PAST, TOKENS
from ..runtime.bundle import read_manifest
from ..runtime.executable import open_queue
from ..runtime.language import LanguageModel
from ..runtime.sampling import Sampling
from ..runtime.walking import Stepper, follow, value_of
from ..targets.timer import repeat_for
from .points import Request
from .results import Speeds, Timing

PROMPT, STEPS = 512, 64
_GREEDY = Sampling(temperature=0, top_k=0, top_p=1, seed=0)


def measure_speeds(
    bundle: Path, device: str | None, seconds: float, prompt: int = PROMPT, steps: int = STEPS
) -> Speeds:
    """As a program sees them: from random ids to the first token, and from there to each further one.

    The prompt and the steps are cut to what the context holds.
    """
    manifest = read_manifest(bundle)
    prompt, steps = _fitted(manifest["decoder"]["context"], prompt, steps)
    ids = np.random.default_rng(0).integers(manifest["decoder"]["vocabulary"], size=prompt).tolist()
    model = LanguageModel.read(open_queue(device), bundle, manifest)
    assert isinstance(model, LanguageModel)
    with model:
        state = model.new_state()

        def timed(given: list[int], count: int) -> float:
            started = time.perf_counter()
            made = list(model.generate(given, count, _GREEDY, state, stop=()))
            return (time.perf_counter() - started) / len(made)

        def both() -> tuple[float, float]:
            state.reset()
            return timed(ids, 1), timed([], steps)

        both()  # Builds the kernels.
        prompt_times, step_times = zip(*(both() for _ in repeat_for(seconds, at_least=3)), strict=True)
        read = _weights_read(model) + _cache_per_token(manifest) * (2 * prompt + steps + 1) // 2
    return Speeds(prompt, steps, Timing.of(prompt_times), Timing.of(step_times), read)


def prompt_and_step(decoder: Mapping[str, Any], batches: Sequence[int]) -> list[Request]:
    """The calls that those speeds consist of."""
    prompt, _ = _fitted(decoder["context"], PROMPT, STEPS)
    points = (min(prompt, decoder["block"]), 0), (1, prompt)
    return [Request(batches, {TOKENS: [tokens], PAST: [past]}) for tokens, past in points]


def _fitted(context: int, prompt: int, steps: int) -> tuple[int, int]:
    """The token that the prompt gives takes a place too."""
    require(context >= 3, f"a context of {context} has no room for a prompt and a step")
    prompt = min(prompt, context - 1 - min(steps, max(context // 8, 1)))
    return prompt, min(steps, context - 1 - prompt)


def _weights_read(model: LanguageModel) -> int:
    """By the launches of a step with an empty cache."""
    plan, total = model.plans[0], 0
    registers = plan.enter([0])
    for due in Stepper(plan).walk(registers):
        for launch in due.description.get("links", [due.description]):
            if any(tensor["space"] in ("weights", "image") for tensor in launch["tensors"]):
                follow(launch.get("costs", ()), registers)
                total += value_of(launch["bytes"], registers)
    return total


def _cache_per_token(manifest: Mapping[str, Any]) -> int:
    def room(output: int) -> int:
        return int(max(plan["outputs"][output]["bound"][2] for plan in manifest["plans"]))

    return sum(entry["bytes"] // room(entry["output"]) for entry in manifest["state"])
