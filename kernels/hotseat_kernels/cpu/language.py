"""The language that CPU kernels are written in. Each operation emits LLVM IR, and computes nothing yet.

A `Value` is an int64, a float32, or a vector of any count of float32 lanes, which LLVM fits to the registers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from llvmlite import ir

from hotseat_kernels.cpu.host import LANES

INT, WORD, HALF_WORD, FLOAT = ir.IntType(64), ir.IntType(32), ir.IntType(16), ir.FloatType()
BYTE, ADDRESS = ir.IntType(8), ir.PointerType()
_STORED = {
    torch.int64: INT,
    torch.float32: FLOAT,
    torch.bfloat16: HALF_WORD,
    torch.float16: ir.HalfType(),
    **dict.fromkeys((torch.float8_e4m3fn, torch.uint8, torch.int8), BYTE),
}
# Products and sums may fuse. NaN and infinity keep their meaning.
_FUSING = ("contract",)
_HOT_ROUNDS = 2**16
_CHUNK = min(8 * LANES, 64)
# Every CPU moves numbers cheaply within a run of this many lanes, a quad.
QUAD = 4


def _operator(of_ints: str, of_floats: str = "") -> Callable[["Value", "Value | float"], "Value"]:
    def operate(self: "Value", other: "Value | float") -> "Value":
        builder, operands = self.code.builder, (self.value, self.like(other).value)
        if self.value.type == INT:
            return Value(self.code, getattr(builder, of_ints)(*operands))
        return Value(self.code, getattr(builder, of_floats)(*operands, flags=_FUSING))

    return operate


@dataclass(frozen=True)
class Value:
    code: "Code"
    value: Any

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __floordiv__, __mod__ = _operator("", "fdiv"), _operator("udiv"), _operator("urem")

    def __lt__(self, other: "Value | float") -> "Value":
        builder = self.code.builder
        compare = builder.icmp_signed if self.value.type == INT else builder.fcmp_ordered
        return Value(self.code, compare("<", self.value, self.like(other).value))

    def equals(self, other: int) -> "Value":
        return Value(self.code, self.code.builder.icmp_signed("==", self.value, INT(other)))

    def like(self, other: "Value | float") -> "Value":
        """Returns `other` in this value's type. A scalar is repeated in every lane."""
        kind = self.value.type
        if not isinstance(other, Value):
            return Value(self.code, ir.Constant(kind, other))
        if other.value.type == kind:
            return other
        first = self.code.builder.insert_element(ir.Constant(kind, 0.0), other.value, WORD(0))
        return Value(self.code, first).lanes([0] * kind.count)

    def as_float(self) -> "Value":
        return Value(self.code, self.code.builder.sitofp(self.value, FLOAT))

    def lanes(self, which: Sequence[int], following: "Value | None" = None) -> "Value":
        """Picks lanes. Those of `following` count on from this vector's."""
        picks = ir.Constant(ir.VectorType(WORD, len(which)), list(which))
        return Value(
            self.code, self.code.builder.shuffle_vector(self.value, (following or self).value, picks)
        )

    @staticmethod
    def joined(vectors: Sequence["Value"]) -> "Value":
        """Puts a power of two of equally long vectors side by side."""
        if len(vectors) == 1:
            return vectors[0]
        low, high = Value.joined(vectors[: len(vectors) // 2]), Value.joined(vectors[len(vectors) // 2 :])
        return low.lanes(range(2 * low.value.type.count), high)

    def mixed(self, other: "Value", picks: Sequence[int]) -> "Value":
        """Fills each quad with these picks of the same quad: 0 to 3 in this vector, and 4 to 7 in `other`."""
        count = self.value.type.count
        which = [at + pick % QUAD + pick // QUAD * count for at in range(0, count, QUAD) for pick in picks]
        return self.lanes(which, other)

    def widened(self, odd: bool) -> "Value":
        """Returns one of the two bfloat16 numbers that `Pointer.load_pairs` has put in each lane."""
        builder, words = self.code.builder, ir.VectorType(WORD, self.value.type.count)
        pairs = builder.bitcast(self.value, words)
        bits = builder.and_(pairs, words(0xFFFF0000)) if odd else builder.shl(pairs, words(16))
        return Value(self.code, builder.bitcast(bits, self.value.type))

    def unless(self, condition: "Value", other: "Value | float") -> "Value":
        chosen = self.code.builder.select(condition.value, self.like(other).value, self.value)
        return Value(self.code, chosen)

    def at_most(self, bound: "Value | float") -> "Value":
        return self.unless(self.like(bound) < self, bound)

    def at_least(self, bound: "Value | float") -> "Value":
        return self.unless(self < bound, bound)

    def abs(self) -> "Value":
        name = f"llvm.fabs.v{self.value.type.count}f32"
        return Value(self.code, self.code.call(name, self.value.type, self.value))

    def sum(self) -> "Value":
        name = f"llvm.vector.reduce.fadd.v{self.value.type.count}f32"
        return Value(self.code, self.code.call(name, FLOAT, FLOAT(-0.0), self.value, flags=("reassoc",)))

    @staticmethod
    def sums(vectors: Sequence["Value"]) -> "Value":
        """Returns a quad with the sums of up to four vectors, for half the work of summing each."""

        def pairs(one: Value, other: Value) -> Value:
            return one.mixed(other, (0, 2, 4, 6)) + one.mixed(other, (1, 3, 5, 7))

        if (count := vectors[0].value.type.count) < QUAD:
            vectors = [Value.joined([own, *[own.like(0.0)] * (QUAD // count - 1)]) for own in vectors]
        halves = [pairs(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        total = pairs(halves[0], halves[-1])
        while (half := total.value.type.count // 2) >= QUAD:
            total = total.lanes(range(half)) + total.lanes(range(half, 2 * half))
        return total

    def max(self) -> "Value":
        name = f"llvm.vector.reduce.fmax.v{self.value.type.count}f32"
        return Value(self.code, self.code.call(name, FLOAT, self.value))

    def rsqrt(self) -> "Value":
        return self.like(1.0) / Value(self.code, self.code.call("llvm.sqrt.f32", FLOAT, self.value))

    def exp(self) -> "Value":
        """Takes a vector. Its input is clamped to ±60, so that no later product is a slow subnormal."""
        builder, words = self.code.builder, ir.VectorType(WORD, self.value.type.count)
        x = self.at_least(-60.0).at_most(60.0)
        # This sum is rounded to a whole number, and its last bits are the exponent of 2 to that power.
        shift = 1.5 * 2**23 + 127
        shifted = x * math.log2(math.e) + shift
        power = builder.shl(builder.bitcast(shifted.value, words), ir.Constant(words, 23))
        rest, series = x - (shifted - shift) * math.log(2), x.like(0.0)
        for order in reversed(range(7)):
            series = series * rest + 1 / math.factorial(order)
        return series * Value(self.code, builder.bitcast(power, self.value.type))

    def sigmoid(self) -> "Value":
        return self.like(1.0) / ((self * -1.0).exp() + 1.0)


@dataclass(frozen=True)
class Pointer:
    code: "Code"
    address: Any
    dtype: torch.dtype

    def __add__(self, offset: Value | int) -> "Pointer":
        steps = [self.code.integer(offset).value]
        address = self.code.builder.gep(self.address, steps, source_etype=_STORED[self.dtype])
        return replace(self, address=address)

    def __getitem__(self, index: Value | int) -> Value:
        """Loads one int64 or float32."""
        return Value(self.code, (self + index).read(_STORED[self.dtype]))

    def load(self, lanes: int) -> Value:
        read = self.read(ir.VectorType(_STORED[self.dtype], lanes))
        if self.dtype == torch.float32:
            return Value(self.code, read)
        if self.dtype == torch.float16:
            return Value(self.code, self.code.builder.fpext(read, ir.VectorType(FLOAT, lanes)))
        if self.dtype == torch.float8_e4m3fn:
            return self._from_fp8(read)
        builder, words = self.code.builder, ir.VectorType(WORD, lanes)
        return self._floats(builder.shl(builder.zext(read, words), ir.Constant(words, 16)))

    def load_pairs(self, lanes: int) -> Value:
        """Loads two bfloat16 numbers into each lane. With `Value.widened` it is half the work of `load`."""
        return Value(self.code, self.read(ir.VectorType(FLOAT, lanes)))

    def store(self, number: Value) -> None:
        """Only a vector can be stored in 16 or 8 bits. It is rounded to the nearest, and a tie to even."""
        builder, value = self.code.builder, number.value
        if self.dtype == torch.float16:
            value = builder.fptrunc(value, ir.VectorType(_STORED[self.dtype], value.type.count))
        if self.dtype == torch.float8_e4m3fn:
            value = self._to_fp8(number)
        if self.dtype == torch.bfloat16:
            words = ir.VectorType(WORD, value.type.count)
            bits, shift = builder.bitcast(value, words), ir.Constant(words, 16)
            is_odd = builder.and_(builder.lshr(bits, shift), ir.Constant(words, 1))
            raised = builder.add(builder.add(bits, is_odd), ir.Constant(words, 0x7FFF))
            is_nan = builder.fcmp_unordered("uno", value, value)
            rounded = builder.select(is_nan, ir.Constant(words, 0x7FC0), builder.lshr(raised, shift))
            value = builder.trunc(rounded, ir.VectorType(HALF_WORD, words.count))
        builder.store(value, self.address, align=self.dtype.itemsize)

    def prefetch(self) -> None:
        """A prefetch never faults, so any address will do."""
        self.code.call("llvm.prefetch.p0", ir.VoidType(), self.address, WORD(0), WORD(2), WORD(1))

    def read(self, kind: Any) -> Any:
        return self.code.builder.load(self.address, typ=kind, align=self.dtype.itemsize)

    def _from_fp8(self, codes: Any) -> Value:
        builder, words = self.code.builder, ir.VectorType(WORD, codes.type.count)
        bits = builder.shl(builder.sext(codes, words), words(20))
        size = self._floats(builder.add(builder.and_(bits, words(0x7F << 20)), words(120 << 23)))
        # That gave a subnormal the leading one of a normal number, and this takes it away again.
        size = size.at_most(size * 2.0 - 2.0**-6)
        return self._floats(
            builder.or_(builder.bitcast(size.value, words), builder.and_(bits, words(1 << 31)))
        )

    def _to_fp8(self, number: Value) -> Any:
        """It saturates at 448."""
        builder, words = self.code.builder, ir.VectorType(WORD, number.value.type.count)
        signed = builder.bitcast(number.value, words)
        size = self._floats(builder.and_(signed, words(2**31 - 1))).at_most(448.0)
        bits = builder.bitcast(size.value, words)
        raised = builder.add(bits, builder.and_(builder.lshr(bits, words(20)), words(1)))
        normal = builder.lshr(builder.add(raised, words(0x7FFFF - (120 << 23))), words(20))
        # The last bit of this sum is worth the least subnormal, so the addition does the rounding.
        subnormal = builder.bitcast((size + 2.0**14).value, words)
        sign = builder.and_(builder.lshr(signed, words(24)), words(0x80))
        code = builder.or_(builder.select((size < 2.0**-6).value, subnormal, normal), sign)
        return builder.trunc(code, ir.VectorType(BYTE, words.count))

    def _floats(self, words: Any) -> Value:
        return Value(self.code, self.code.builder.bitcast(words, ir.VectorType(FLOAT, words.type.count)))


class Variable:
    """A number that a loop or a branch changes."""

    def __init__(self, first: Value) -> None:
        self._code, self._kind = first.code, first.value.type
        with first.code.builder.goto_entry_block():
            self._slot = first.code.builder.alloca(self._kind)
        self.now = first

    @property
    def now(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot, typ=self._kind))

    @now.setter
    def now(self, number: Value) -> None:
        self._code.builder.store(number.value, self._slot)


class Code:
    """The function that each thread runs, while it is being written. It owns the IR builder.

    A Python `for` over one of its loops runs its body once, and emits that loop.
    """

    def __init__(self, function: Any) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.args = Pointer(self, function.args[0], torch.int64)
        # The entry block is left to the variables.
        self.builder.branch(start := function.append_basic_block())
        self.builder.position_at_end(start)

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value(self, INT(number))

    def full(self, number: float, lanes: int = 0) -> Value:
        return Value(self, ir.Constant(ir.VectorType(FLOAT, lanes) if lanes else FLOAT, number))

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, ir.Constant(ir.VectorType(FLOAT, lanes), list(range(lanes))))

    def scratch(self, size: Value | int) -> Pointer:
        """Allocates floats on this thread's stack. Call it outside any loop."""
        address = self.builder.alloca(FLOAT, self.integer(size).value)
        address.align, address.type = 64, ADDRESS
        return Pointer(self, address, torch.float32)

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return cast(AbstractContextManager[None], self.builder.if_then(condition.value))

    def range(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, *, hot: bool = False
    ) -> Iterator[Value]:
        index = Variable(self.integer(start))
        for now in self.loop(lambda: index.now, stop, hot=hot):
            yield now
            index.now = now + step

    def tasks(self, count: Value | int) -> Iterator[Value]:
        """A loop whose rounds go to whichever thread is free. `args[0]` counts them, so a kernel has one."""
        builder, counter = self.builder, self.args.address
        return self.loop(lambda: Value(self, builder.atomic_rmw("add", counter, INT(1), "monotonic")), count)

    def chunks(self, size: int) -> Iterator[tuple[Value | int, int]]:
        """Covers a row with vectors, and yields where each begins and how many lanes it has."""
        if whole := size - size % _CHUNK:
            yield from ((at, _CHUNK) for at in self.range(0, whole, _CHUNK))
        if size > whole:
            yield whole, size - whole

    def forget_loads(self) -> None:
        """Makes later loads read memory again, so that earlier values do not stay in registers."""
        self.builder.fence("seq_cst", "singlethread")

    def call(self, name: str, result: Any, *arguments: Any, flags: Sequence[str] = ()) -> Any:
        module, kind = self.builder.module, ir.FunctionType(result, [each.type for each in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return self.builder.call(function, arguments, fastmath=flags)

    def loop(
        self, following: Callable[[], Value], stop: Value | int, *, hot: bool = False
    ) -> Iterator[Value]:
        """A loop that continues while the value of `following()` is below `stop`.

        LLVM gives registers to the most deeply nested loop first, unless another is said to be `hot`.
        """
        builder = self.builder
        head, body, end = (builder.append_basic_block() for _ in "hbe")
        builder.branch(head)
        builder.position_at_end(head)
        index = following()
        branch = builder.cbranch((index < stop).value, body, end)
        if hot:
            branch.set_weights([_HOT_ROUNDS, 1])
        builder.position_at_end(body)
        yield index
        builder.branch(head)
        builder.position_at_end(end)
