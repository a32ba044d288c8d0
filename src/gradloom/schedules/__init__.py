"""How work is laid out on hardware. `problems` says what is asked; each family answers it."""

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import cpu, tensor_core, workgroup
from gradloom.schedules.problems import AttentionFamily, AttentionShape, Family

# Up to here, float32 attention in separate kernels is fast and its scores take little memory.
MOST_UNFUSED_KEYS = 512


def family_for(capabilities: Capabilities) -> Family:
    return workgroup.FAMILY if capabilities.has_workgroups else cpu.FAMILY


def attention_for(
    capabilities: Capabilities, shape: AttentionShape, bindings: int = 0
) -> AttentionFamily | None:
    """The fused schedules for such an attention; None if it is better made of separate kernels.

    `bindings` is the most that one of its kernels would need, where that is still in question.
    """
    if bindings > capabilities.bindings:
        return None
    if not capabilities.has_workgroups:
        return cpu.ATTENTION if cpu.attention.can_attend(capabilities, shape) else None
    if capabilities.has_tensor_cores and tensor_core.can_attend(shape.size):
        return tensor_core.ATTENTION
    if shape.keys > MOST_UNFUSED_KEYS and workgroup.attention.can_attend(capabilities, shape):
        return workgroup.ATTENTION
    return None
