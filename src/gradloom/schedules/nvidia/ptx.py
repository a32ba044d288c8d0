"""NVIDIA's PTX instructions, each as a function that writes it as inline assembly.

Two 16-bit floats travel in one INT, the first in its low half.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities, MatrixInterface
from gradloom.kernel.language import Address, Instruction, Type
from gradloom.kernel.values import Value

_TYPE_NAMES = {DType.FLOAT16: "f16", DType.BFLOAT16: "bf16"}


def is_turing(capabilities: Capabilities) -> bool:
    """Turing (sm_75) multiplies half as much of K at a time, and has no cp.async."""
    return all(shape.k == 8 for shape in capabilities.matrices)


def has_wgmma(capabilities: Capabilities) -> bool:
    return any(shape.interface is MatrixInterface.WGMMA for shape in capabilities.matrices)


def exp2(x: Value) -> Value:
    return x.builder.apply(Instruction.APPROXIMATE_EXP2, x)


def maximum(a: Value, b: Value) -> Value:
    """The larger number. Unlike `maths.maximum`, it ignores a NaN."""
    return a.builder.assembly("max.f32 $result, $a, $b;", (Type.FLOAT, 1), is_pure=True, a=a, b=b)


def log2(x: Value) -> Value:
    return x.builder.assembly("lg2.approx.ftz.f32 $result, $x;", (Type.FLOAT, 1), is_pure=True, x=x)


def in_any_thread(condition: Value) -> Value:
    """Whether the condition holds anywhere in the warp."""
    text = (
        "{ .reg .pred p; setp.ne.b32 p, $x, 0; vote.sync.any.pred p, p, -1; "
        "selp.b32 $result, 1, 0, p; }"
    )
    return condition.builder.assembly(text, (Type.INT, 1), x=condition.select(1, 0)) > 0


def uniform(x: Value) -> Value:
    """The integer that the warp's first thread has."""
    return x.builder.assembly("shfl.sync.idx.b32 $result, $x, 0, 31, -1;", (Type.INT, 1), x=x)


def pair(first: Value, second: Value, dtype: DType) -> Value:
    """Two floats, rounded to `dtype` and packed into one word."""
    text = f"cvt.rn.{_TYPE_NAMES[dtype]}x2.f32 $result, $second, $first;"
    if is_turing(first.builder.capabilities):
        text = (
            "{ .reg .b16 low, high; cvt.rn.f16.f32 low, $first; cvt.rn.f16.f32 high, $second; "
            "mov.b32 $result, {low, high}; }"
        )
    return first.builder.assembly(text, (Type.INT, 1), is_pure=True, first=first, second=second)


def unpaired(words: Value, dtype: DType) -> Value:
    """The reverse of `pair`: a vector with the two floats of each word."""
    builder, bits = words.builder, words.bitcast(Type.INT)
    if dtype is DType.BFLOAT16:
        halves = [x for n in range(bits.lanes) for x in (bits[n] << 16, bits[n] & -(1 << 16))]
        return builder.pack(halves).bitcast(Type.FLOAT)

    def widened(word: Value, half: str) -> Value:
        split = ".reg .b16 low, high; mov.b32 {low, high}, $word;"
        text = f"{{ {split} cvt.f32.f16 $result, {half}; }}"
        return builder.assembly(text, (Type.FLOAT, 1), is_pure=True, word=word)

    return builder.pack([widened(bits[n], x) for n in range(bits.lanes) for x in ("low", "high")])


# cp.async: copies from device memory to shared memory that bypass the registers (sm_80).


def cp_async(target: Address, source: Address, size: Value) -> None:
    """Write 16 bytes: `size` of them from `source`, and zeros after those."""
    text = "cp.async.cg.shared.global [$target], [$source], 16, $size;"
    size.builder.assembly(text, target=target, source=source, size=size)


def cp_async_commit(builder: Builder) -> None:
    """Close the batch of this thread's copies since the last commit."""
    builder.assembly("cp.async.commit_group;")


def cp_async_wait(builder: Builder, pending: int) -> None:
    """Wait until at most the last `pending` batches of this thread's copies are in flight."""
    builder.assembly(f"cp.async.wait_group {pending};")


