"""The PTX targets, such as sm_80: what each can do, and how LLVM IR is compiled for it.

Nothing here needs a GPU.
"""

from gradloom.backends import llvm, optimiser
from gradloom.dtypes import HALVES, DType
from gradloom.kernel.capabilities import Capabilities, MatrixInterface, MatrixShape

# Each target with the oldest PTX version that has it and our instructions: a driver refuses any
# version newer than itself. Code for a target also runs on later cards, unless it ends in "a".
PTX_VERSIONS = {
    **dict.fromkeys(["sm_50", "sm_52", "sm_60", "sm_70"], 60),
    "sm_75": 65,
    "sm_80": 70,
    "sm_90a": 83,
}
OLDEST_CARD = (5, 0)  # Maxwell
FIRST_WITH_TENSOR_CORES = {"bf16": (8, 0), "f16": (7, 5)}  # that gradloom uses
_HOPPER_DRIVER = 12030  # the CUDA release that reads its PTX version
_RESERVED_SHARED_MEMORY = 1024  # bytes that the driver takes for each group, from Ampere on


def target_for(card: tuple[int, int], driver_release: int) -> str:
    if card == (9, 0) and driver_release >= _HOPPER_DRIVER:
        return "sm_90a"
    portable = [name for name in PTX_VERSIONS if not name.endswith("a")]
    return [name for name in portable if int(name[3:]) <= 10 * card[0] + card[1]][-1]


def capabilities_for(
    target: str, multiprocessors: int, most_shared_memory: int, sm_shared_memory: int | None = None
) -> Capabilities:
    """The capabilities of a card that runs code for `target`.

    One group may ask for `most_shared_memory`. By default that takes all of an SM's, as it does
    from Volta on.
    """
    has_bf16 = target in ("sm_80", "sm_90a")
    reserved = _RESERVED_SHARED_MEMORY if has_bf16 else 0
    operands = (DType.BFLOAT16, DType.FLOAT16) if has_bf16 else ()
    matrices = [MatrixShape(MatrixInterface.MMA_SYNC, 16, 8, 16, x) for x in operands]
    if target == "sm_75":
        matrices.append(MatrixShape(MatrixInterface.MMA_SYNC, 16, 8, 8, DType.FLOAT16))
    if target == "sm_90a":  # where n may be any multiple of 8 up to 256
        matrices += [MatrixShape(MatrixInterface.WGMMA, 64, 8, 16, x) for x in operands]
    return Capabilities(
        has_workgroups=True,
        processors=multiprocessors,
        half_lanes=8,
        most_threads=1024,
        group_memory=48 * 1024,
        opt_in_group_memory=most_shared_memory,
        processor_memory=sm_shared_memory or most_shared_memory + reserved,
        reserved_group_memory=reserved,
        subgroup=32,
        converts=HALVES if has_bf16 else frozenset({DType.FLOAT16}),
        matrices=tuple(matrices),
        # The approximations are older, but the flag also promises max.NaN, which came with sm_80.
        has_approximate_maths=has_bf16,
    )


def machine_for(target: str) -> optimiser.Machine:
    return optimiser.Machine("nvptx64-nvidia-cuda", target, f"+ptx{PTX_VERSIONS[target]}")


def to_ptx(source: str, target: str) -> str:
    with llvm.lock:
        return optimiser.machine_code(source, machine_for(target)).decode()
