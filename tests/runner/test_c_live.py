"""The C runner on live extents, control steps and state, in bundles that no compiler wrote.

`Both` also holds it to the Python runner's bytes and messages.
"""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl.array as cl_array
import pytest
from numpy.testing import assert_array_equal

from tests.runner import sketches
from tests.runner.harness import (
    ROOT,
    SANITIZERS,
    Both,
    CModel,
    Refused,
    build,
    edit_manifest,
    python,
    run_program,
    succeed,
    tensors,
    used_part,
)
from tests.runner.sketches import dim, elements, launch, plan, port, shifting, size, tensor, write


@pytest.fixture
def load(library, tmp_path):
    return lambda *plans: Both(library, write(tmp_path, "x", "y", plans))


@pytest.fixture
def decoder(library, tmp_path):
    with Both(library, sketches.decoder(tmp_path / "decoder")) as model:
        yield model


def step(model, state, values, past):
    total, firsts = model(np.float32(values), np.ones(past + len(values), np.float32), state=state)
    return total.item(), firsts.item()


def enqueue(model, x, room):
    """The one output, from a buffer of `room` elements of which no other may change."""
    buffers = [cl_array.to_device(model.python.queue, array) for array in (x, np.full(room, 77, np.float32))]
    model.c.call("enqueue", tensors(buffers[:1]), outputs := tensors(buffers[1:]))
    whole = buffers[1].get()
    y = used_part(whole, outputs[0].shape)
    assert (whole[y.size :] == 77).all()
    return y


SHAPES = [(1, 5), (4, 100), (1, 5), (1, 5), (3, 0), (0, 7), (2, 64), (9, 3), (13, 64), (9, 0), (1, 1)]


@pytest.mark.parametrize("rows", [(1, 4), (0, 4), (2, 8, 3), (2, 9, 3), 1, 4])
def test_any_batch_at_any_length(load, rows):
    with load(shifting(1, rows)) as model:
        for shape in SHAPES:
            x = elements(*shape)
            assert [(output.shape, output.size) for output in model.c.describe(x)] == [(shape, x.nbytes)]
            assert_array_equal(model(x)[0], x + 1, strict=True)
            assert_array_equal(enqueue(model, x, x.size + 9), x + 1, strict=True)


def test_each_run_takes_the_first_plan_that_does_not_defer(load):
    few = shifting(10, entry=[[3, "mul", size(0), -1], [3, "add", size(3), 2]], when=size(3))
    with load(few, shifting(20)) as model:
        for rows, added in [(2, [10] * 2), (3, [20] * 3), (9, [20] * 8 + [10]), (7, [20] * 7)]:
            assert_array_equal(model(elements(rows, 2))[0], elements(rows, 2) + np.float32(added)[:, None])


def test_a_plan_that_defers_serves_if_no_other_does(load):
    with load(shifting(10, when=-1), shifting(20, length=(0, 3))) as model:
        for shape, added in [((2, 3), 20), ((2, 4), 10), ((9, 4), 10)]:
            assert_array_equal(model(elements(*shape))[0], elements(*shape) + added)


def test_fixed_batches_share_the_rows_of_a_live_length(load):
    with load(shifting(10, 1), shifting(40, 4)) as model:
        for rows, added in [(2, [10] * 2), (3, [40] * 3), (9, [40] * 8 + [10])]:
            assert_array_equal(model(elements(rows, 5))[0], elements(rows, 5) + np.float32(added)[:, None])


