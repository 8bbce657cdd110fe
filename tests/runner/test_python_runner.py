"""The Python runner's interface."""

import ast
import copy as copying
import io
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pyopencl.array as cl_array
import pyopencl.tools as cl_tools
import pytest

import nncompiler
from nncompiler.runtime import devices, plans, progress
from tests.compiled import compile_model
from tests.onnx_models import assert_outputs_close, make_model, node
from tests.runner.harness import execute, python, small_expected, small_feeds

FEEDS = small_feeds(4)


@pytest.fixture(scope="module")
def model(small):
    with nncompiler.load(small) as model:
        yield model


def on_device(queue, feeds):
    return {name: cl_array.to_device(queue, value) for name, value in feeds.items()}


def on_host(outputs):
    return {name: value.get() for name, value in outputs.items()}


def test_ports_are_as_the_source_model_declares_them(model):
    assert model.inputs == (("x", ("rows", 64), np.float32), ("n", ("rows", 3), np.int32))
    assert model.outputs == (("y", (None, 64), np.float32), ("m", (None, 3), np.int32))


def test_outputs_belong_to_the_caller(model):
    first, first_on_device = model.run(FEEDS), model.run(on_device(model.queue, FEEDS))
    model.run(small_feeds(4, seed=1))
    model.run(on_device(model.queue, small_feeds(4, seed=1)))
    assert_outputs_close(first, small_expected(FEEDS))
    assert_outputs_close(on_host(first_on_device), small_expected(FEEDS))


def test_a_call_by_position_gives_a_tuple(model):
    y, m = model(FEEDS["x"], FEEDS["n"])
    assert_outputs_close({"y": y, "m": m}, small_expected(FEEDS))


@pytest.mark.parametrize(("rows", "batches"), [(1, [1]), (2, [1, 1]), (3, [4]), (5, [4, 1]), (11, [4, 4, 4])])
def test_rows_go_to_the_largest_plan_that_is_more_than_half_full(model, rows, batches):
    assert [plan.batch for plan in model._executable.runs({"x": (rows, 64), "n": (rows, 3)})] == batches


def test_a_plan_is_built_when_it_is_first_used(small):
    with nncompiler.load(small) as model:
        model.run(FEEDS)
        assert [plan.launches is not None for plan in model._executable.plans] == [False, True]


def test_wrong_names_and_counts(model):
    with pytest.raises(nncompiler.InputError, match=r"inputs are \['x', 'n'\], but it was given \['x', 'N'\]"):
        model.run({"x": FEEDS["x"], "N": FEEDS["n"]})
    with pytest.raises(nncompiler.InputError, match=r"takes 2 input\(s\), \['x', 'n'\], but it was given 1"):
        model(FEEDS["x"])
    with pytest.raises(nncompiler.InputError, match="takes a dict"):
        model.run(FEEDS["x"])


@pytest.mark.parametrize("rows", [0, 1, 3, 4, 11])
@pytest.mark.parametrize("skipped", [0, 1, 64])
def test_device_arrays_at_any_offset(model, rows, skipped):
    """Skipping one element leaves every input unaligned, and skipping 64 leaves them aligned."""
    feeds, shifted = small_feeds(rows), {}
    for name, value in feeds.items():
        whole = cl_array.to_device(model.queue, np.append(np.full(skipped, 77, value.dtype), value))
        shifted[name] = cl_array.Array(model.queue, value.shape, value.dtype, data=whole.base_data, offset=4 * skipped)
    assert_outputs_close(on_host(model.run(shifted)), small_expected(feeds))
    assert_outputs_close(model.run(feeds), small_expected(feeds))


def test_host_and_device_arrays_together(model):
    mixed = FEEDS | {"n": cl_array.to_device(model.queue, FEEDS["n"])}
    assert_outputs_close(on_host(model.run(mixed)), small_expected(FEEDS))