# mma.sync: products by one warp (sm_75).


def ldmatrix(builder: Builder, place: Address, *, is_transposed: bool) -> Value:
    """Load four 8 by 8 matrices, each into one lane of the result.

    Thread 8m + r of the warp gives the address of row r of matrix m.
    """
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_transposed}.shared.b16 $result, [$place];"
    return builder.assembly(text, (Type.INT, 4), place=place)


def stmatrix(place: Address, matrices: Value) -> None:
    """The reverse of `ldmatrix`, for two or four matrices (sm_90)."""
    text = f"stmatrix.sync.aligned.m8n8.x{matrices.lanes}.shared.b16 [$place], $matrices;"
    matrices.builder.assembly(text, place=place, matrices=matrices)


def mma_sync(accumulator: Value, a: Value, b: Value, dtype: DType) -> Value:
    """accumulator [16, 8] + a [16, 16] b [16, 8]"""
    builder, name = accumulator.builder, _TYPE_NAMES[dtype]
    k, terms = 16, [(a, b)]
    if is_turing(builder.capabilities):  # each operand has the first half of K in its first words
        k, terms = 8, [(builder.pick([a], [2 * n, 2 * n + 1]), b[n]) for n in range(2)]
    text = f"mma.sync.aligned.m16n8k{k}.row.col.f32.{name}.{name}.f32 $result, $a, $b, $result;"
    if k == 8:
        text = text.replace("$b", "{$b}")  # PTX wants a vector, even of one register
    for left, right in terms:
        accumulator = builder.assembly(text, accumulator, a=left, b=right)
    return accumulator


# wgmma: asynchronous products by a warpgroup of four warps (sm_90a).


class Descriptor(NamedTuple):
    """A matrix descriptor, which tells wgmma where a tile is in shared memory.

    The tile has rows of 128 bytes with the 128-byte swizzle. See "Shared Memory Matrix Layout" in
    NVIDIA's PTX ISA manual.
    """

    low_word: Value  # the start address, and the leading dimension's byte offset
    is_mn_major: bool  # otherwise the tile is K-major

    def moved(self, byte_count: int) -> "Descriptor":
        return self._replace(low_word=self.low_word + (byte_count >> _UNIT_BITS))


# The fields of a descriptor's two words. Addresses and offsets count units of 16 bytes.
_UNIT_BITS = 4
_ADDRESS_MASK = 0x3FFF  # bits 0 to 13 of the low word
_LEADING_OFFSET_SHIFT = 16  # bits 16 to 29 of the low word: from one panel to the next
_STRIDE_OFFSET = 1024 >> _UNIT_BITS  # bits 0 to 13 of the high word: from eight rows to the next
_SWIZZLE_128_BYTES = 1 << 30  # bits 30 and 31 of the high word
_DESCRIPTOR_HIGH_WORD = _STRIDE_OFFSET | _SWIZZLE_128_BYTES


def describe(
    builder: Builder, start: Address, panel_bytes: int, *, is_mn_major: bool
) -> Descriptor:
    text = "mov.b32 $result, $start;"
    address = builder.assembly(text, (Type.INT, 1), is_pure=True, start=start)
    leading_offset = panel_bytes >> _UNIT_BITS << _LEADING_OFFSET_SHIFT
    return Descriptor(((address >> _UNIT_BITS) & _ADDRESS_MASK) | leading_offset, is_mn_major)


