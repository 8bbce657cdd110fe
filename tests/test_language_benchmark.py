"""`python -m benchmarks.language`, on a tiny model and beside a stand-in for llama-bench."""

import json
import sys

import pytest

from benchmarks.language import __main__ as command
from benchmarks.language.models import Shapes

PEER = """#!/bin/sh
echo "$@" >> "$0.calls"
case "$*" in *"-p 0"*"-fa on" | *"-n 0"*"-fa off") ns=2000000 ;; *) ns=3000000 ;; esac
echo "[{\\"samples_ns\\": [$ns]}]"
"""


def run(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["language", *map(str, flags)])
    command.main()


def test_the_command_checks_and_times_beside_the_peer_at_its_best(tmp_path, monkeypatch, capsys):
    peer = tmp_path / "llama-bench"
    peer.write_text(PEER)
    peer.chmod(0o755)
    monkeypatch.setitem(command.RANDOM, "tiny", (Shapes(1, 64, 96, 4, 2, 80, False, 10_000, 64), "Q4_0"))
    lengths = "--prompt", 20, "--steps", 5, "--checked", 9, "--rounds", 2, "--repeats", 1
    run(monkeypatch, "tiny", *lengths, "--llama-bench", peer, "--json", tmp_path / "out.json")

    report = json.loads((tmp_path / "out.json").read_text())
    (row,) = report["results"]
    prompt, decode = row["speeds"]["prompt"], row["speeds"]["decode"]
    assert 0 < row["error"] < 5e-3
    assert (prompt["flash_attention"], decode["flash_attention"]) == ("off", "on")
    assert prompt["peer"]["rounds_ms"] == decode["peer"]["rounds_ms"] == [2, 2]
    assert report["geometric_mean"]["both"] == pytest.approx((prompt["ratio"] * decode["ratio"]) ** 0.5)
    assert "-p 0 -n 5 -d 20 -fa on" in (tmp_path / "llama-bench.calls").read_text()
    assert "geometric mean" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("Llama-9", "neither a file nor one of"), (__file__, "cannot read")])
def test_a_bad_model_is_refused_at_once(name, message, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run(monkeypatch, name)
    assert message in capsys.readouterr().err