def test_a_device_array_over_unaligned_host_memory(model):
    raw = np.zeros(1024, np.float32)
    lent = raw[-raw.ctypes.data % 256 // 4 + 1 :][:256]
    lent[:] = FEEDS["x"].ravel()
    buffer = cl.Buffer(model.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=lent)
    feeds = FEEDS | {"x": cl_array.Array(model.queue, (4, 64), np.float32, data=buffer)}
    assert_outputs_close(on_host(model.run(feeds)), small_expected(FEEDS))


def test_device_arrays_are_not_waited_for_and_their_events_are_obeyed(model):
    on_host(model.run(on_device(model.queue, FEEDS)))
    feeds, other = on_device(model.queue, small_feeds(4, seed=1)), cl.CommandQueue(model.queue.context)
    source, gate = cl_array.to_device(other, FEEDS["x"]), cl.UserEvent(other.context)
    feeds["x"].add_event(cl.enqueue_copy(other, feeds["x"].data, source.data, wait_for=[gate]))
    other.flush()
    try:
        outputs = model.run(feeds)
        is_done = cl.enqueue_marker(model.queue).command_execution_status == cl.command_execution_status.COMPLETE
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert not is_done
    assert_outputs_close(on_host(outputs), small_expected(small_feeds(4, seed=1) | {"x": FEEDS["x"]}))


def test_the_queue_of_an_inputs_event_is_flushed(model, monkeypatch):
    feeds, other, flushed = on_device(model.queue, FEEDS), cl.CommandQueue(model.queue.context), []
    gate, flush = cl.UserEvent(other.context), cl.CommandQueue.flush
    gate.set_status(cl.command_execution_status.COMPLETE)
    feeds["x"].events += [cl.enqueue_marker(other), gate]
    monkeypatch.setattr(cl.CommandQueue, "flush", lambda queue: (flushed.append(queue), flush(queue)))
    assert_outputs_close(on_host(model.run(feeds)), small_expected(FEEDS))
    assert flushed == [other, model.queue]


def test_device_outputs_carry_the_event_of_their_run(model):
    feeds, other = on_device(model.queue, FEEDS), cl.CommandQueue(model.queue.context)
    on_host(model.run(feeds))
    gate = cl.UserEvent(other.context)
    feeds["x"].add_event(gate)
    try:
        outputs = model.run(feeds)
        states = [event.command_execution_status for array in outputs.values() for event in array.events]
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert len(states) == 2 and cl.command_execution_status.COMPLETE not in states
    assert_outputs_close({name: array.get(other) for name, array in outputs.items()}, small_expected(FEEDS))


@pytest.mark.parametrize("rows", [4, 3, 5])
def test_the_event_of_an_output_is_that_of_the_last_command(model, monkeypatch, rows):
    """That is a launch, or the copy of rows that are padded or unaligned. No marker follows it."""
    feeds, made = on_device(model.queue, small_feeds(rows)), []
    on_host(model.run(feeds))
    for name in ("enqueue_nd_range_kernel", "enqueue_copy"):
        enqueue = getattr(cl, name)
        monkeypatch.setattr(cl, name, lambda *a, enqueue=enqueue, **k: made.append(enqueue(*a, **k)) or made[-1])
    assert [array.events for array in model.run(feeds).values()] == [made[-1:]] * 2
    assert made[-1].command_type == (cl.command_type.NDRANGE_KERNEL if rows == 4 else cl.command_type.COPY_BUFFER)


def test_device_outputs_stay_valid_through_later_calls(model):
    cases = [small_feeds(rows, seed) for seed, rows in enumerate([4, 4, 4, 3, 4, 1, 1, 8, 4])]
    results = [model.run(on_device(model.queue, feeds)) for feeds in cases]
    for outputs, feeds in zip(results, cases, strict=True):
        assert_outputs_close(on_host(outputs), small_expected(feeds))


def test_kernels_do_not_read_a_write_only_input(model, monkeypatch):
    write_only = cl_tools.ImmediateAllocator(model.queue, cl.mem_flags.WRITE_ONLY)
    x, bound, point_at = cl_array.to_device(model.queue, FEEDS["x"], write_only), [], plans.Slot.point_at
    monkeypatch.setattr(plans.Slot, "point_at", lambda *given: (bound.append(given[1]), point_at(*given)))
    assert_outputs_close(on_host(model.run(FEEDS | {"x": x})), small_expected(FEEDS))
    assert bound and x.base_data not in bound


@pytest.mark.filterwarnings("ignore:Array has different queue")  # PoCL 3.0 corrupts its heap if a queue frees them.
@pytest.mark.parametrize("rows", [4, 7])
def test_arrays_in_shared_virtual_memory(model, rows):
    """The model must go on working once they are freed."""
    if not model.queue.device.version.startswith(("OpenCL 2", "OpenCL 3")) or not model.queue.device.svm_capabilities:
        pytest.skip("the device has no shared virtual memory")
    feeds, shared = small_feeds(rows), cl_tools.SVMAllocator(model.queue.context)
    copies = [{name: cl_array.to_device(model.queue, x, shared) for name, x in feeds.items()} for _ in range(8)]
    for inputs in copies:
        assert_outputs_close(on_host(model.run(inputs)), small_expected(feeds))
    del copies, inputs
    assert_outputs_close(model.run(feeds), small_expected(feeds))


def test_unusable_device_arrays(model):
    with pytest.raises(nncompiler.InputError, match="'x' is not on the model's queue"):
        model.run(on_device(cl.CommandQueue(model.queue.context), FEEDS))
    transposed = cl_array.to_device(model.queue, FEEDS["x"].T.copy()).T
    with pytest.raises(nncompiler.InputError, match="'x' is not contiguous"):
        model.run(FEEDS | {"x": transposed})


def test_a_queue_of_the_callers_own(small, model):
    context = cl.Context([model.queue.device])
    queue = cl.CommandQueue(context)
    with nncompiler.load(small, queue=queue) as own:
        assert own.queue is queue
        outputs = own.run(on_device(queue, FEEDS))
    assert_outputs_close(on_host(outputs), small_expected(FEEDS))
    with pytest.raises(nncompiler.DeviceError, match="not both"):
        nncompiler.load(small, "cpu", queue=queue)
    unordered = cl.CommandQueue(queue.context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    with pytest.raises(nncompiler.DeviceError, match="must be in-order"):
        nncompiler.load(small, queue=unordered)


@pytest.mark.parametrize(
    ("platform", "release", "expected"),
    [("rusticl", "22.3.6", True), ("rusticl", "25.0.7", False), ("Intel(R) OpenCL Graphics", "22.43", False)],
)
def test_only_an_old_rusticl_is_disbelieved_about_a_kernels_limit(platform, release, expected):
    device = SimpleNamespace(platform=SimpleNamespace(name=platform), driver_version=release, extensions="")
    assert devices.understates_kernel_limits(device) == expected


def test_the_strongest_matching_device_is_chosen(monkeypatch):
    def device(name, kind, units, is_unified):
        facts = {"max_compute_units": units, "max_clock_frequency": 1000, "host_unified_memory": is_unified}
        return SimpleNamespace(name=name, type=kind, platform=SimpleNamespace(name=f"{name} Inc"), **facts)

    found = {
        "0:0": device("Server", cl.device_type.CPU, 256, True),
        "1:0": device("Built-in", cl.device_type.GPU, 96, True),
        "2:0": device("Small card", cl.device_type.GPU, 20, False),
        "2:1": device("Big card", cl.device_type.GPU, 80, False),
    }
    monkeypatch.setattr(devices, "list_devices", lambda: found)
    monkeypatch.setattr(devices, "_builds_kernels", lambda device: True)
    monkeypatch.delenv("NNCOMPILER_DEVICE", raising=False)
    choices = {None: "2:1", "GPU": "2:1", "cpu": "0:0", "1:0": "1:0", "small": "2:0", "card": "2:1", "in inc": "1:0"}
    for spec, indices in choices.items():
        assert devices.select_device(spec) is found[indices]


def test_no_device_at_all(small, tmp_path):
    """pyopencl's loader looks for drivers in two places."""
    code = f"import os, bundle; os.environ['PYOPENCL_HOME'] = {str(tmp_path)!r}; bundle.Model()"
    result = execute(
        sys.executable, "-B", "-c", code, cwd=small.parent, OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES=None
    )
    assert "DeviceError: no OpenCL device was found: install" in result.stderr


def test_threads_share_a_model(small):
    cases = [small_feeds(1 + seed % 9, seed) for seed in range(24)]
    is_nvidia = devices.compute_capability(devices.select_device())  # Its driver crashes: see docs/drivers.md.

    def work(number):
        feeds = cases[number % len(cases)]
        return model.run(feeds) if number % 5 or is_nvidia else on_host(model.run(on_device(model.queue, feeds)))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with nncompiler.load(small) as model, ThreadPoolExecutor(8) as pool:
            results = list(pool.map(work, range(20 * len(cases))))
    finally:
        sys.setswitchinterval(interval)
    for actual, expected in zip(results, 20 * [small_expected(feeds) for feeds in cases], strict=True):
        assert_outputs_close(actual, expected)


def test_closing_while_other_threads_run(small):
    model, expected = nncompiler.load(small), small_expected(FEEDS)

    def work(number):
        if number == 40:
            model.close()
        try:
            assert_outputs_close(model.run(FEEDS), expected)
        except nncompiler.RunnerError as error:
            return str(error)
        return "ran"

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(80))) == {"ran", "the model has been closed"}
    model.close()


