"""A device as the compiler sees it: limits, capabilities and rough speeds."""

import json
import re
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_origin

from ..ir import CompileError, DType, blame, require
from .costs import DEFAULT, Coefficients, read_costs
from .matrix_units import MATRIX_UNITS, MatrixUnit

FORMAT_VERSION = 1
DOT_PRODUCTS = ("vnni", "dp4a")
CHAINED_UNITS = ("mma", "wgmma", "emulated")  # A chain on a GPU needs NVIDIA's memory ordering.
PTX_FOR_DP4A = 61  # The compute capability.
LARGEST_OFFSET = 1 << 31  # Offsets into a buffer are ints.
_DRIVER_LOCAL_MEMORY = 64  # Bytes. A driver may keep some for itself, and still report the whole.
_OF_THE_WHOLE = ("forms", "only_forms")  # Fields that no form has.
_MAY_BE_ZERO = (
    *("local_memory", "memory", "max_launch_groups", "max_launch_ms"),
    *("tensor_local_memory", "chain_groups", "work_group", "sub_group"),
)


@dataclass(frozen=True)
class Target:
    """The defaults hold on any full-profile OpenCL 1.2 device."""

    name: str
    description: str = ""

    # Limits, which kernels obey.
    max_work_group: int = 1
    local_memory: int = 0  # Bytes that are faster than global memory. With none, kernels use no barriers.
    max_allocation: int = 128 << 20
    memory: int = 0  # Zero where the target stands for devices of many sizes.
    max_argument_bytes: int = 1024
    max_launch_groups: int = 0  # Work-groups in one launch. Zero is no limit, here and in the next.
    max_launch_ms: float = 0.0  # At the speeds below, which kernels do not reach: leave a watchdog a wide margin.
    kernels_per_program: int = 12  # A program has a fixed cost, but a slow compiler chokes on a large one.
    has_long: bool = True
    has_half: bool = True  # As a storage format. No kernel needs cl_khr_fp16.
    has_double: bool = False
    tensor_cores: str = ""  # One of MATRIX_UNITS, if it has any.
    tensor_local_memory: int = 0  # What their kernels may use. Some devices allow more than they report.
    dot_product: str = field(default="", repr=False)  # One of DOT_PRODUCTS, if no macro tells a kernel of it.
    half_arithmetic: bool = field(default=False, repr=False)  # Whether cl_khr_fp16 is faster than float.
    sub_group: int = field(default=0, repr=False)  # Work-items that run in step and can share values. 0 if unknown.
    block_reads: bool = field(default=False, repr=False)  # Whether it has Intel's sub-groups, of 16 work-items.
    weight_images: bool = field(default=False, repr=False)  # Whether packed weights are read faster through images.
    chain_groups: int = 0  # Work-groups of a chain that each compute unit runs. It needs PTX, or Clang's atomics.

    # The shape of the machine.
    compute_units: int = 4
    work_group: int = 0  # For kernels that do not care: 1 runs work-items as plain loops, 0 leaves it to the driver.
    vector_width: int = 4  # Floats.
    vector_registers: int = 16
    cache: int = 256 << 10  # Bytes near one compute unit.
    shared_cache: int = 8 << 20

    # Speeds, for the cost model.
    gflops: float = 100.0
    tensor_gflops: float = 100.0  # In fp16.
    bandwidth_gb: float = 20.0
    launch_us: float = 10.0
    has_fitted_costs: bool = False  # Whether the cost model has been compared with measurements on such a device.
    costs: str | dict[str, Any] = field(default=DEFAULT, hash=False, repr=False)  # Tuning's keys hold the repr.

    # Other forms, which a runner prefers where they suit the device. Each has a `name`, `suits` and `changes`.
    forms: list[dict[str, Any]] = field(default_factory=list, hash=False, repr=False)
    only_forms: str = field(default="", repr=False)  # The names of those to compile, joined with +, unless all are.

    def __post_init__(self) -> None:
        for own in fields(self):
            value = getattr(self, own.name)
            allowed = (int, float) if own.type is float else (str, dict) if own.name == "costs" else (own.type,)
            require(
                type(value) in [get_origin(one) or one for one in allowed], f"{own.name} has the wrong type: {value!r}"
            )
            if type(value) in (int, float):
                may_be_zero = own.name in _MAY_BE_ZERO
                require(0 < value < 1 << 63 or (may_be_zero and value == 0), f"{own.name} is out of range: {value!r}")
        require(self.vector_width in (1, 2, 4, 8, 16), "vector_width must be 1, 2, 4, 8 or 16")
        require(self.matrix_unit or not self.tensor_cores, f"tensor_cores must be one of {('', *MATRIX_UNITS)}")
        require(self.dot_product in ("", *DOT_PRODUCTS), f"dot_product must be one of {('', *DOT_PRODUCTS)}")
        read_costs(self.costs)
        has_room = self.tensor_local_memory >= 32 << 10 and self.max_work_group >= 128
        require(has_room or not self.tensor_cores, "tensor cores need 32 KiB of memory and work-groups of 128")
        require(self.sub_group in (0, 4, 8, 16, 32, 64, 128), "sub_group must be 0, or a power of two from 4 to 128")
        can_chain = self.tensor_cores in CHAINED_UNITS or (self.is_cpu and not self.local_memory)
        require(can_chain or not self.chain_groups, "chain_groups needs tensor_cores, or a CPU with no local_memory")
        require(not self.tensor_cores or (self.has_long and self.has_half), "tensor cores need has_long and has_half")
        is_bounded = self.max_launch_groups or self.max_launch_ms
        require(not (self.chain_groups and is_bounded), "a chain is one long launch: set chain_groups to 0 to bound it")
        require(self.work_group <= self.max_work_group, "work_group exceeds max_work_group")
        require(self.vector_registers >= 4, "vector_registers must be at least 4")
        require(self.max_argument_bytes >= 256, "max_argument_bytes must be at least 256")
        require(not (self.weight_images and self.chain_groups), "a chain takes no images: set chain_groups to 0")
        for form in self.forms:
            self.in_form(form)

    @property
    def is_cpu(self) -> bool:
        """Whether a work-item is a thread's next job, as on a CPU, and not one lane among thousands."""
        return self.work_group == 1

    @property
    def input_alignment(self) -> int | None:
        """The bytes to which inputs are aligned, if fewer than for other tensors. A CPU reads what `malloc` gives."""
        return 16 if self.is_cpu and not self.matrix_unit and not self.local_memory else None

    @property
    def matrix_unit(self) -> MatrixUnit | None:
        return MATRIX_UNITS.get(self.tensor_cores)

    @property
    def ptx(self) -> int:
        """The compute capability whose PTX its kernels may use. 0 if they may use none."""
        return self.matrix_unit.ptx if self.matrix_unit else PTX_FOR_DP4A * (self.dot_product == "dp4a")

    @cached_property
    def coefficients(self) -> dict[str, Coefficients]:
        return read_costs(self.costs)

    @property
    def largest_shared_buffer(self) -> int:
        """For one that holds several tensors. A tensor that is larger gets a buffer of its own."""
        return min(self.max_allocation, LARGEST_OFFSET)

    @property
    def usable_local_memory(self) -> int:
        return max(self.local_memory - _DRIVER_LOCAL_MEMORY, 0)

    @property
    def usable_tensor_local_memory(self) -> int:
        return max(self.tensor_local_memory - _DRIVER_LOCAL_MEMORY, 0)

    def lanes(self, dtype: DType) -> int:
        """The widest vector worth moving: a CPU's register of floats, or on a GPU the same number of bytes."""
        return self.vector_width if self.is_cpu else min(self.vector_width * 4 // dtype.itemsize, 16)

    def in_form(self, form: dict[str, Any]) -> "Target":
        """The target of one of its `forms`."""
        is_sound = isinstance(form, dict) and {"name", "changes"} <= form.keys() <= {"name", "suits", "changes"}
        require(is_sound and isinstance(form["changes"], dict), "a form has a name, changes, and perhaps suits")
        with blame(f"form {form['name']!r}"):
            is_named = isinstance(form["name"], str) and re.fullmatch(r"[a-z0-9-]+", form["name"])
            require(is_named, "its name must be of small letters, digits and -")
            require(form.get("suits", "") in ("", "cpu", "gpu"), "suits must be cpu or gpu")
            require(not form["changes"].keys() & _OF_THE_WHOLE, "it cannot have forms of its own")
            _require_known(form["changes"])
            return replace(self, forms=[], only_forms="", **form["changes"])

    def amended(self, changes: dict[str, Any]) -> "Target":
        """With these fields changed, in every form."""
        own = replace(self, forms=[])._amended(changes)
        shared = {name: value for name, value in changes.items() if name not in _OF_THE_WHOLE}

        def differences(form: dict[str, Any]) -> dict[str, Any]:
            found = asdict(self.in_form(form)._amended(shared)).items()
            return {name: value for name, value in found if name not in _OF_THE_WHOLE and value != getattr(own, name)}

        forms = [form | {"changes": differences(form)} for form in self.forms]
        return replace(own, forms=changes.get("forms", forms))

    def _amended(self, changes: dict[str, Any]) -> "Target":
        """The work-group shrinks to fit a lower limit, and a CPU's chains give way."""
        _require_known(changes)
        limit = changes.get("max_work_group")
        implied: dict[str, Any] = {"work_group": min(self.work_group, limit)} if isinstance(limit, int) else {}
        if self.is_cpu and changes.keys() & {"work_group", "local_memory", "max_launch_groups", "max_launch_ms"}:
            implied["chain_groups"] = 0
        return replace(self, **implied | changes)

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def read(cls, path: Path) -> "Target":
        with blame(f"target {str(path)!r}"):
            try:
                data = json.loads(path.read_bytes())
            except (OSError, ValueError) as error:
                raise CompileError(str(error)) from None
            require(isinstance(data, dict), "expected a JSON object")
            version = data.pop("format_version", None)
            require(version == FORMAT_VERSION, f"format_version is {version!r}; this release reads {FORMAT_VERSION}")
            _require_known(data)
            require("name" in data, "missing fields ['name']")
            return cls(**data)


def _require_known(data: dict[str, Any]) -> None:
    unknown = sorted(data.keys() - {field.name for field in fields(Target)})
    require(not unknown, f"unknown fields {unknown}")