def test_instructions_round_down_and_do_not_overflow(program, tmp_path):
    huge = 1 << 62
    cases = [("add", 5, -2, 3), ("mul", 5, -2, -10), ("min", 5, 3, 3), ("max", 5, 7, 7)]
    cases += [("div", 5, 2, 2), ("div", -7, 2, -4), ("div", -8, 2, -4), ("div", 5, 0, 5), ("div", -2 * huge, -1, -99)]
    cases += [("add", huge, huge, 99), ("add", -2 * huge, -1, -99), ("mul", -huge, -4, 99), ("mul", huge, -4, -99)]
    listed = []
    for place, (operation, a, b, _) in enumerate(cases):
        code = [[1, operation, a, b], [1, "min", size(1), 99], [1, "max", size(1), -99]]
        listed += [{"compute": code}, launch("shift", 1, f"input0 output0+{place}", size(1))]
    bundle = write(tmp_path, "x", "y", [plan([port(1)], [port(len(cases))], listed, sizes=2)])
    assert run_program(program, bundle, {"x": elements(1)})[0].tolist() == [result for *_, result in cases]


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind, as a device that takes chains apart")
def test_the_links_of_a_chain_have_live_values(small, tmp_path):
    described = shifting(1)
    chain = described["launches"][1] | {"links": [launch("shift", size(2), "input0 output0", size(1))]}
    described["launches"][1:] = [
        {"compute": [[4, "add", 0, 1]]},
        {"while": size(4), "launches": [chain, {"compute": [[4, "add", 0, 0]]}]},
    ]
    bundle, program = (
        write(tmp_path, "x", "y", [described]),
        build(small, small / "main.c", tmp_path / "run", small / "model.c"),
    )
    simulator = succeed("oclgrind", "printenv", "LD_PRELOAD").strip()
    settings = {"NNCOMPILER_OPENCL": simulator, "NNCOMPILER_DEVICE": None, "NNCOMPILER_CACHE": tmp_path}
    (y,) = run_program(program, bundle, {"x": elements(6, 3)}, **settings)
    assert_array_equal(y, elements(6, 3) + 3)


def test_reads_checks_and_loops(library, program, tmp_path):
    bundle = sketches.selecting(tmp_path)
    with Both(library, bundle) as model:
        assert model.c.describe(elements(3))[0].shape == (6,)
        for values in ([1, -2, 3], [], [-1] * 70, [5] * 6, [-1] * 99 + [2]):
            x, kept = np.float32(values), [value for value in values if value > 0]
            for y in (*model(x), enqueue(model, x, 6), *run_program(program, bundle, {"x": x})):
                assert_array_equal(y, np.float32(kept) + sum(range(len(kept) + 1)), strict=True)
        with pytest.raises(Refused, match=r"^the count is 7, and --bound is 6$"):
            model(np.ones(7, np.float32))
        with pytest.raises(Refused, match="output 'y' needs 24 bytes, and was given 20"):
            enqueue(model, elements(2), 5)


def test_only_an_extent_that_depends_on_data_is_described_by_its_bound(load):
    listed = [
        launch("integer", 1, "input0 arena0"),
        {"read": 1, "tensor": tensor("arena0")},
        {"compute": [[2, "add", size(0), -2], [3, "mul", size(1), size(2)]]},
        {"check": size(2), "message": ["x is too short: ", size(0)]},
        launch("shift", size(3), "input0 output0", 1),
    ]
    inputs, outputs = [port(size(0), bound=[9])], [port(size(1), size(2), bound=[4, 7])]
    with load(plan(inputs, outputs, listed, dims=[dim("n", 1, 9, 0, (0, 0))])) as model:
        assert model.c.describe(elements(5))[0].shape == (4, 3)
        assert model(elements(5) + 1)[0].tolist() == [[2, 3, 4]]
        with pytest.raises(Refused, match=r"status 3: x is too short: 1$"):
            model.c.describe(elements(1))