def test_device_outputs_outlive_a_model_that_is_dropped(small):
    model, feeds = nncompiler.load(small), small_feeds(400)
    model.run(FEEDS)
    outputs = model.run(on_device(model.queue, feeds))
    marker = cl.enqueue_marker(model.queue)
    del model
    assert marker.command_execution_status == cl.command_execution_status.COMPLETE
    assert_outputs_close(on_host(outputs), small_expected(feeds))


def test_a_pickle_refers_to_the_bundle(model):
    assert len(pickle.dumps(model)) < 1000
    for twin in (pickle.loads(pickle.dumps(model)), copying.copy(model), copying.deepcopy(model)):
        with twin:
            assert type(twin) is type(model)
            assert_outputs_close(twin.run(FEEDS), small_expected(FEEDS))


PICKLE = """
import pickle, sys, numpy
from build import InputError, Model
model = Model()
assert type(pickle.loads(pickle.dumps(model))) is Model
assert type(pickle.loads(pickle.dumps(InputError("why")))) is InputError
assert not {"nncompiler", "onnx", "jinja2"} & sys.modules.keys()
pickle.dump(model, open("model.pickle", "wb"))
numpy.savez("first.npz", **model.run(numpy.load("feeds.npz")))
"""
UNPICKLE = """
import os, pickle, sys, numpy
os.chdir(sys.argv[1])
model = pickle.load(open("model.pickle", "rb"))
assert not {"nncompiler", "build"} & sys.modules.keys()
numpy.savez("second.npz", **model.run(numpy.load("feeds.npz")))
"""


