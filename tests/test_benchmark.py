"""`python -m benchmarks` and `python -m benchmarks.startup`, on a tiny network, and the workers that they share."""

import json
import sys
import time
from functools import partial

import numpy as np
import pytest

from benchmarks import __main__ as command
from benchmarks import startup
from benchmarks.cells import Cell, starting_order
from benchmarks.compare import DISTINCT_SAMPLES, Comparison, Outcome, examples, prepare
from benchmarks.contenders import HostInference
from benchmarks.networks import NETWORKS, Architecture, default_batches
from benchmarks.networks.inputs import Images
from benchmarks.ours import Ours
from benchmarks.peers.ort import reference
from benchmarks.report import Report
from benchmarks.timing import Schedule, Timing
from benchmarks.workers import Failure, in_workers
from tests import benchmark_tasks as tasks

TINY = Architecture(tasks.tiny, Images(8), output_shape=(16,), twin=None, gpu_batches=(1, 6))
BROKEN = Architecture(tasks.tiny, Images(4), output_shape=(16,), twin=None, gpu_batches=(1,))  # Its filters are larger.


def run(module, arguments, tmp_path, monkeypatch):
    monkeypatch.setitem(NETWORKS, "tiny", TINY)
    monkeypatch.setitem(NETWORKS, "broken", BROKEN)
    monkeypatch.setenv("NNCOMPILER_BUILD_PROCESSES", "1")
    path = tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["", "--networks", "broken,tiny", "--jobs", "2", "--json", str(path), *arguments])
    with pytest.raises(SystemExit, match="no result for 1 of 3 cells"):
        module.main()
    return json.loads(path.read_text())


def test_a_task_fails_alone():
    results = dict(in_workers({"refuse": tasks.refuse, "die": tasks.die, "succeed": tasks.succeed}, 2, 100))
    assert results == {
        "refuse": Failure("ValueError: no such layer"),
        "die": Failure("its process ended with status 7"),
        "succeed": "done",
    }


def test_a_task_that_overruns_is_given_up():
    assert list(in_workers({"hang": tasks.hang}, 1, 0.1)) == [("hang", Failure("over 0.1 s"))]


def test_nothing_works_during_a_measurement_or_outlives_its_task(tmp_path):
    ticks, finished = tmp_path / "ticks", tmp_path / "finished"
    both = {task.__name__: partial(task, ticks, finished) for task in (tasks.tick, tasks.watch)}
    assert list(in_workers(both, 2, 100)) == [("watch", 0), ("tick", [])]
    last = ticks.read_text()
    time.sleep(0.1)
    assert ticks.read_text() == last


def test_the_slowest_cells_start_first():
    cells = [Cell(name, batch, NETWORKS[name]) for name in ("resnet18", "llama_0_5b", "swin_t") for batch in (1, 8)]
    assert starting_order(cells, jobs=2) == [cells[n] for n in (3, 2, 5, 4, 1, 0)]
    assert starting_order(cells, jobs=1) == cells


def test_a_cpu_takes_smaller_batches():
    names = ("resnet50", "swin_t", "deeplabv3_resnet50")
    assert [default_batches(name, gpu=False) for name in names] == [(1, 16), (1, 16), (1, 8)]


@pytest.mark.parametrize("batch", [1, 3, 64])
def test_a_batch_of_repeated_samples_has_the_reference_of_every_row(batch, tmp_path):
    cell = Cell("tiny", batch, TINY)
    network = cell.save(tmp_path)
    feeds, expected = examples(cell, network, threads=1)
    np.testing.assert_allclose(expected, reference(network, feeds), atol=1e-5)
    rows = feeds["x"].reshape(batch, -1)
    assert len(np.unique(rows, axis=0)) == min(batch, DISTINCT_SAMPLES)
    assert (rows[1:] != rows[:-1]).any(axis=1).all()


def test_one_wrong_row_is_found_in_a_large_batch(tmp_path):
    class SlightlyWrong:
        resident = False

        def load(self, network):
            scales = np.float32([*[1] * 63, 1.0002])[:, None]
            return lambda feeds: HostInference(lambda: reference(network, feeds) * scales)

    row = prepare(Cell("tiny", 64, TINY), Ours(), {"peer": SlightlyWrong()}, Schedule(1, 0), 1, tmp_path)()
    assert row.ours.timing
    assert row.peers["peer"] == Outcome(pytest.approx(2e-4, rel=0.01), None)


def test_a_mean_is_withheld_if_a_cell_is_missing():
    cells = [Cell("tiny", batch, TINY) for batch in (1, 2, 3)]
    report = Report("", "", {"peer": ""}, cells)
    for cell, ms in zip(cells, (2, 8), strict=False):
        peers = {"peer": Outcome(0, Timing((ms,)))}
        report.results[cell] = Comparison(cell.network, cell.batch, Outcome(0, Timing((1,))), peers, {})
    assert report.mean_ratio("peer", cells[:2]) == pytest.approx(4)
    assert report.mean_ratio("peer", cells) is None


def test_the_benchmark_reports_every_cell(tmp_path, monkeypatch, capsys):
    report = run(command, ["--peer", "onnxruntime", "--seconds", "0", "--rounds", "1"], tmp_path, monkeypatch)
    assert [(row["network"], row["batch"]) for row in report["results"]] == [("tiny", 1), ("tiny", 6)]
    assert all(row["ours"]["error"] < 1e-5 and row["peers"]["onnxruntime"]["ratio"] for row in report["results"])
    assert [row["network"] for row in report["missing"]] == ["broken"]
    assert "No result for broken, batch 1" in capsys.readouterr().out


@pytest.mark.sweep
def test_the_startup_benchmark_reports_every_cell(tmp_path, monkeypatch):
    broken, *rows = run(startup, [], tmp_path, monkeypatch)["results"]
    assert broken["reason"].startswith("CompileError")
    assert [row["batch"] for row in rows] == [1, 6]
    assert all(row[key] > 0 for row in rows for key in ("cold_seconds", "warm_seconds", "kernels", "source_bytes"))
