"""How work is laid out on hardware. `problems` says what is asked; each family answers it."""

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import cpu, workgroup
from gradloom.schedules.problems import Family


def family_for(capabilities: Capabilities) -> Family:
    return workgroup.FAMILY if capabilities.has_workgroups else cpu.FAMILY
