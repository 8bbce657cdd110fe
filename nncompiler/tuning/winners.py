"""The results of earlier tuning on one device and driver: a small file for each problem, and one for each model.

A file that cannot be used only means tuning again.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyopencl as cl

from ..runtime import caches
from .decisions import Decisions, Value, Winner

FORMAT_VERSION = 1  # Of a problem's file.
SEARCH_VERSION = 1  # Of its member "search", without which its trials were timed in another way.
PLAN_VERSION = 1  # Of a model's file.

_FAULTS = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError)

Trial = dict[str, Any]


@dataclass
class Progress:
    """How far the search for one problem has come."""

    winner: Winner | None = None
    trials: list[Trial] = field(default_factory=list)
    failed: list[dict[str, Any]] = field(default_factory=list)  # The settings that did not build, or were wrong.
    is_finished: bool = False
    is_searched: bool = False  # Or else the winner is that of an earlier release.


@dataclass
class Verdict:
    """How far the search for one model has come."""

    decisions: Decisions = field(default_factory=Decisions)  # The best that has beaten the untuned plan.
    seconds: list[tuple[float, float]] = field(default_factory=list)  # For each case: untuned, and tuned.
    raced: str = ""  # A digest of the latest winners that have run in a whole plan.
    leading: Mapping[str, Value] = field(default_factory=dict)  # The choices that were best with those.
    tried: set[tuple[str, Value]] = field(default_factory=set)


class Winners:
    def __init__(self, device: cl.Device) -> None:
        self._device = {"platform": device.platform.name, "device": device.name, "driver": device.driver_version}
        digest = hashlib.sha256(json.dumps(self._device).encode()).hexdigest()
        self._folder = caches.cache_directory() / "tuning" / digest[:16]

    def recall(self, key: str) -> Progress:
        with contextlib.suppress(*_FAULTS):
            for entry in _read(self._folder / f"{key}.json", FORMAT_VERSION):
                settings, search = entry["winner"] and dict(entry["winner"]), entry.get("search", {})
                if search.get("version") != SEARCH_VERSION:
                    return Progress(Winner(settings) if settings else None)
                winner = _winner(settings, search) if settings else None
                trials = [{**trial, "settings": dict(trial["settings"])} for trial in entry["trials"]]
                if all(trial["score"] > 0 and trial["is_chained"] in (False, True) for trial in trials):
                    return Progress(winner, trials, list(map(dict, search["failed"])), search["is_finished"], True)
        return Progress()

    def remember(self, key: str, progress: Progress) -> None:
        search = {"version": SEARCH_VERSION, "is_finished": progress.is_finished, "failed": progress.failed}
        search |= (progress.winner or Winner({}))._asdict()
        entry = {"winner": search.pop("settings") or None, "trials": progress.trials, "search": search}
        self._write(self._folder / f"{key}.json", FORMAT_VERSION, entry)

    def recall_verdict(self, key: str) -> Verdict | None:
        with contextlib.suppress(*_FAULTS):
            for entry in _read(self._folder / "plans" / f"{key}.json", PLAN_VERSION):
                winners = {name: _winner(winner["settings"], winner) for name, winner in entry["winners"].items()}
                decisions = Decisions(_choices(entry["taken"]), winners)
                seconds = [(float(untuned), float(tuned)) for untuned, tuned in entry["seconds"] if untuned / tuned]
                tried = {(name, value) for name, value in entry["tried"]}
                return Verdict(decisions, seconds, entry["raced"], _choices(entry["leading"]), tried)
        return None

    def remember_verdict(self, key: str, verdict: Verdict) -> None:
        winners = {name: winner._asdict() for name, winner in verdict.decisions.winners.items()}
        entry = {"taken": verdict.decisions.taken, "winners": winners, "seconds": verdict.seconds}
        entry |= {"raced": verdict.raced, "leading": verdict.leading, "tried": sorted(verdict.tried, key=repr)}
        self._write(self._folder / "plans" / f"{key}.json", PLAN_VERSION, entry)

    def _write(self, path: Path, version: int, entry: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            caches.write_whole(path, json.dumps({"format_version": version, **self._device, **entry}).encode())


def _read(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """The entry, if it has this version."""
    entry = json.loads(path.read_bytes())
    if entry["format_version"] == version:
        yield entry


def _choices(stored: Any) -> dict[str, Value]:
    return {name: value for name, value in stored.items() if isinstance(value, int | float | str)}


def _winner(settings: Any, rest: Any) -> Winner:
    return Winner(dict(settings), float(rest["gain"]), bool(rest["is_chained"]), bool(rest["is_repair"]))
