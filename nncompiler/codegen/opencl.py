"""Print expressions as OpenCL C 1.2.

Floats, conditions and the integers of quantised layers stay in vectors, and so do loads and stores whose lanes the
simplifier proves adjacent. Everything else is spelled out lane by lane, so any expression can be printed at any width.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from .. import templates
from ..ir import DType
from ..ir.expr import FALSE, TRUE, Call, Expr, Literal, call, literal, substitute, walk
from ..ir.index import ZERO, Affine, Atom, Below, Clamped, Division, Quotient, Variable, affine, number
from ..ir.sizes import Extent, factored, is_live, low, maximum
from ..ir.types import (
    BFLOAT16,
    BOOL,
    BYTES,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT8,
    INT32,
    INT64,
    NARROWED,
    UINT32,
    arithmetic_dtype,
)
from ..schedule.launch import Parameter
from ..schedule.storage import ALIGNMENT, Buffer, Load, Space, Store, Symbol, WordLoad, table_of, traffic
from ..schedule.vectors import VECTOR_DTYPES, aligned_load, is_mask_load, is_vector_load, lane_of, may_be_adjacent
from .activations import ONE_PLUS, shorten
from .images import WIDEST_PIXEL, pixel_for
from .lanes import ON_WORDS, OPERATORS, has_vector_form
from .types import format_literal, memory_type, stored_type, value_type

_FUNCTIONS = templates.ROOT / "kernels/common/functions.toml"
_SPELLINGS: dict[str, dict[str, str]] = tomllib.loads(_FUNCTIONS.read_text(encoding="utf-8"))
_LARGEST_INT = 2**31 - 1
_HALVES = {FLOAT16: "halves", BFLOAT16: "bfloats"}  # In the names of helpers.
_INSTRUCTIONS = ("abs", "ceil", "floor", "rint", "sqrt")
_INLINE = {  # The functions of math.cl.j2.
    FLOAT32: (*_INSTRUCTIONS, *ONE_PLUS, "erf", "exp", "expm1", "log", "log1p", "pow", "tanh"),
    FLOAT64: (*_INSTRUCTIONS, "tanh"),
}


@dataclass
class Printer:
    """Prints the expressions of one kernel, and collects the buffers and helper functions that they need.

    Without `has_long`, a 64-bit integer is two words in memory, of which only the low one is computed. The narrowing
    pass leaves such values only at a model's inputs and outputs, and has proved that they fit.
    """

    has_long: bool = True
    inlines_math: bool = False
    has_ptx: bool = False  # Whether the kernel needs it anyway.
    input_alignment: int | None = None  # In bytes, if it is less than that of other tensors.
    parameters: dict[Buffer, Parameter] = field(default_factory=dict)
    helpers: set[tuple[str, str]] = field(default_factory=set)  # Each with the type that it is for.
    dtypes: set[DType] = field(default_factory=set)
    temporaries: "count[int]" = field(default_factory=count)
    bases: Mapping[Buffer, int] = field(default_factory=dict)  # The element at which a parameter points, if not 0.
    images: Mapping[Buffer, int] = field(default_factory=dict)  # The bytes of a pixel, for those that are images.
    pixels: dict[Buffer, int] = field(default_factory=dict)  # The largest that every access would allow, or 0.
    reaches: dict[Buffer, tuple[int, int]] = field(default_factory=dict)  # The least address, and the widest access.
    moved: dict[Buffer, Extent] = field(default_factory=dict)  # Bytes.
    sizes: dict[Extent, str] = field(default_factory=dict)  # The live extents that the kernel takes as scalars.

    def size(self, extent: Extent) -> str:
        """Safe as an operand. Its constant parts stay in the text, for the driver to see and for others to share it."""
        if not is_live(extent):
            return str(extent)
        scale, core, offset = factored(extent)
        text = self.sizes.setdefault(core, f"size{len(self.sizes)}") + (f" * {abs(scale)}" if abs(scale) > 1 else "")
        text = f"{'-' if scale < 0 else ''}{text}" + (f" {'-' if offset < 0 else '+'} {abs(offset)}" if offset else "")
        return text if (scale, offset) == (1, 0) else f"({text})"

    def address(self, buffer: Buffer, offset: Affine, width: int = 1) -> Affine:
        """`offset` as the kernel spells it."""
        least, widest = self.reaches.get(buffer, (low(offset.low), width))
        self.reaches[buffer] = min(least, low(offset.low)), max(widest, width)
        is_held = any(isinstance(part, Symbol) for part in walk(offset))  # A register hides that it is a look-up.
        if not (is_held and buffer in self.moved):
            self.moved[buffer] = traffic(buffer, offset, 1 if lane_of(offset) else width)
        return offset - self.bases.get(buffer, 0)

    def tight_bases(self) -> dict[Buffer, int]:
        """How far each parameter could point into its buffer, with its vectors still aligned."""
        found = {}
        for buffer, (least, widest) in self.reaches.items():
            if (base := min(least, low(buffer.type.size) - widest) // widest * widest) > 0:
                found[buffer] = base
        return found

    def pointer(self, buffer: Buffer, is_written: bool = False, start: Affine = ZERO) -> str:
        """For a template that does its own addressing: from the buffer's start, or from `address` of `start`."""
        self.address(buffer, start)
        return self.buffer(buffer, is_written)

    def is_aligned(self, buffer: Buffer, offset: Affine, width: int, dtype: DType) -> bool:
        """Whether a vector at this offset lies at a multiple of its size."""
        promised = self.input_alignment if buffer.space is Space.INPUT else None
        return offset.alignment % width == 0 and (promised or ALIGNMENT) >= width * dtype.itemsize

    def is_paired(self, dtype: DType) -> bool:
        return not self.has_long and dtype in NARROWED

    def type(self, dtype: DType, width: int = 1) -> str:
        return value_type(NARROWED[dtype] if self.is_paired(dtype) else dtype, width)

    def inline(self, expr: Expr) -> str:
        """One C expression, for indices and conditions."""
        return _Block(self, inline=True).value(expr)

    def assign(self, destination: str, expr: Expr, width: int = 1) -> str:
        block = _Block(self)
        return block.finish(f"{destination} = {block.widened(expr, width)};")

    def store(self, store: Store) -> str:
        if store.guard is FALSE:
            return ""
        if store.guard is not TRUE:
            assert lane_of(store.guard) is None
            return f"if ({self.inline(store.guard)}) {{\n{_Block(self).store(store)}\n}}"
        return _Block(self).store(store)

    def helper(self, function: str, type: str) -> str:
        self.helpers.add((function, type))
        return f"nn_{function}_{type}"

    def packer(self, dtype: DType, width: int) -> str:
        """The function that rounds a vector of floats to halves of `dtype`, two to a word."""
        suffix = "_ptx" if self.has_ptx and dtype == BFLOAT16 else ""
        return self.helper(f"pack_{_HALVES[dtype]}{suffix}", value_type(dtype, width))

    def unpacker(self, dtype: DType, width: int) -> str:
        return self.helper(f"unpack_{_HALVES[dtype]}", value_type(dtype, width))

    def buffer(self, buffer: Buffer, is_written: bool = False, pixel: int = 0) -> str:
        """`pixel` is for an access that could go through an image."""
        self.pixels[buffer] = min(self.pixels.get(buffer, WIDEST_PIXEL), pixel)
        if buffer not in self.parameters:
            stem = "y" if is_written else "w" if buffer.space is Space.WEIGHTS else "x"
            taken = sum(parameter.name[0] == stem for parameter in self.parameters.values())
            dtype = buffer.type.dtype
            element = self.type(dtype, 2) if self.is_paired(dtype) else memory_type(dtype)
            self.parameters[buffer] = Parameter(f"{stem}{taken}", element, pixel=self.images.get(buffer, 0))
            self.dtypes.add(dtype)
        if is_written:
            self.parameters[buffer] = self.parameters[buffer]._replace(is_written=True)
        return self.parameters[buffer].name


