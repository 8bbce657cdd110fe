"""llama.cpp as the peer, through its own benchmark."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median


class PeerError(Exception):
    """llama-bench failed."""


@dataclass(frozen=True)
class LlamaBench:
    program: Path
    threads: int | None  # Its own default, if None.

    def ms(self, model: Path, repeats: int, *flags: object) -> float:
        """The median time of the one test that the flags ask for. It warms up by itself."""
        threads = ("-t", self.threads) if self.threads else ()
        command = [self.program, "-m", model, "-r", repeats, "-o", "json", *threads, *flags]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if result.returncode:
            raise PeerError(f"{self.program} failed with status {result.returncode}:\n{result.stderr[-2000:].rstrip()}")
        (test,) = json.loads(result.stdout)
        return float(median(test["samples_ns"])) / 1e6

    def best_attention(self, model: Path, repeats: int, *flags: object) -> str:
        """The setting of flash attention with which that test is fastest."""
        return min(("on", "off"), key=lambda setting: self.ms(model, repeats, *flags, "-fa", setting))