def test_an_extent_past_its_bound_is_not_copied(program, tmp_path):
    listed = [launch("integer", 1, "input0 arena0"), {"read": 0, "tensor": tensor("arena0")}]
    listed.append(launch("shift", 1, "input0 output0", 0))
    bundle = write(tmp_path, "x", "y", [plan([port(1)], [port(size(0), bound=[4])], listed, sizes=1)])
    for extent in (-1, 5):
        with pytest.raises(Refused, match=f"damaged: it gives axis 0 of 'y' an extent of {extent}, and room for 4"):
            run_program(program, bundle, {"x": np.float32([extent])})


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
        ([shifting(1, length=ends) for ends in [(1, 4), (1, 4), (8, 9)]], (1, 6), "serves 1..4 or 8..9: compile"),
        ([shifting(1, 1, flag="--shape x")], (1, 101), "compile it with --shape x=1x0..101"),
        ([shifting(1)], (5,), "takes x=Nx0..100, but it was given x=5. Input 'x' lacks the batch axis"),
        ([shifting(1)], (), "Input 'x' must have rank 2, not 0"),
    ],
)
def test_shapes_that_are_not_served(load, program, tmp_path, plans, shape, message):
    with load(*plans) as model, pytest.raises(Refused, match=message):
        model(elements(*shape))
    with pytest.raises(Refused, match=message):
        run_program(program, tmp_path, {"x": elements(*shape)})


def test_the_shapes_that_are_served(library, small, decoder, tmp_path):
    plans = shifting(1, 1), shifting(1, 4), shifting(1, length=(128, 256, 64))
    with CModel(library, write(tmp_path / "ranges", "x", "y", plans)) as model:
        assert model.shapes == [{"x": (None, range(101))}, {"x": (None, range(128, 257, 64))}]
        for place in [(2, 0, 1), (0, 1, 1), (0, 0, 2)]:
            assert model.library.model_served_extents(model.handle, *map(ctypes.c_size_t, place)).low == -1
    with CModel(library, small) as model:
        assert model.shapes == [{"x": (None, 64), "n": (None, 3)}]
    assert decoder.c.shapes == [{"x": (range(1, 5),), "mask": (None,)}]


def test_state_is_hidden_carried_copied_and_reset(decoder):
    ports = decoder.c.ports("input") + decoder.c.ports("output")
    assert [port.name for port in ports] == [b"x", b"mask", b"total", b"firsts"]
    state = decoder.new_state()
    new = state.copy()
    assert step(decoder, state, [1, 2], 0) == (3, 1)
    branch = state.copy()
    assert step(decoder, state, [10], 2) == (13, 11)
    assert step(decoder, branch, [20, 30], 2) == (53, 21)
    assert step(decoder, None, [8], 0) == step(decoder, None, [8], 0) == (8, 8)
    assert step(decoder, state, [100], 3) == (113, 111)
    assert step(decoder, new, [5], 0) == (5, 5)
    state.reset()
    assert step(decoder, state, [7], 0) == (7, 7)


def test_a_refused_call_leaves_the_state_as_it_was(decoder):
    state = decoder.new_state()
    for past, expected in [(0, (3, 1)), (2, (6, 2))]:
        with pytest.raises(Refused, match="the first element is -9"):
            step(decoder, state, [-9, 50, 50], past)
        with pytest.raises(Refused, match=f"'mask' has shape 9, but {past + 1} follows from seq = 1 in 'x' and past"):
            step(decoder, state, [1], 8)
        with pytest.raises(Refused, match="input 'x' has seq = 5"):
            step(decoder, state, [1] * 5, past)
        assert step(decoder, state, [1, 2], past) == expected


