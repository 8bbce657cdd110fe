"""Build the C runner of a bundle, and drive either runner from a test."""

import atexit
import ctypes
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyopencl
import pytest

import nncompiler
from nncompiler.runtime import devices
from tests.onnx_models import assert_close, assert_outputs_close, make_model, node, run_onnxruntime

ROOT = Path(__file__).parents[2]
CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"
WARNINGS = "-Wall -Wextra -Wpedantic -Wno-c11-extensions -Wshadow -Wconversion -Wvla -Werror"  # glibc's macros use C11.
SANITIZERS = "-g -fsanitize=address,undefined -fno-sanitize-recover=all"
PIP_LIBRARIES = Path(pyopencl.__file__).parent / ".libs"


def small_model(seed=0):
    """Two inputs and two outputs. A row of `x` or `y` is 256 bytes, and one of `n` or `m` is 12."""
    weights = {"w": np.random.default_rng(seed).standard_normal((64, 64), np.float32)}
    nodes = [node("MatMul", "x w", "h"), node("Relu", "h", "y"), node("Mul", "n n", "m")]
    return make_model(nodes, small_feeds(1), ["y", "m"], weights, batch="rows")


def small_feeds(rows, seed=0):
    random = np.random.default_rng([rows, seed])
    return {"x": random.standard_normal((rows, 64), np.float32), "n": random.integers(-99, 99, (rows, 3), np.int32)}


def small_expected(feeds, seed=0):
    return run_onnxruntime(small_model(seed), feeds)


def assert_small_outputs(outputs, feeds, seed=0):
    assert_outputs_close(dict(zip("ym", outputs, strict=True)), small_expected(feeds, seed))


def edit_manifest(bundle, change):
    """Apply `change` to the manifest, and give it the checksum that docs/bundle.md describes."""
    manifest = json.loads((bundle / "manifest.json").read_text())
    del manifest["checksum"]
    change(manifest)
    head = json.dumps(manifest)[:-1] + ", "
    (bundle / "manifest.json").write_text(f'{head}"checksum": {zlib.crc32(head.encode())}}}')


def snapshot(folder):
    """Everything in a folder: the bytes of each file, and None for each folder."""
    return {str(path.relative_to(folder)): None if path.is_dir() else path.read_bytes() for path in folder.rglob("*")}


@cache
def opencl_library():
    """The loader that pyopencl uses, so that both runners can find the same drivers."""
    bundled = sorted(PIP_LIBRARIES.glob("libOpenCL*")) + sorted(PIP_LIBRARIES.parent.parent.glob("*.libs/libOpenCL*"))
    return str(bundled[0]) if bundled else ""


def default_driver():
    """The library of the default device's driver."""
    dispatch_table = ctypes.POINTER(ctypes.c_void_p).from_address(devices.select_device().platform.int_ptr)
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the library's path.
    assert ctypes.CDLL(None).dladdr(ctypes.c_void_p(dispatch_table[1]), found)
    return Path(os.fsdecode(found[0]))