class _Block:
    """A run of statements within which each subexpression is computed once."""

    def __init__(self, printer: Printer, inline: bool = False) -> None:
        self.printer, self.is_inline = printer, inline
        self.names: dict[Expr, str] = {}
        self.lines: list[str] = []

    def finish(self, *statements: str) -> str:
        return "\n".join([*self.lines, *statements])

    def value(self, expr: Expr) -> str:
        """C text for `expr` that is safe as an operand, and cheap to repeat."""
        if expr not in self.names:
            lane = lane_of(expr)
            text, is_simple = (self._vector(expr, lane), isinstance(expr, Symbol)) if lane else self._scalar(expr)
            if not is_simple and self.is_inline:
                text = f"({text})"
            elif not is_simple:
                name = f"t{next(self.printer.temporaries)}"
                self.lines.append(f"const {self.printer.type(expr.dtype, lane.extent if lane else 1)} {name} = {text};")
                text = name
            self.names[expr] = text
        return self.names[expr]

    def widened(self, expr: Expr, width: int) -> str:
        if width == 1 or lane_of(expr):
            return self.value(expr)
        return f"({value_type(expr.dtype, width)})({'-' if expr.dtype == BOOL else ''}{self.value(expr)})"

    def store(self, store: Store) -> str:
        name, dtype = self.printer.buffer(store.buffer, is_written=True), store.buffer.type.dtype
        lane = lane_of(store)
        at = self.printer.address(store.buffer, store.offset, lane.extent if lane else 1)
        if lane is None:
            return self.finish(self._write(name, dtype, at, self.value(store.value), 1))
        first = substitute(at, {lane: ZERO})
        is_words = dtype in BYTES and lane.extent >= 4 and at.stride(lane) == 1 and first.alignment % lane.extent == 0
        match store.value:
            case Call("quantise", operands) if self.printer.has_ptx and is_words:
                function = self.printer.helper("store_quantised", stored_type(dtype, lane.extent))
                x, zero = (self.widened(operand, lane.extent) for operand in operands)
                return self.finish(f"{function}({name} + ({self._sum(first)}), {x}, {zero});")
        if dtype not in VECTOR_DTYPES:
            values = [self.value(value) for value in _each_lane(store.value, lane)]
        else:
            vector = self.widened(store.value, lane.extent)
            if at.stride(lane) == 1:
                return self.finish(self._write(name, dtype, first, vector, lane.extent))
            values = [f"({vector}).s{at:x}" for at in range(lane.extent)]
        places = zip(_each_lane(at, lane), values, strict=True)
        return self.finish(*[self._write(name, dtype, offset, value, 1) for offset, value in places])

    def _place(self, name: str, offset: Affine) -> tuple[str, str]:
        """A pointer and an index. On a CPU, accesses a constant apart share the pointer, and so one register."""
        if not (self.printer.inlines_math and offset.terms) or is_live(offset.offset) or offset.offset == 0:
            return name, self._sum(offset)
        return f"({name} + ({self._sum(offset - offset.offset)}))", str(offset.offset)

    def _write(self, name: str, dtype: DType, offset: Affine, value: str, width: int) -> str:
        (name, at), suffix = self._place(name, offset), width if width > 1 else ""
        if dtype == FLOAT16 and self.printer.inlines_math:
            return f"{self.printer.helper('store_halves', value_type(dtype, width))}({name} + ({at}), {value});"
        if dtype in HALVES and width > 1 and offset.alignment % width == 0:
            packed = f"{self.printer.packer(dtype, width)}({value})"
            return f"*(global {value_type(UINT32, width // 2)}*)({name} + ({at})) = {packed};"
        if dtype == FLOAT16:
            return f"vstore_half{suffix}({value}, 0, {name} + ({at}));"
        if dtype == BFLOAT16:
            return f"{self.printer.helper('store_bfloats', value_type(dtype, width))}({name} + ({at}), {value});"
        if self.printer.is_paired(dtype):
            high = f"{value} >> 31" if dtype.kind == "i" else "0U"
            return f"{name}[{at}] = ({self.printer.type(dtype, 2)})({value}, {high});"
        if width == 1:
            return f"{name}[{at}] = {value};"
        if dtype in BYTES:
            return f"{self._move('store', dtype, offset, width)}({name} + ({at}), {value});"
        if offset.alignment % width == 0:
            return f"*(global {value_type(dtype, width)}*)({name} + ({at})) = {value};"
        if self.printer.inlines_math:
            return f"{self.printer.helper('store_unaligned', value_type(dtype, width))}({name} + ({at}), {value});"
        return f"vstore{width}({value}, 0, {name} + ({at}));"

    def _read(self, load: Load, lane: Variable | None, fill: Literal | None = None) -> str:
        """A guarded load clamps its address too: some drivers evaluate both sides of a conditional.

        Packed halves may have a `fill` for where the guard is false.
        """
        width = lane.extent if lane else 1
        first = substitute(load.offset, {lane: ZERO}) if lane else load.offset
        if isinstance(load, WordLoad):
            terms = 4 // load.buffer.type.dtype.itemsize
            offset = self.printer.address(load.buffer, first * terms, width * terms) // terms
        else:
            offset = self.printer.address(load.buffer, first, width)
        name = self.printer.buffer(load.buffer, pixel=pixel_for(offset, width, load.dtype))
        if load.buffer in self.printer.images:
            return self._from_bits(load, self._read_pixels(load, name, offset, width), width, fill)
        if isinstance(load, WordLoad):
            name = f"((global const int*){name})"
        if load.guard is TRUE:
            name, at = self._place(name, offset)
        else:
            at = f"{self.value(load.guard)} ? {self._sum(offset)} : 0"
        if load.dtype == FLOAT16 and self.printer.inlines_math:
            return f"{self.printer.helper('load_halves', value_type(load.dtype, width))}({name} + ({at}))"
        is_aligned = self.printer.is_aligned(load.buffer, offset, width, load.dtype)
        if load.dtype in HALVES and lane and is_aligned:
            bits = f"*(global const {value_type(UINT32, width // 2)}*)({name} + ({at}))"
            return self._from_bits(load, bits, width, fill)
        assert fill is None
        if load.dtype == FLOAT16:
            return f"vload_half{width if lane else ''}(0, {name} + ({at}))"
        if load.dtype == BFLOAT16:
            return f"{self.printer.helper('load_bfloats', value_type(load.dtype, width))}({name} + ({at}))"
        if self.printer.is_paired(load.dtype):
            return f"{name}[{at}].s0"
        if lane is None:
            return f"{name}[{at}]" + (" != 0" if load.dtype == BOOL else "")
        if load.dtype in BYTES:
            return f"{self._move('load', load.dtype, offset, width)}({name} + ({at}))"
        if is_aligned:
            return f"*(global const {value_type(load.dtype, width)}*)({name} + ({at}))"
        if self.printer.inlines_math:
            return f"{self.printer.helper('load_unaligned', value_type(load.dtype, width))}({name} + ({at}))"
        return f"vload{width}(0, {name} + ({at}))"

    def _read_pixels(self, load: Load, name: str, offset: Affine, width: int) -> str:
        """The words of a vector. An image cannot be advanced as a pointer is, so its own offset comes in here."""
        pixel, size = self.printer.images[load.buffer], width * load.dtype.itemsize
        at = self._sum(offset // (pixel // load.dtype.itemsize))
        at = at if load.guard is TRUE else f"({self.value(load.guard)} ? {at} : 0)"
        start = self._divide(f"{name}_at", pixel // load.buffer.type.dtype.itemsize, wants_quotient=True)
        read = self.printer.helper("pixel", value_type(UINT32, pixel // 4))
        parts = [f"{read}({name}, ({start}) + {at}{f' + {n}' * (n > 0)})" for n in range(size // pixel)]
        return f"({value_type(UINT32, size // 4)})({', '.join(parts)})" if parts[1:] else parts[0]

    def _from_bits(self, load: Load, bits: str, width: int, fill: Literal | None) -> str:
        if load.dtype not in HALVES:
            return f"as_{value_type(load.dtype, width)}({bits})"
        if fill is not None:
            word = np.full(2, fill.value, load.dtype).view(UINT32).item()
            bits = f"{self.value(load.guard)} ? {bits} : ({value_type(UINT32, width // 2)})({word:#x}u)"
        return f"{self.printer.unpacker(load.dtype, width)}({bits})"

    def _is_packed(self, load: Load, width: int) -> bool:
        """Whether a GPU moves these halves as one vector of words."""
        first = None if self.printer.inlines_math else aligned_load(load, width)
        return first is not None and self.printer.is_aligned(load.buffer, first.offset, width, load.dtype)

    def _read_if_adjacent(self, load: Load, lane: Variable) -> str:
        """As one vector where the lanes turn out to be adjacent, and inside the buffer whatever their guards say."""
        each = _each_lane(load, lane)
        first, last = (substitute(load.offset, {lane: affine(at)}) for at in (0, lane.extent - 1))
        room = load.buffer.readable - lane.extent + 1
        is_whole = (last - first >= lane.extent - 1) & (TRUE if load.guard is TRUE else first.within(room))
        condition, whole = (
            self.value(is_whole),
            self._read(Load(load.buffer, first + affine(lane), is_whole), lane),
        )
        apart = _Block(self.printer, inline=True)
        apart.names = dict(self.names)
        return f"{condition} ? {whole} : ({value_type(load.dtype, lane.extent)})({', '.join(map(apart.value, each))})"

    def _move(self, verb: str, dtype: DType, offset: Affine, width: int) -> str:
        return self.printer.helper(verb if offset.alignment % width else f"{verb}_aligned", stored_type(dtype, width))

    def _scalar(self, expr: Expr) -> tuple[str, bool]:
        """The text, and whether it is too simple to deserve a name."""
        match expr:
            case Literal():
                self.printer.dtypes.add(expr.dtype)
                dtype = NARROWED[expr.dtype] if self.printer.is_paired(expr.dtype) else expr.dtype
                return format_literal(expr.value, dtype), True
            case Variable(name) | Symbol(name):
                return name, True
            case Affine():
                is_simple = not (expr.terms or is_live(expr.offset)) or (expr.atom is not None and expr.offset == 0)
                return self._sum(expr), is_simple and expr.offset >= 0
            case Below(index, bound):
                if index.terms and _is_minus(index.terms[0][1]):
                    return f"({self._sum(index * -1)} > {self.printer.size(-bound)})", True
                return f"({self._sum(index)} < {self.printer.size(bound)})", True
            case Division(numerator, divisor):
                return self._divide(self.value(numerator), divisor, isinstance(expr, Quotient)), False
            case Clamped(value, extent):
                table = table_of(value)
                if table is not None and value.dtype == INT32 and table.min() >= 0 and table.max() < low(extent):
                    return self.value(value), True
                first, last = (self.value(number(end, value.dtype)) for end in (0, maximum(extent - 1, 0)))
                x = self.value(value)
                text = f"clamp({x}, {first}, {last})"
                if self.printer.inlines_math:  # It is often in an inner loop, and would be a call.
                    text = f"({x} < {first} ? {first} : {x} > {last} ? {last} : {x})"
                return f"{'' if value.dtype == INT32 else '(int)'}{text}", False
            case Load():
                return self._read(expr, None), False
            case Call():
                return self._call(expr, None), False
        raise AssertionError(f"cannot print {type(expr).__name__}")

    def _vector(self, expr: Expr, lane: Variable) -> str:
        is_cpu = self.printer.inlines_math
        match expr:
            case Symbol(name):
                return name
            case Affine() if is_cpu and isinstance(stride := expr.stride(lane), int):
                steps, type = ", ".join(str(at * stride) for at in range(lane.extent)), value_type(INT32, lane.extent)
                return f"{self.value(substitute(expr, {lane: ZERO}))} + ({type})({steps})"
            case Below(index, bound) if is_cpu:
                return f"{self.value(index)} < {self.printer.size(bound)}"
            case Load() if is_vector_load(expr, lane):
                return self._read(expr, lane)
            case Load() if is_cpu and may_be_adjacent(expr, lane):
                return self._read_if_adjacent(expr, lane)
            case Load() if is_cpu and is_mask_load(expr, lane):
                at = self.printer.address(expr.buffer, substitute(expr.offset, {lane: ZERO}), lane.extent)
                read = self.printer.helper("load", stored_type(BOOL, lane.extent))
                return f"{read}({self.printer.buffer(expr.buffer)} + ({self._sum(at)})) != 0"
            case Load() if is_cpu:
                self._name_positions(expr.offset, lane)
            case Call("select", (condition, Load() as load, _)) if load.guard is condition and not (
                is_vector_load(load, lane) or (is_cpu and may_be_adjacent(load, lane))
            ):
                pass  # Each lane keeps its condition beside its load.
            case Call() if has_vector_form(expr, is_cpu):
                return self._call(expr, lane)
        elements = ", ".join(self.value(element) for element in _each_lane(expr, lane))
        return f"{'-' if expr.dtype == BOOL else ''}({value_type(expr.dtype, lane.extent)})({elements})"

    def _name_positions(self, offset: Affine, lane: Variable) -> None:
        """Work out as vectors the positions that a gather computes from data, so that its lanes need only load."""
        for atom in offset.operands:
            match atom:
                case Clamped(Call() as value, int(extent)) if value.dtype == INT32 and lane in value.variables:
                    inside = self.value(call("min", call("max", value, literal(0, INT32)), literal(extent - 1, INT32)))
                    for at, position in enumerate(_each_lane(atom, lane)):
                        self.names.setdefault(position.atom, f"{inside}.s{at:x}")

    def _call(self, call: Call, lane: Variable | None) -> str:
        call = shorten(call) if self.printer.inlines_math else call
        width, function, source = lane.extent if lane else 1, call.function, call.arguments[0].dtype
        self.printer.dtypes.add(call.dtype)
        match call:
            case Call("select", (condition, Load() as load, Literal() as fill)) if (
                load.guard is condition and load.dtype in HALVES and self._is_packed(load, width)
            ):
                return self._read(load, lane, fill)  # Widened within the conditional, each load would wait in turn.
            case Call("select", (condition, chosen, otherwise)):
                is_guarded = isinstance(chosen, Load) and chosen.guard is condition and chosen.dtype != BOOL
                if isinstance(chosen, Load) and is_guarded and self._may_branch(chosen, lane):
                    first = self._read(chosen, lane)  # In one piece, so that it can become a predicated load.
                else:
                    first = self.widened(chosen, width)
                test, second = self.value(condition), self.widened(otherwise, width)
                if call.dtype == INT8 and lane is None:  # Mesa 22 miscompiles a choice between a char and a constant.
                    return f"(char)({test} ? (uchar)({first}) : (uchar)({second}))"
                return f"{test} ? {first} : {second}"
            case Call("and", conditions):
                return " && ".join(self.widened(condition, width) for condition in conditions)
            case Call("cast", (x,)) if source in HALVES and call.dtype == FLOAT32:
                return self.value(x)
            case Call("cast", (x,)) if call.dtype == BFLOAT16:  # Only a packing makes one, and its store rounds.
                return self.value(x)
            case Call("steps", (Call("quantise", (x, own)), zero)) if own is zero:
                return self._helped("snap", stored_type(source, width), (x, zero), width)
            case Call("steps" | "quantise", operands):
                levels = source if function == "steps" else call.dtype
                return self._helped(function, stored_type(levels, width), operands, width)
            case Call("cast", (x,)) if lane and source in BYTES and call.dtype == FLOAT32:
                return self._helped("steps", stored_type(source, width), (x, literal(0, FLOAT32)), width)
            case Call("cast", (x,)) if lane and source in BYTES:
                return self.value(x)
            case Call("cast", (x,)) if lane:
                return self._helped(f"to_{memory_type(call.dtype)}", value_type(source, width), (x,), width)
            case Call("add" | "sub" | "mul" | "shl", operands) if lane and source == INT32:
                a, b = (f"as_uint{width}({self.widened(x, width)})" for x in operands)
                return f"as_int{width}({a} {OPERATORS[function]} {b})"
            case Call(_, operands) if function in ON_WORDS:
                return self._helped(function, value_type(INT32, width), operands, width)
            case Call("as_float" | "as_int", (x,)):
                return f"as_{value_type(call.dtype, width)}({self.value(x)})"
            case Call("shr", (x, count)) if lane:
                return f"{self.widened(x, width)} >> {self.value(count)}"
            case Call("cast", (x,)) if (source, call.dtype) == (INT32, INT64) and self.printer.has_long:
                # Mesa 22 miscompiles comparisons of a plainly widened int with a constant. LLVM sees through this.
                return f"(long)((uint){self.value(x)} ^ 0x80000000U) - 0x80000000L"
            case Call("cast"):
                function = {BOOL: "to_bool", FLOAT16: "to_half"}.get(call.dtype, function)
            case Call("max" | "min", (_, Literal(dtype=dtype) as bound)) if (
                arithmetic_dtype(dtype).kind == "f" and bound.value == bound.value
            ):
                function += "_of_number"
                if self.printer.inlines_math and source == FLOAT32 and width == 8:
                    return self._helped(f"inline_{function}", value_type(source, width), call.arguments, width)
            case Call("exp2" | "reciprocal", (x,)):
                return f"{self.printer.helper(f'rough_{function}', value_type(source, width))}({self.value(x)})"
            case Call(_, operands) if self.printer.inlines_math and function in _INLINE.get(
                arithmetic_dtype(source), ()
            ):
                return self._helped(f"inline_{function}", value_type(source, width), operands, width)
        spelling = next(text for kinds, text in _SPELLINGS[function].items() if arithmetic_dtype(source).kind in kinds)
        operand = value_type(source, width)
        if spelling.startswith("nn_"):
            self.printer.helper(function, operand)
        arguments = [self.widened(argument, width) for argument in call.arguments]
        unsigned = "ulong" if source.itemsize == 8 and self.printer.has_long else "uint"
        return spelling.format(*arguments, operand=operand, result=self.printer.type(call.dtype), unsigned=unsigned)

    def _may_branch(self, load: Load, lane: Variable | None) -> bool:
        """Whether to skip a guarded load, and not clamp it. Intel's compiler for CPUs can crash on a branch that only
        a last trip takes. A clamped load would race, though, in a buffer that the kernel writes."""
        if lane:
            return is_vector_load(load, lane)
        known = self.printer.parameters.get(load.buffer)
        return not (self.printer.inlines_math and isinstance(load.guard, Below)) or bool(known and known.is_written)

    def _helped(self, function: str, type: str, operands: Sequence[Expr], width: int) -> str:
        return f"{self.printer.helper(function, type)}({', '.join(self.widened(x, width) for x in operands)})"

    def _sum(self, index: Affine) -> str:
        def magnitude(extent: Extent) -> str:
            return self.printer.size(-extent if _is_minus(extent) else extent)

        def term(atom: Atom, scale: Extent) -> str:
            return self.value(atom) + ("" if scale in (1, -1) else f" * {magnitude(scale)}")

        parts = [(scale, term(atom, scale)) for atom, scale in index.terms]
        fixed = factored(index.offset)[2] if is_live(index.offset) else index.offset
        parts += [(offset, magnitude(offset)) for offset in (index.offset - fixed, fixed) if offset]
        parts = parts or [(0, "0")]
        text = "".join(f" {'-' if _is_minus(sign) else '+'} {part}" for sign, part in parts)
        return f"-{text[3:]}" if _is_minus(parts[0][0]) else text[3:]

    def _divide(self, numerator: str, divisor: Extent, wants_quotient: bool) -> str:
        """The numerator is never negative, which lets the driver use its cheapest instructions."""
        if is_live(divisor):
            size, inverse = map(self.printer.size, (divisor, _LARGEST_INT // divisor))
            quotient = f"{self.printer.helper('quotient', 'int')}({numerator}, {size}, {inverse})"
            return quotient if wants_quotient else f"(int)((uint){numerator} - (uint){quotient} * {size})"
        if divisor & (divisor - 1) == 0:
            return f"{numerator} >> {divisor.bit_length() - 1}" if wants_quotient else f"{numerator} & {divisor - 1}"
        return f"(int)((uint){numerator} {'/' if wants_quotient else '%'} {divisor}u)"


def _each_lane(expr: Any, lane: Variable) -> list[Any]:
    return [substitute(expr, {lane: affine(at)}) for at in range(lane.extent)]


def _is_minus(extent: Extent) -> bool:
    """Whether it is spelled with a leading minus sign."""
    return (factored(extent)[0] if is_live(extent) else extent) < 0