def test_a_full_state(decoder):
    state = decoder.new_state()
    for past in (0, 4, 8, 12):
        assert step(decoder, state, [1] * 4, past)[0] == past + 4
    with pytest.raises(Refused, match=r"state is full: past has reached 16 .* limit is 12.* --dim past=0\.\.32$"):
        step(decoder, state, [1], 16)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_state_starts_as_zeros_in_the_shape_of_its_first_call(library, tmp_path, in_place):
    live = port(size(0), bound=[8])
    listed = [launch("add", size(0), "input1 input0 output0"), launch("shift", size(0), "output0 output1", 0)]
    described = plan([live, live], [live, live], listed, dims=[dim("n", 1, 8, 0, (1, 0))])
    carried = [{"input": 0, "output": 0, "bytes": 32, "in_place": in_place, "is_seed": False}]
    with Both(library, write(tmp_path, "h x", "h2 y", [described], state=carried)) as model:
        state = model.new_state()
        for times in (1, 2):
            assert_array_equal(model(elements(3), state=state)[0], times * elements(3))
        with pytest.raises(Refused, match="state holds 'h' of shape 3, and these inputs need 5: reset"):
            model(elements(5), state=state)
        state.reset()
        x, y = (cl_array.to_device(model.python.queue, elements(5)) for _ in range(2))
        for times in (1, 2):
            model.c.call("enqueue", tensors([x]), tensors([y]), state.c)
            assert_array_equal(y.get(), times * elements(5))


def test_the_seed_of_a_fixed_plan(library, program, tmp_path):
    bundle = sketches.counter(tmp_path)
    with Both(library, bundle) as model:
        state = model.new_state(seed=(7 << 32) + 5)
        assert [model(state=state)[0].tolist() for _ in range(3)] == [[5, 7, calls, 0] for calls in range(3)]
        assert model()[0].tolist() == model()[0].tolist() == [0, 0, 0, 0]
        branch = state.copy()
        assert model(state=branch)[0].tolist() == [5, 7, 3, 0]
        branch.reset()
        assert model(state=branch)[0].tolist() == [5, 7, 0, 0]
    assert run_program(program, bundle, {})[0].tolist() == [0, 0, 0, 0]
    (key,) = run_program(program, bundle, {}, options=["--seed", (1 << 64) - 2, "--iterations", 2])
    assert key.tolist() == [(1 << 32) - 2, (1 << 32) - 1, 0, 0]


def test_threads_take_turns_with_a_state(library, tmp_path):
    with CModel(library, sketches.counter(tmp_path)) as model, ThreadPoolExecutor(4) as pool:
        state = model.new_state()
        counts = list(pool.map(lambda number: model(state=state if number % 2 else None)[0][2], range(400)))
    assert (set(counts[::2]), sorted(counts[1::2])) == ({0}, list(range(200)))


def test_a_state_serves_only_its_own_runner(library, decoder, tmp_path):
    with CModel(library, tmp_path / "decoder") as other:
        foreign = other.new_state()
    with pytest.raises(Refused, match="status 3: the state belongs to another runner"):
        step(decoder.c, foreign, [1], 0)


def test_a_model_with_no_state_takes_one(load):
    with load(shifting(1)) as model:
        assert_array_equal(model(elements(9, 2), state=model.new_state().copy())[0], elements(9, 2) + 1)


def test_states_under_the_sanitizers(small, tmp_path):
    program = build(small, "decoding.c", tmp_path / "decoding", small / "model.c", *SANITIZERS.split())
    printed = succeed(program, sketches.decoder(tmp_path / "bundle"))
    assert printed.split() == ["1", "3", "refused", "refused", "6", "7", "16", "9"]


def count(model, action):
    """What `action` asks of the driver."""
    model.library.start_counting()
    action()
    names = ("arguments", "fills", "buffers", "launches", "kernels")
    return dict(zip(names, (ctypes.c_int * len(names)).in_dll(model.library, "counts"), strict=True))


def test_only_arguments_that_change_are_set_and_empty_launches_are_skipped(counting, tmp_path):
    with CModel(counting, write(tmp_path, "x", "y", [shifting(size(1))])) as model:
        model(elements(1, 3))
        found = [count(model, lambda s=shape: model(elements(*s))) for shape in [(2, 3), (2, 4), (2, 0), (1, 4)]]
    assert [(each["arguments"], each["launches"]) for each in found] == [(0, 1), (1, 1), (0, 0), (0, 1)]