def test_the_generated_runner_unpickles_where_it_cannot_be_imported_and_gives_the_same_bytes(copy, tmp_path, model):
    feeds = small_feeds(7)
    np.savez(tmp_path / "feeds.npz", **feeds)
    python(PICKLE, cwd=tmp_path)
    python(UNPICKLE, tmp_path, cwd=copy / "kernels")
    here = model.run(feeds)
    assert_outputs_close(here, small_expected(feeds))
    for name in ("first.npz", "second.npz"):
        with np.load(tmp_path / name) as there:
            assert {key: there[key].tobytes() for key in there} == {key: here[key].tobytes() for key in here}


def test_the_generated_runner_imports_only_numpy_and_pyopencl(small):
    nodes = list(ast.walk(ast.parse((small / "runner.py").read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == {"numpy", "pyopencl"}


FORK = """
import multiprocessing, sys, numpy, nncompiler
from build import DeviceError, Model
model, inputs = Model(), (numpy.ones((1, 64), "f4"), numpy.ones((1, 3), "i4"))
model(*inputs)

def inherited(): model(*inputs)
def fresh(): nncompiler.load("build")
def closed(): return model.close()

with multiprocessing.get_context("fork").Pool(1) as pool:
    for job in ((inherited,), (fresh,), (model, inputs), (closed,)):
        try:
            print(pool.apply_async(*job).get(60))
        except (DeviceError, nncompiler.DeviceError) as error:
            print(error)
print(model(*inputs)[1])
"""


def test_use_after_fork_is_an_error_and_leaves_the_parent_working(copy):
    *errors, closed, result = python(FORK, cwd=copy.parent).splitlines()
    assert len(errors) == 3
    assert all("was forked" in error and "spawn" in error for error in errors)
    assert (closed, result) == ("None", "[[1 1 1]]")


@pytest.mark.parametrize("is_terminal", [True, False])
@pytest.mark.parametrize("is_slow", [True, False])
def test_progress_shows_only_for_slow_builds_on_a_terminal(small, monkeypatch, is_terminal, is_slow):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0 if is_slow else threading.TIMEOUT_MAX)
    if is_slow:
        monkeypatch.setattr(threading.Timer, "start", lambda timer: (threading.Thread.start(timer), timer.join()))
    with nncompiler.load(small) as model:
        model.run(FEEDS)
    if is_terminal and is_slow:
        assert "Preparing kernels: 1/2" in stream.getvalue()
        assert stream.getvalue().endswith(f"\r{' ' * len('Preparing kernels: 2/2')}\r")
    else:
        assert stream.getvalue() == ""


@pytest.mark.parametrize("target", ["auto", "generic"])
def test_large_host_arrays_at_any_address_and_in_any_batch(target, tmp_path):
    """A CPU works directly in those that are aligned well enough, and must neither keep nor change them."""
    specimen = {"x": np.zeros((2, 16384), np.float32)}
    source = make_model([node("Neg", "x", "y")], specimen, batch="n")
    model = nncompiler.load(compile_model(source, tmp_path, batch=2, target=target))
    results = []
    for skip, rows in (0, 2), (4, 2), (1, 2), (4, 5), (0, 1):
        raw = np.random.default_rng(skip).standard_normal(6 * 16384, np.float32)
        x = raw[-raw.ctypes.data % 256 // 4 + skip :][: rows * 16384].reshape(rows, -1)
        x.flags.writeable = False
        results.append((model(x), -x))
        memory = weakref.ref(raw)
        del raw, x
        assert memory() is None
    for actual, expected in results:
        np.testing.assert_array_equal(actual, expected)


def test_large_outputs_whose_shape_depends_on_data(tmp_path):
    x = np.random.default_rng(0).standard_normal((64, 1024), np.float32)
    masks = [np.arange(64) % 2 == 0, np.arange(64) == 5, np.zeros(64, bool), np.ones(64, bool)]
    source = make_model([node("Compress", "x mask", "y", axis=0)], {"x": x, "mask": masks[0]})
    model = nncompiler.load(compile_model(source, tmp_path))
    for actual, mask in zip([model(x, mask) for mask in masks], masks, strict=True):
        np.testing.assert_array_equal(actual, x[mask], strict=True)