@cache
def sole_driver():
    """A folder that lists only the default device's driver. Others may leak, or refuse to load under a sanitizer."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    if default_driver().resolve().parent != PIP_LIBRARIES.resolve():  # pip's loader finds that one anyway.
        Path(folder, "driver.icd").write_bytes(bytes(default_driver()))
    return f"{folder}/"  # Some loaders add a file's name to it as it is.


def environment(**changes):
    """For a child process. A value of None removes a variable."""
    leaks = Path(__file__).with_name("driver_leaks.supp")
    defaults = {
        "NNCOMPILER_OPENCL": opencl_library(),
        "OCL_ICD_VENDORS": sole_driver(),
        "OCL_ICD_FILENAMES": None,
        "PYOPENCL_HOME": None,  # Importing pyopencl sets it, and a C program has to manage without.
        "POCL_AFFINITY": None,
        "NEOReadDebugKeys": 1,  # Intel's GPU driver then heeds the next. AddressSanitizer forbids RTLD_DEEPBIND.
        "DisableDeepBind": 1,
        "ASAN_OPTIONS": "protect_shadow_gap=0:exitcode=99",  # NVIDIA's driver maps memory in that gap.
        "LSAN_OPTIONS": f"suppressions='{leaks}':print_suppressions=0",
        "UBSAN_OPTIONS": "exitcode=99",
    }
    return {name: str(value) for name, value in (os.environ | defaults | changes).items() if value is not None}


def execute(*command, cwd=None, **changes):
    command = list(map(str, command))
    return subprocess.run(command, cwd=cwd, env=environment(**changes), capture_output=True, text=True, timeout=600)


def succeed(*command, **options):
    """The command's standard output."""
    result = execute(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def python(code, *arguments, **options):
    return succeed(sys.executable, "-c", code, *arguments, **options)


def cmake_build(source, out, flags="", *definitions):
    flags = f"{WARNINGS} {flags}"
    succeed(CMAKE, "-S", source, "-B", out, f"-DCMAKE_C_FLAGS={flags}", f"-DCMAKE_CXX_FLAGS={flags}", *definitions)
    succeed(CMAKE, "--build", out)
    return out


def build(small, source, out, *flags):
    succeed(
        "cc", *WARNINGS.split(), f"-I{small}", Path(__file__).parent / source, *flags, "-pthread", "-ldl", "-o", out
    )
    return out


class Refused(Exception):
    """Either runner declined, with this message."""


def run_python(bundle, feeds, device=None):
    """The outputs, in order."""
    try:
        with nncompiler.load(bundle, device) as model:
            return list(model.run(feeds).values())
    except nncompiler.RunnerError as error:
        raise Refused(error) from error


def run_program(program, bundle, feeds, device=None, *, options=(), **changes):
    """The outputs, in order, from the `run` program, which may be a tuple that starts with an emulator."""
    with tempfile.TemporaryDirectory() as name:
        inputs = [Path(name, f"in{number}.npy") for number in range(len(feeds))]
        for path, value in zip(inputs, feeds.values(), strict=True):
            np.save(path, value)
        choice = ["--device", device, *options] if device else options
        command = *(program if isinstance(program, tuple) else [program]), *(["--bundle", bundle] if bundle else [])
        result = execute(*command, "--output", Path(name, "a", "b"), *choice, *inputs, **changes)
        if result.returncode == 1:
            raise Refused(result.stderr)
        assert result.returncode == 0, result.stderr
        return [np.load(path) for path in sorted(Path(name, "a", "b").iterdir(), key=lambda path: int(path.stem))]


def run_application(program, image, shift=0, *cache, **changes):
    """Check what application.c gives."""
    result = execute(program, image, shift, *cache, **changes)
    if result.returncode == 1:
        raise Refused(result.stderr)
    assert result.returncode == 0, result.stderr
    feeds = {"x": np.arange(64, dtype=np.float32)[None], "n": np.zeros((1, 3), np.int32)}
    assert_close(np.array([result.stdout.split()], np.float32), small_expected(feeds)["y"])


DTYPES = [None, "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


class Tensor(ctypes.Structure):
    """model_tensor. Programs are compiled against this layout and the numbers of DTYPES, so neither may change."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_int),
        ("rank", ctypes.c_size_t),
        ("extents", ctypes.c_int64 * 64),
        ("size", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("buffer", ctypes.c_void_p),
        ("offset", ctypes.c_size_t),
    )

    @property
    def shape(self):
        return tuple(self.extents[: self.rank])

    @classmethod
    def of(cls, array):
        """A NumPy or pyopencl array."""
        tensor = cls(None, DTYPES.index(array.dtype.str[1:].replace("b1", "?")), array.ndim, array.shape, array.nbytes)
        if isinstance(array, np.ndarray):
            tensor.data = array.ctypes.data
        elif array.base_data is not None:
            tensor.buffer, tensor.offset = array.base_data.int_ptr, array.offset
        return tensor


def tensors(arrays):
    return (Tensor * len(arrays))(*map(Tensor.of, arrays))


class Extents(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("low", "high", "step"))


class Options(ctypes.Structure):
    """model_options."""

    _fields_ = (
        ("bundle", ctypes.c_char_p),
        ("image", ctypes.c_void_p),
        ("image_size", ctypes.c_size_t),
        ("device", ctypes.c_char_p),
        ("queue", ctypes.c_void_p),
        ("cache", ctypes.c_char_p),
        ("form", ctypes.c_char_p),
    )


class CState:
    def __init__(self, model, function, *arguments):
        self.model, self.handle = model, ctypes.c_void_p()
        model.check(function(ctypes.byref(self.handle), *arguments))

    def __del__(self):
        self.model.library.model_destroy_state(self.handle)

    def copy(self):
        return CState(self.model, self.model.library.model_copy_state, self.handle)

    def reset(self):
        self.model.library.model_reset_state(self.handle)


class CModel:
    """A runner of the shared library at `path`, which has the default name. `bundle` is a folder, or `Options`."""

    def __init__(self, path, bundle, queue=None):
        os.environ.setdefault("NNCOMPILER_OPENCL", opencl_library())
        self.library, self.handle = _load(path), ctypes.c_void_p()
        if isinstance(bundle, Options):
            self.check(self.library.model_create_with_options(ctypes.byref(self.handle), ctypes.byref(bundle)))
            return
        create = self.library.model_create_on_queue if queue else self.library.model_create
        self.check(create(ctypes.byref(self.handle), os.fsencode(bundle), queue and ctypes.c_void_p(queue.int_ptr)))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.library.model_destroy(self.handle)

    def check(self, status):
        if status:
            raise Refused(f"status {status}: {self.library.model_error_message().decode()}")

    def call(self, function, inputs, outputs, state=None):
        if state:
            self.check(
                getattr(self.library, f"model_{function}_with_state")(self.handle, state.handle, inputs, outputs)
            )
        else:
            self.check(getattr(self.library, f"model_{function}")(self.handle, inputs, outputs))

    def new_state(self, seed=0):
        return CState(self, self.library.model_create_state, self.handle, ctypes.c_uint64(seed))

    def warm_up(self):
        self.check(self.library.model_warm_up(self.handle))

    @property
    def shapes(self):
        """In the form of the Python runner's."""

        def served(*place):
            found = self.library.model_served_extents(self.handle, *map(ctypes.c_size_t, place))
            if found.low == found.high:
                return None if found.low == -1 else found.low
            return range(found.low, found.high + 1, found.step)

        ports = list(enumerate(self.ports("input")))
        return [
            {port.name.decode(): tuple(served(number, n, axis) for axis in range(port.rank)) for n, port in ports}
            for number in range(self.library.model_shape_set_count(self.handle))
        ]

    def ports(self, side):
        count, port = (getattr(self.library, f"model_{side}{suffix}") for suffix in ("_count", ""))
        return [port(self.handle, ctypes.c_size_t(number))[0] for number in range(count(self.handle))]

    def describe(self, *inputs, state=None):
        described = (Tensor * self.library.model_output_count(self.handle))()
        self.call("describe_outputs", tensors(inputs), described, state)
        return described

    def __call__(self, *inputs, state=None):
        rooms = [np.empty(tensor.shape, DTYPES[tensor.dtype]) for tensor in self.describe(*inputs, state=state)]
        self.call("run", tensors(inputs), outputs := tensors(rooms), state)
        return [used_part(room, tensor.shape) for room, tensor in zip(rooms, outputs, strict=True)]


def used_part(room, shape):
    return room.ravel()[: math.prod(shape)].reshape(shape)


class Both:
    """A bundle in both runners, which must give the same bytes, or refuse with the same message."""

    def __init__(self, library, bundle):
        self.python = nncompiler.load(bundle)
        self.c = CModel(library, bundle, self.python.queue)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.c.__exit__()
        self.python.close()

    def new_state(self, seed=0):
        return States(self.python.new_state(seed), self.c.new_state(seed))

    def __call__(self, *inputs, state=None):
        """The outputs, in order."""
        feeds = {spec.name: value for spec, value in zip(self.python.inputs, inputs, strict=True)}
        try:
            expected = self.python.run(feeds, state=state and state.python)
        except nncompiler.InputError as error:
            with pytest.raises(Refused) as refusal:
                self.c(*inputs, state=state and state.c)
            assert str(refusal.value) == f"status 3: {error}"
            raise Refused(error) from error
        outputs = self.c(*inputs, state=state and state.c)
        for actual, wanted in zip(outputs, expected.values(), strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)
        return outputs


class States(NamedTuple):
    python: nncompiler.State
    c: CState

    def copy(self):
        return States(self.python.copy(), self.c.copy())

    def reset(self):
        self.python.reset()
        self.c.reset()


@cache
def _load(path):
    library = ctypes.CDLL(str(path))
    library.model_error_message.restype = library.model_device_name.restype = ctypes.c_char_p
    library.model_form_name.restype = library.model_device_note.restype = ctypes.c_char_p
    library.model_input.restype = library.model_output.restype = ctypes.POINTER(Tensor)
    library.model_served_extents.restype = Extents
    return library
