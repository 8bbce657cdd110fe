"""The winners of earlier tuning, as one small file for each problem, device and driver."""

import contextlib
import hashlib
import json
from typing import Any

import pyopencl as cl

from ..runtime import caches

FORMAT_VERSION = 1


class Winners:
    def __init__(self, device: cl.Device) -> None:
        self._device = {"platform": device.platform.name, "device": device.name, "driver": device.driver_version}
        digest = hashlib.sha256(json.dumps(self._device).encode()).hexdigest()
        self._folder = caches.cache_directory() / "tuning" / digest[:16]

    def recall(self, key: str) -> Any:
        """The settings of the winner, or None. A file that cannot be read only means tuning again."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            entry = json.loads((self._folder / f"{key}.json").read_bytes())
            return entry["winner"] if entry["format_version"] == FORMAT_VERSION else None
        return None

    def remember(self, key: str, winner: object, trials: list[dict[str, Any]]) -> None:
        entry = {"format_version": FORMAT_VERSION, **self._device, "winner": winner, "trials": trials}
        with contextlib.suppress(OSError):
            caches.write_whole(self._folder / f"{key}.json", json.dumps(entry).encode())
