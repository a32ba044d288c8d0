"""NVIDIA's own instructions, each as a function. Only kernels that `Capabilities` allows use them.

Two bfloat16 numbers travel in one INT, the first in its low half.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities, MatrixInterface
from gradloom.kernel.language import Address, Instruction, Type
from gradloom.kernel.values import Value


def has_wgmma(capabilities: Capabilities) -> bool:
    return any(shape.interface is MatrixInterface.WGMMA for shape in capabilities.matrices)


def exp2(x: Value) -> Value:
    return x.builder.apply(Instruction.APPROXIMATE_EXP2, x)


def maximum(a: Value, b: Value) -> Value:
    """One instruction, which passes over a NaN."""
    return a.builder.assembly("max.f32 $result, $a, $b;", (Type.FLOAT, 1), is_pure=True, a=a, b=b)


def pair(first: Value, second: Value) -> Value:
    """Two floats, rounded to bfloat16."""
    text = "cvt.rn.bf16x2.f32 $result, $second, $first;"
    return first.builder.assembly(text, (Type.INT, 1), is_pure=True, first=first, second=second)


def unpaired(words: Value) -> Value:
    """The two floats in each word."""
    bits = words.bitcast(Type.INT)
    halves = [x for n in range(bits.lanes) for x in (bits[n] << 16, bits[n] & -(1 << 16))]
    return words.builder.pack(halves).bitcast(Type.FLOAT)


# Copies from device memory to shared memory that pass no register (sm_80).


def cp_async(target: Address, source: Address, size: Value) -> None:
    """Write 16 bytes: `size` of them from `source`, and zeros after those."""
    text = "cp.async.cg.shared.global [$target], [$source], 16, $size;"
    size.builder.assembly(text, target=target, source=source, size=size)


def cp_async_commit(builder: Builder) -> None:
    builder.assembly("cp.async.commit_group;")


def cp_async_wait(builder: Builder, groups_left: int) -> None:
    builder.assembly(f"cp.async.wait_group {groups_left};")


# Products by one warp (sm_80).


def ldmatrix(builder: Builder, place: Address, *, is_transposed: bool) -> Value:
    """Four 8 by 8 matrices, one a lane of the result. Thread 8m + r gives row r of matrix m."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_transposed}.shared.b16 $result, [$place];"
    return builder.assembly(text, (Type.INT, 4), place=place)


def mma_sync(sums: Value, a: Value, b: Value) -> Value:
    """sums [16, 8] + a [16, 16] b [16, 8]"""
    text = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 $result, $a, $b, $result;"
    return sums.builder.assembly(text, sums, a=a, b=b)


# Products by a warpgroup of four warps, which run while its threads go on (sm_90a).


class Descriptor(NamedTuple):
    """A matrix in shared memory, in rows of 128 bytes with the 128-byte swizzle."""

    low_word: Value  # its address and the distance between its panels, both in 16 bytes
    is_transposed: bool  # its rows run along the depth's other axis


# 1,024 bytes from each eight rows to the next, and the mode of the swizzle.
_DESCRIPTOR_HIGH_WORD = 1024 // 16 | 1 << 30


def describe(
    builder: Builder, start: Address, panel_bytes: int, *, is_transposed: bool
) -> Descriptor:
    text = "mov.b32 $result, $start;"
    address = builder.assembly(text, (Type.INT, 1), is_pure=True, start=start)
    return Descriptor(((address >> 4) & 0x3FFF) | (panel_bytes // 16 << 16), is_transposed)


def wgmma(sums: Value, terms: Sequence[tuple[Descriptor | Value, Descriptor]]) -> Value:
    """sums [64, n] + a [64, 16] b [16, n] for each term, as one group. `a` may be in registers."""
    product = f"wgmma.mma_async.sync.aligned.m64n{2 * sums.lanes}k16.f32.bf16.bf16"
    lines = ["{ .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
    operands: dict[str, Value] = {}
    for n, (a, b) in enumerate(terms):
        operands[f"b{n}"] = b.low_word
        lines.append(f"mov.b64 b, {{$b{n}, {_DESCRIPTOR_HIGH_WORD}}};")
        # The ones say: add to the sums, and negate neither factor.
        if isinstance(a, Descriptor):
            operands[f"a{n}"] = a.low_word
            lines.append(f"mov.b64 a, {{$a{n}, {_DESCRIPTOR_HIGH_WORD}}};")
            lines.append(
                f"{product} $result, a, b, 1, 1, 1, {a.is_transposed:d}, {b.is_transposed:d};"
            )
        else:
            operands[f"a{n}"] = a
            lines.append(f"{product} $result, $a{n}, b, 1, 1, 1, {b.is_transposed:d};")
    lines.append("wgmma.commit_group.sync.aligned; }")
    return sums.builder.assembly(" ".join(lines), sums, is_pure=False, **operands)


def wgmma_wait(sums: Value, groups_left: int) -> Value:
    return sums.builder.assembly(f"wgmma.wait_group.sync.aligned {groups_left};", sums)


def fence_async_proxy(builder: Builder) -> None:
    """Warpgroup products read shared memory by another path, which must be told of our writes."""
    builder.assembly("fence.proxy.async.shared::cta;")


# Mbarriers: barriers in shared memory, at which some threads send and others wait (sm_90).


def mbarrier_init(builder: Builder, mbarrier: Address, senders: int) -> None:
    """It is complete, and starts again, when so many have sent and all expected bytes are in."""
    text = f"mbarrier.init.shared::cta.b64 [$mbarrier], {senders};"
    builder.assembly(text, mbarrier=mbarrier)


def mbarrier_arrive(builder: Builder, mbarrier: Address) -> None:
    builder.assembly("mbarrier.arrive.shared::cta.b64 _, [$mbarrier];", mbarrier=mbarrier)


def mbarrier_wait(mbarrier: Address, parity: Value) -> None:
    """Wait until the mbarrier has been complete for an odd time (parity 0) or an even one."""
    text = (
        "{ .reg .pred full; again: mbarrier.try_wait.parity.shared::cta.b64 full, [$mbarrier], "
        "$parity; @!full bra again; }"
    )
    parity.builder.assembly(text, mbarrier=mbarrier, parity=parity)


def exit_thread(builder: Builder) -> None:
    """End the thread. The assembler then sees that no two crews share code."""
    builder.assembly("exit;")


# Copies of whole tiles by the tensor memory accelerator, which reports to a mbarrier (sm_90).


def acquire_tensor_map(builder: Builder, tensor_map: Address) -> None:
    """The host wrote the description, perhaps over an older one that is still cached."""
    text = (
        "{ .reg .b64 generic; cvta.global.u64 generic, $map; "
        "fence.proxy.tensormap::generic.acquire.gpu [generic], 128; }"
    )
    builder.assembly(text, map=tensor_map)


def mbarrier_expect_bytes(builder: Builder, mbarrier: Address, count: int) -> None:
    """This also counts as sending."""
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
