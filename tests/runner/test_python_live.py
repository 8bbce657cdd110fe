"""The Python runner on live extents, control steps and state, in bundles that no compiler wrote."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pytest
from numpy.testing import assert_array_equal

import nncompiler
from nncompiler.runtime import launches, slots, steps
from tests.onnx_models import assert_outputs_close
from tests.runner import sketches
from tests.runner.harness import ROOT, python, small_expected, small_feeds
from tests.runner.sketches import dim, elements, launch, plan, port, shifting, size, write


def load(folder, *plans):
    return nncompiler.load(write(folder, "x", "y", plans))


def assert_same(actual, expected):
    assert_array_equal(actual.get() if isinstance(actual, cl_array.Array) else actual, expected, strict=True)


@pytest.fixture(params=["host", "device"])
def put(request):
    return lambda model, array: array if request.param == "host" else cl_array.to_device(model.queue, array)


@pytest.mark.parametrize("rows", [(1, 4), (0, 4), (2, 8, 3), 1, 4])
def test_any_batch_at_any_length(tmp_path, put, rows):
    with load(tmp_path, shifting(1, rows)) as model:
        for shape in [(1, 5), (4, 100), (1, 5), (1, 5), (3, 0), (0, 7), (2, 64), (9, 3), (13, 64), (9, 0), (1, 1)]:
            assert_same(model(put(model, elements(*shape))), elements(*shape) + 1)


def test_without_the_direct_way_to_opencl(tmp_path, monkeypatch):
    monkeypatch.setattr(launches, "_opencl_library", lambda: None)
    with load(tmp_path, shifting(size(1))) as model:
        for length in (3, 0, 70, 3):
            assert_same(model(elements(2, length)), elements(2, length) + length)


def test_each_run_takes_the_first_plan_that_does_not_defer(tmp_path):
    few = shifting(10, entry=[[3, "mul", size(0), -1], [3, "add", size(3), 2]], when=size(3))
    with load(tmp_path, few, shifting(20)) as model:
        for rows, added in [(2, [10] * 2), (3, [20] * 3), (9, [20] * 8 + [10]), (7, [20] * 7)]:
            assert_same(model(elements(rows, 2)), elements(rows, 2) + np.float32(added)[:, None])


def test_fixed_batches_share_the_rows_of_a_live_length(tmp_path):
    with load(tmp_path, shifting(10, 1), shifting(40, 4)) as model:
        for rows, added in [(2, [10] * 2), (3, [40] * 3), (9, [40] * 8 + [10])]:
            assert_same(model(elements(rows, 5)), elements(rows, 5) + np.float32(added)[:, None])


def test_instructions(tmp_path):
    """Each launch sees a register as it is at its own place in the list."""
    cases = [("add", -2, 3), ("mul", -2, -10), ("min", 3, 3), ("max", 7, 7), ("div", 2, 2), ("div", 0, 5)]
    listed = [
        {"compute": [[2, "add", size(0), -12], [1, "div", size(2), 2]]},
        launch("shift", 1, "input0 output0", size(1)),
    ]
    for place, (operation, operand, _) in enumerate(cases, 1):
        listed += [
            {"compute": [[1, operation, size(0), operand]]},
            launch("shift", 1, f"input0 output0+{place}", size(1)),
        ]
    with load(tmp_path, plan([port(size(0), bound=[9])], [port(7)], listed, dims=[dim("n", 1, 9, 0, (0, 0))])) as model:
        assert model(np.zeros(5, np.float32)).tolist() == [-4, *(result for *_, result in cases)]


def test_shapes_that_were_met_before_are_not_worked_out_again(tmp_path, monkeypatch):
    with load(tmp_path, shifting(size(1))) as model:
        model(elements(1, 3)), model(elements(1, 4))
        monkeypatch.delattr(steps.Block, "evaluate")
        for length in (3, 4, 4):
            assert_same(model(elements(1, length)), elements(1, length) + length)


def test_a_device_array_of_under_64_elements_is_not_used_in_place(tmp_path, monkeypatch):
    bound, point_at = [], slots.Slot.point_at
    monkeypatch.setattr(slots.Slot, "point_at", lambda *given: (bound.append(given[1]), point_at(*given)))
    with load(tmp_path, shifting(1)) as model:
        for length, is_in_place in [(63, False), (64, True)]:
            y = model(x := cl_array.to_device(model.queue, elements(1, length)))
            assert [x.base_data in bound, y.base_data in bound] == [is_in_place] * 2
    with load(tmp_path / "small", shifting(1, 1, (1, 2))) as model:
        model(elements(1, 1))
        assert bound[-1].size == 64 * 4


@pytest.mark.parametrize("is_pocl", [True, False])
def test_the_links_of_a_chain_have_live_values(tmp_path, monkeypatch, is_pocl):
    monkeypatch.setattr(steps, "is_pocl_cpu", lambda device: is_pocl)
    described = shifting(1)
    links = [launch("shift", size(2), "input0 output0", size(1))]
    described["launches"][1:] = [
        {"compute": [[4, "add", 0, 1]]},
        {"while": size(4), "launches": [described["launches"][1] | {"links": links}, {"compute": [[4, "add", 0, 0]]}]},
    ]
    with load(tmp_path, described) as model:
        assert_same(model(elements(6, 3)), elements(6, 3) + (1 if is_pocl else 3))


def test_reads_checks_and_loops(tmp_path, put):
    with nncompiler.load(sketches.selecting(tmp_path)) as model:
        for values in ([1, -2, 3], [], [-1] * 70, [5] * 6, [-1] * 99 + [2]):
            kept = [value for value in values if value > 0]
            assert_same(model(put(model, np.float32(values))), np.float32(kept) + sum(range(len(kept) + 1)))
        with pytest.raises(nncompiler.InputError, match=r"^the count is 7, and --bound is 6$"):
            model(put(model, np.ones(7, np.float32)))
        assert_same(model(put(model, np.float32([4]))), np.float32([5]))


@pytest.mark.parametrize(
    ("plans", "shape", "message"),
    [
        (
            [shifting(1, length=(1, 1)), shifting(1, length=(2, 512))],
            (9, 600),
            "input 'x' has length = 600 on axis 1, and the bundle serves 1..512: compile it with --dim length=1..600",
        ),
        ([shifting(1, length=(4, 8))], (1, 0), "serves 4..8: compile it with --dim length=0..8"),
        ([shifting(1, length=(32, 96, 32))], (1, 128), "serves 32..96:32: compile it with --dim length=32..128:32"),
        ([shifting(1, length=(32, 96, 32))], (1, 48), "serves 32..96:32: compile it with --dim length=32..96:16"),
        ([shifting(1, 1, flag="--shape x")], (1, 101), "compile it with --shape x=1x0..101"),
        (
            [shifting(1)],
            (5,),
            "takes x=Nx0..100, but it was given x=5. Input 'x' lacks the batch axis: reshape it to 1x5",
        ),
        ([shifting(1)], (), "Input 'x' must have rank 2, not 0"),
    ],
)
def test_shapes_that_are_not_served(tmp_path, plans, shape, message):
    with load(tmp_path, *plans) as model, pytest.raises(nncompiler.InputError) as refusal:
        model(elements(*shape))
    assert str(refusal.value).endswith(message)


def test_the_shapes_that_are_served(tmp_path, small, decoder):
    with load(tmp_path, shifting(1, 1), shifting(1, 4), shifting(1, length=(128, 256, 64))) as model:
        assert model.shapes == [{"x": (None, range(101))}, {"x": (None, range(128, 257, 64))}]
    with nncompiler.load(small) as model:
        assert model.shapes == [{"x": (None, 64), "n": (None, 3)}]
    assert decoder.shapes == [{"x": (range(1, 5),), "mask": (None,)}]


@pytest.fixture
def decoder(tmp_path):
    with nncompiler.load(sketches.decoder(tmp_path / "decoder")) as model:
        yield model


def step(model, state, values, past):
    total, firsts = model(np.float32(values), np.ones(past + len(values), np.float32), state=state)
    return total.item(), firsts.item()


def test_state_is_hidden_and_carried(decoder):
    assert [spec.name for spec in decoder.inputs + decoder.outputs] == ["x", "mask", "total", "firsts"]
    state = decoder.new_state()
    assert isinstance(state, nncompiler.State)
    assert [step(decoder, state, *call) for call in [([1, 2, 3], 0), ([4], 3), ([5], 4)]] == [(6, 1), (10, 5), (15, 10)]
    outputs = decoder.run({"x": np.float32([6]), "mask": np.ones(6, np.float32)}, state=state)
    assert {name: value.item() for name, value in outputs.items()} == {"total": 21, "firsts": 16}
    state.reset()
    assert step(decoder, state, [7], 0) == (7, 7)


def test_a_call_with_no_state_starts_afresh_and_allocates_nothing(decoder, monkeypatch):
    assert step(decoder, None, [1, 2], 0) == (3, 1)
    monkeypatch.delattr(cl, "Buffer")
    assert step(decoder, None, [4], 0) == (4, 4)


@pytest.mark.parametrize("duplicate", [nncompiler.State.copy, copy.copy, copy.deepcopy])
def test_copies_go_their_own_way(decoder, duplicate):
    state = decoder.new_state()
    new = duplicate(state)
    step(decoder, state, [1, 2], 0)
    branch = duplicate(state)
    assert step(decoder, state, [10], 2) == (13, 11)
    assert step(decoder, branch, [20, 30], 2) == (53, 21)
    assert step(decoder, state, [100], 3) == (113, 111)
    assert step(decoder, new, [5], 0) == (5, 5)


def test_a_refused_call_leaves_the_state_as_it_was(decoder):
    state = decoder.new_state()
    for past, expected in [(0, (3, 1)), (2, (6, 2))]:
        with pytest.raises(nncompiler.InputError, match="the first element is -9"):
            step(decoder, state, [-9, 50, 50], past)
        follows = f"input 'mask' has shape 9, but {past + 1} follows from seq = 1 in 'x' and past = {past} in the state"
        with pytest.raises(nncompiler.InputError, match=follows):
            step(decoder, state, [1], 8)
        assert step(decoder, state, [1, 2], past) == expected


def test_a_full_state(decoder):
    state = decoder.new_state()
    for past in (0, 4, 8, 12):
        assert step(decoder, state, [1] * 4, past)[0] == past + 4
    with pytest.raises(
        nncompiler.InputError, match=r"state is full: past has reached 16 .* limit is 12.* past=0\.\.32"
    ):
        step(decoder, state, [1], 16)


def test_a_state_keeps_the_shape_of_its_first_call(tmp_path):
    live = port(size(0), bound=[8])
    listed = [launch("add", size(0), "input0 input1 output1"), launch("shift", size(0), "output1 output0", 0)]
    described = plan([live, live], [live, live], listed, dims=[dim("n", 1, 8, 0, (0, 0))])
    carried = [{"input": 1, "output": 1, "bytes": 32, "in_place": False, "is_seed": False}]
    with nncompiler.load(write(tmp_path, "x h", "y h2", [described], state=carried)) as model:
        state = model.new_state()
        for times in (1, 2, 3):
            assert_same(model(cl_array.to_device(model.queue, elements(3)), state=state), times * elements(3))
        with pytest.raises(nncompiler.InputError, match="state holds 'h' of shape 3, and these inputs need 5: reset"):
            model(elements(5), state=state)
        state.reset()
        assert_same(model(elements(5), state=state), elements(5))


def test_the_seed_of_a_fixed_plan(tmp_path):
    with nncompiler.load(sketches.counter(tmp_path)) as model:
        state = model.new_state(seed=(7 << 32) + 5)
        assert [model(state=state).tolist() for _ in range(3)] == [[5, 7, calls, 0] for calls in range(3)]
        assert model().tolist() == model().tolist() == [0, 0, 0, 0]
        branch = state.copy()
        assert model(state=branch).tolist() == [5, 7, 3, 0]
        branch.reset()
        assert model(state=branch).tolist() == [5, 7, 0, 0]
        for seed in (-1, 1 << 64, 0.5, "1"):
            with pytest.raises(nncompiler.InputError, match="a seed must be an integer"):
                model.new_state(seed)


def test_threads_take_turns_with_a_state(tmp_path):
    with nncompiler.load(sketches.counter(tmp_path)) as model, ThreadPoolExecutor(4) as pool:
        state = model.new_state()
        counts = list(pool.map(lambda number: model(state=state if number % 2 else None)[2], range(400)))
    assert (set(counts[::2]), sorted(counts[1::2])) == ({0}, list(range(200)))


def test_a_state_serves_only_its_own_model(decoder, tmp_path):
    with nncompiler.load(tmp_path / "decoder") as other:
        foreign = other.new_state()
    with pytest.raises(nncompiler.InputError, match="belongs to another model"):
        step(decoder, foreign, [1], 0)
    with pytest.raises(nncompiler.InputError, match=r"must come from model.new_state\(\), but it is of type dict"):
        step(decoder, {}, [1], 0)
    with pytest.raises(nncompiler.RunnerError, match="closed"):
        other.new_state()
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(foreign)


def test_a_model_with_no_state_takes_one(tmp_path):
    with load(tmp_path, shifting(1)) as model:
        assert_same(model(elements(9, 2), state=model.new_state().copy()), elements(9, 2) + 1)


def test_warming_up_launches_what_zeros_would_not_and_keeps_within_the_checks(tmp_path, monkeypatch):
    seen, enqueue = set(), cl.enqueue_nd_range_kernel

    def record(queue, kernel, items, group):
        seen.add((kernel.function_name, items[0]))
        return enqueue(queue, kernel, items, group)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", record)
    with nncompiler.load(sketches.rarely_launching(tmp_path)) as model:
        model.warm_up()
        large = {("shift", 65535)} if steps.is_pocl_cpu(model.queue.device) else set()
    assert seen == {(name, 1) for name in ("idle", "integer", "step_key", "shift", "add")} | large


NO_COMPILES = """
import os, pathlib, sys, numpy, nncompiler
compiled = lambda: sorted(pathlib.Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so"))
model = nncompiler.load(sys.argv[1])
model.warm_up()
before = compiled()
for length, count in [(100, 3), (1, 65534), (51, 65535), (2, 70000)]:
    assert model(numpy.full(length, count, "f4")).shape == (count,)
assert compiled() == before
"""


def test_pocl_compiles_nothing_after_a_warm_up(tmp_path):
    python(NO_COMPILES, sketches.rarely_launching(tmp_path / "bundle"), cwd=ROOT, POCL_CACHE_DIR=tmp_path / "cache")


def test_warming_up_changes_no_result_and_no_state(tmp_path, decoder, small):
    state = decoder.new_state()
    step(decoder, state, [1, 2], 0)
    decoder.warm_up()
    assert (step(decoder, state, [3, 4], 2), step(decoder, None, [5], 0)) == ((10, 4), (5, 5))
    with load(tmp_path, shifting(size(1))) as model:
        model(elements(2, 7))
        model.warm_up()
        assert_same(model(elements(2, 7)), elements(2, 7) + 7)
    with nncompiler.load(small) as model:
        model.warm_up()
        assert all(plan.is_prepared for plan in model._executable.plans)
        assert_outputs_close(model.run(small_feeds(5)), small_expected(small_feeds(5)))
    with pytest.raises(nncompiler.RunnerError, match="closed"):
        model.warm_up()