def test_a_fresh_state_allocates_nothing_and_leaves_an_empty_cache_alone(counting, tmp_path):
    with CModel(counting, sketches.decoder(tmp_path)) as model:
        step(model, None, [1], 0)
        found = count(model, lambda: step(model, None, [2], 0))
    assert (found["buffers"], found["fills"]) == (0, 1)


@pytest.mark.parametrize(
    ("sketch", "kernels", "call"),
    [
        (lambda folder: write(folder, "x", "y", [shifting(1, 1), shifting(1, (0, 4))]), 2, [elements(3, 2)]),
        (sketches.selecting, 3, [elements(4)]),
        (sketches.decoder, 5, [elements(2) + 1, elements(2)]),
        (sketches.counter, 1, []),
    ],
)
def test_warming_up_launches_every_kernel_and_changes_no_result(counting, tmp_path, sketch, kernels, call):
    with Both(counting, sketch(tmp_path)) as model:
        assert count(model.c, model.c.warm_up)["kernels"] == kernels
        assert count(model.c, model.c.warm_up)["launches"] == 0
        model(*call)


def test_warming_up_launches_what_zeros_would_not(counting, tmp_path):
    with CModel(counting, sketches.rarely_launching(tmp_path)) as model:
        assert count(model, model.warm_up)["kernels"] == 5


NO_COMPILES = """
import os, pathlib, sys, numpy
from tests.runner.harness import CModel
compiled = lambda: sorted(pathlib.Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so"))
with CModel(*sys.argv[1:]) as model:
    model.warm_up()
    before = compiled()
    for length, count in [(100, 3), (1, 65534), (51, 65535), (2, 70000)]:
        assert model(numpy.full(length, count, "f4"))[0].shape == (count,)
assert compiled() == before
"""


def test_pocl_compiles_nothing_after_a_warm_up(library, tmp_path):
    bundle = sketches.rarely_launching(tmp_path / "bundle")
    python(NO_COMPILES, library, bundle, cwd=ROOT, POCL_CACHE_DIR=tmp_path / "cache")


def first(manifest, name):
    return next(step for step in manifest["plans"][0]["launches"] if name in step)


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["plans"][0].update(sizes=3),
        lambda manifest: manifest["plans"][0].update(sizes=-1),
        lambda manifest: manifest["plans"][0].update(when=size(8)),
        lambda manifest: manifest["plans"][0].update(entry=[[8, "add", 0, 0]]),
        lambda manifest: manifest["plans"][0].update(entry=[[2, "pow", 0, 0]]),
        lambda manifest: manifest["plans"][0].update(entry=[[2, "add", 0]]),
        lambda manifest: manifest["plans"][0]["dims"][0].update(size=-1),
        lambda manifest: manifest["plans"][0]["dims"][0].update(input=4),
        lambda manifest: manifest["plans"][0]["dims"][0].update(axis=1),
        lambda manifest: manifest["plans"][0]["dims"][0].update(step=0),
        lambda manifest: manifest["plans"][0]["inputs"][0].pop("bound"),
        lambda manifest: manifest["plans"][0]["inputs"][0].update(batched=True),
        lambda manifest: manifest["plans"][0]["launches"].append({"while": 0, "launches": [{"compute": [[9]]}]}),
        lambda manifest: first(manifest, "kernel").update(scalars=[size(8)]),
        lambda manifest: first(manifest, "read").update(read=8),
        lambda manifest: first(manifest, "read").update(tensor=tensor("input0")),
        lambda manifest: first(manifest, "check").update(message=[size(8)]),
        lambda manifest: manifest["state"][0].update(output=4),
        lambda manifest: manifest["state"][0].update(input=2),
        lambda manifest: manifest.update(state=manifest["state"] * 3),
    ],
)
def test_a_manifest_that_leads_outside_its_registers_or_ports_is_not_followed(program, tmp_path, change):
    edit_manifest(sketches.decoder(tmp_path), change)
    with pytest.raises(Refused, match=r"manifest\.json is damaged"):
        run_program(program, tmp_path, {"x": elements(1), "mask": elements(1)})
