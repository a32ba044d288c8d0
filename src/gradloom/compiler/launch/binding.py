"""The compiler's last step: stages become kernels, and launches that bind them to slots."""

from collections.abc import Sequence

from gradloom.compiler.launch.order import Job
from gradloom.graph.node import Node
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.language import Routine
from gradloom.kernel.plan import Cost, Kernel, KernelParameter, Launch, Subkernel


def launches_of(
    stages: Sequence[Sequence[Job]],
    slots: dict[Node, list[int]],
    named: dict[str, int],
    capabilities: Capabilities,
) -> tuple[list[Kernel], list[Launch]]:
    """`named` gives the slots of the memories that are no tensor, such as the error word."""
    kernel_numbers: dict[Kernel, int] = {}
    launches: list[Launch] = []

    def number_of(kernel: Kernel) -> int:
        return kernel_numbers.setdefault(kernel, len(kernel_numbers))

    for stage in stages:
        if loop := stage[0].loop:
            launches += loop.launches(slots, [*map(number_of, loop.plan.kernels)])
            continue
        subkernels = [(job, routine) for job in stage for routine in job.routines]
        # A GPU runs a stage as one launch. A CPU's threads just go on to the next kernel's tasks.
        is_one_launch = capabilities.has_workgroups and len(stage) > 1
        by_launch = [subkernels] if is_one_launch else [[x] for x in subkernels]
        for number, together in enumerate(by_launch):
            kernel, bound = _bind(together, slots, named)
            flops = sum(job.cost.flops // len(job.routines) for job, _ in together)
            cost = Cost(flops, sum(job.cost.bytes // len(job.routines) for job, _ in together))
            launches.append(Launch(number_of(kernel), bound, number == 0, cost))
    return list(kernel_numbers), launches


def _bind(
    together: Sequence[tuple[Job, Routine]], slots: dict[Node, list[int]], named: dict[str, int]
) -> tuple[Kernel, tuple[int, ...]]:
    """The kernel for routines that share a launch, and the slot for each of its parameters."""
    numbers: dict[tuple[int, KernelParameter], int] = {}
    subkernels = []
    for job, routine in together:
        own = []
        for buffer in routine.arguments:
            name, page = buffer.tag
            slot = named[name] if name in named else slots[job.tensors[name]][page]
            own.append(numbers.setdefault((slot, KernelParameter.of(buffer)), len(numbers)))
        subkernels.append(Subkernel(routine, tuple(own)))
    kernel = Kernel(tuple(subkernels), tuple(parameter for _, parameter in numbers))
    return kernel, tuple(slot for slot, _ in numbers)
