"""How work is laid out on hardware. `problems` says what is asked; each family answers it."""

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import cpu, tensor_core, workgroup
from gradloom.schedules.problems import AttentionFamily, Family


def family_for(capabilities: Capabilities) -> Family:
    return workgroup.FAMILY if capabilities.has_workgroups else cpu.FAMILY


def attention_for(capabilities: Capabilities, keys: int, size: int) -> AttentionFamily | None:
    """The fused schedules for such an attention; None if it is better made of separate kernels."""
    if capabilities.has_tensor_cores and tensor_core.can_attend(size):
        return tensor_core.ATTENTION
    return None