def wgmma(
    accumulator: Value, terms: Sequence[tuple[Descriptor | Value, Descriptor]], dtype: DType
) -> Value:
    """Start accumulator [64, n] + a [64, 16] b [16, n] for each term, committed as one batch.

    `a` is a descriptor, or a fragment in registers. Do not keep such a fragment from one iteration
    of a loop to the next: the assembler of CUDA 13.0 may give its registers to other values.
    """
    name = _TYPE_NAMES[dtype]
    columns = 2 * accumulator.lanes  # 128 threads share 64 rows, so each holds half a row's worth
    product = f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{name}.{name}"
    lines = ["{ .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    operands: dict[str, Value] = {}
    # The first term overwrites an accumulator of zeros, so no instructions have to clear it.
    is_zero = accumulator.instruction is Instruction.CONSTANT and accumulator.attribute == 0
    for n, (a, b) in enumerate(terms):
        operands[f"b{n}"] = b.low_word
        lines.append(f"mov.b64 b, {{$b{n}, {_DESCRIPTOR_HIGH_WORD}}};")
        # The flags say whether to add to the accumulator, and to negate neither A nor B. A
        # transpose flag follows for each operand in shared memory: 1 if it is MN-major.
        flags = f"{n > 0 or not is_zero:d}, 1, 1"
        if isinstance(a, Descriptor):
            operands[f"a{n}"] = a.low_word
            lines.append(f"mov.b64 a, {{$a{n}, {_DESCRIPTOR_HIGH_WORD}}};")
            lines.append(f"{product} $result, a, b, {flags}, {a.is_mn_major:d}, {b.is_mn_major:d};")
        else:
            operands[f"a{n}"] = a
            lines.append(f"{product} $result, $a{n}, b, {flags}, {b.is_mn_major:d};")
    lines.append("wgmma.commit_group.sync.aligned; }")
    result = (Type.FLOAT, accumulator.lanes) if is_zero else accumulator
    return accumulator.builder.assembly(" ".join(lines), result, is_pure=False, **operands)


def wgmma_wait(accumulator: Value, pending: int) -> Value:
    """The accumulator, once at most the last `pending` batches of products are in flight."""
    return accumulator.builder.assembly(f"wgmma.wait_group.sync.aligned {pending};", accumulator)


def fence_async_proxy(builder: Builder) -> None:
    """Make ordinary writes to shared memory visible to wgmma and TMA, which use another path."""
    builder.assembly("fence.proxy.async.shared::cta;")


# mbarriers: barriers in shared memory, at which some threads arrive and others wait (sm_90).


def mbarrier_init(builder: Builder, mbarrier: Address, arrivals: int) -> None:
    """Each phase of the mbarrier ends after so many arrivals, once all expected bytes are in."""
    text = f"mbarrier.init.shared::cta.b64 [$mbarrier], {arrivals};"
    builder.assembly(text, mbarrier=mbarrier)


def mbarrier_arrive(builder: Builder, mbarrier: Address) -> None:
    builder.assembly("mbarrier.arrive.shared::cta.b64 _, [$mbarrier];", mbarrier=mbarrier)


def mbarrier_wait(mbarrier: Address, parity: Value) -> None:
    """Wait for the end of the phase whose number has this parity. The first phase is number 0."""
    text = (
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared::cta.b64 full, [$mbarrier], "
        "$parity; @!full bra again; }"
    )
    parity.builder.assembly(text, mbarrier=mbarrier, parity=parity)


def exit_thread(builder: Builder) -> None:
    """End the thread. This shows the assembler that warps with different roles share no code."""
    builder.assembly("exit;")


# TMA: copies of whole tiles, whose progress is counted at an mbarrier (sm_90).


def acquire_tensor_map(builder: Builder, tensor_map: Address) -> None:
    """Fence before a tensor map's first use. An older one at its address may still be cached."""
    text = (
        "{ .reg .b64 generic; cvta.global.u64 generic, $map; "
        "fence.proxy.tensormap::generic.acquire.gpu [generic], 128; }"
    )
    builder.assembly(text, map=tensor_map)


def mbarrier_expect_bytes(builder: Builder, mbarrier: Address, count: int) -> None:
    """Arrive at the mbarrier, and make its phase also wait for `count` bytes from TMA."""
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$mbarrier], {count};"
    builder.assembly(text, mbarrier=mbarrier)


def tma_load(
    target: Address, tensor_map: Address, column: Value, row: Value, mbarrier: Address
) -> None:
    text = (
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[$target], [$map, {$column, $row}], [$mbarrier];"
    )
    row.builder.assembly(
        text, target=target, map=tensor_map, column=column, row=row, mbarrier=mbarrier
    )
