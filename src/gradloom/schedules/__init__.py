"""The choice of schedules. `problems` says what is asked, and each family answers it.

The compiler reaches a family only through the functions here, so it knows no vendor.
"""

from gradloom.dtypes import DType
from gradloom.kernel.capabilities import Capabilities, MatrixInterface
from gradloom.schedules import cooperative_matrix, cpu, gpu, nvidia
from gradloom.schedules.problems import AttentionFamily, AttentionShape, Family, MatrixFamily

# Up to here, attention in separate kernels is fast without matrix units, and its scores take little
# memory.
MOST_UNFUSED_KEYS = 512


def family_for(capabilities: Capabilities) -> Family:
    return gpu.FAMILY if capabilities.has_workgroups else cpu.FAMILY


def matrix_family_for(capabilities: Capabilities, operands: DType) -> MatrixFamily | None:
    """The schedules for the device's matrix units, if those multiply this type."""
    # Every card with wgmma also has mma.sync. nvidia/tiling.py chooses between the two.
    if capabilities.matrix_shapes(MatrixInterface.MMA_SYNC, operands):
        return nvidia.FAMILY
    return cooperative_matrix.family_for(capabilities, operands)


def attention_for(capabilities: Capabilities, shape: AttentionShape) -> AttentionFamily | None:
    """The fused schedules that need no matrix unit. None if separate kernels are better."""
    if not capabilities.has_workgroups:
        return cpu.ATTENTION if cpu.attention.can_attend(capabilities, shape) else None
    if shape.keys > MOST_UNFUSED_KEYS and gpu.attention.can_attend(capabilities, shape):
        return gpu.ATTENTION
    return None
