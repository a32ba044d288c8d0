"""Puts kernels in order, and lets small independent ones share a launch (horizontal fusion)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.launch.loops import Loop
from gradloom.graph.node import Node
from gradloom.kernel.capabilities import MOST_UNIFORMS, Capabilities
from gradloom.kernel.language import Routine
from gradloom.kernel.plan import Cost, KernelParameter, array_sizes

_MOST_ROUTINES = 16  # different routines in one launch
# Work for one processor that takes about as long as a few launches or barriers.
_SMALL_WORK = 2**22
_TINY_WORK = 2**17
_LARGE_RESULT = 2**22  # elements
_HUGE_RESULT = 2**24


@dataclass(eq=False)
class Job:
    """A fusion group after lowering: its routines, and the tensors that they bind."""

    group: FusionGroup
    routines: list[Routine]
    tensors: list[Node]  # as its `KernelSpec` numbers them
    created: list[Node]  # the tensors that need new memory
    cost: Cost
    loop: Loop | None = None  # a scan has this in place of routines


def _is_small(job: Job, capabilities: Capabilities) -> bool:
    if job.loop is not None:
        return False
    if not capabilities.has_workgroups:
        return job.cost.work < _SMALL_WORK
    # An update that is no product is a plain stream over memory, which a shared launch never slows.
    most = _SMALL_WORK * (2 if _only_updates(job) and not job.cost.flops else 1)
    return len(job.routines) == 1 and job.cost.work < most * capabilities.processors


def _only_updates(job: Job) -> bool:
    """Whether the job only updates state in place, so it takes no memory and blocks nothing."""
    return job.loop is None and not job.created and not job.group.needed_by


def _can_bind(jobs: Sequence[Job], capabilities: Capabilities) -> bool:
    """Routines share the binding of a tensor that they use in the same way."""
    distinct: set[tuple[Node | str, int, KernelParameter]] = set()
    for job in jobs:
        for buffer in job.routines[0].arguments:
            name, page = buffer.tag
            tensor = name if isinstance(name, str) else job.tensors[name]
            distinct.add((tensor, page, KernelParameter.of(buffer)))
    uniforms = sum(parameter.is_uniform for *_, parameter in distinct)
    return uniforms <= MOST_UNIFORMS and len(distinct) - uniforms <= capabilities.bindings


def _can_join(stage: list[Job], job: Job, capabilities: Capabilities) -> bool:
    # A job with no inputs is ready from the start, but a large result would hold its memory until
    # it is used.
    if not job.group.needs and sum(node.size for node in job.created) >= _LARGE_RESULT:
        return False
    if job.loop is not None or stage[0].loop is not None:
        return False
    if not capabilities.has_workgroups:
        # Cores idle at the end of every stage, so updates go along with whatever is next.
        is_next = all(map(_only_updates, stage))
        return _is_small(job, capabilities) or _only_updates(job) or is_next
    if not _is_small(job, capabilities):
        return False
    routines = [member.routines[0] for member in [*stage, job]]
    shared = sum(array_sizes(routines).values())
    return (
        _is_small(stage[0], capabilities)
        and not capabilities.is_emulated
        and len(set(routines)) <= _MOST_ROUTINES
        and len({routine.threads for routine in routines}) == 1
        and _can_bind([*stage, job], capabilities)
        and 4 * shared <= capabilities.most_group_memory
    )


def _length(job: Job, capabilities: Capabilities) -> float:
    """How long the job takes once it has begun. On a GPU its groups all run side by side."""
    groups = sum(len(routine.groups) for routine in job.routines)
    return job.cost.work / max(groups, 1) if capabilities.has_workgroups else job.cost.work


def _lasting_size(job: Job, job_of: dict[FusionGroup, Job]) -> int:
    """The elements that a job leaves in memory. Those of split-K last only until their total."""
    if len(job.group.needed_by) == 1:
        (later,) = job.group.needed_by
        job = job_of[later] if later.needs == {job.group} else job
    return sum(node.size for node in job.created)


def order_stages(jobs: Sequence[Job], capabilities: Capabilities) -> list[list[Job]]:
    """Stages that run one after another. The jobs within a stage are independent.

    Of the jobs that could run next it takes the one that leaves the least memory in use, so that a
    layer's gradient is used up, and its activations freed, before the next one is made.
    """
    job_of = {job.group: job for job in jobs}
    positions = {job: position for position, job in enumerate(jobs)}
    created = {node for job in jobs for node in job.created}
    readers_left = Counter(source for job in jobs for source in job.group.reads)
    waiting_for = {job: len(job.group.needs) for job in jobs}

    can_wait = _SMALL_WORK * (4 if capabilities.has_workgroups else 1)

    done: set[FusionGroup] = set()

    def is_premature(job: Job) -> bool:
        """Whether it makes a large tensor from inputs alone, which no job could use yet."""
        return (
            not job.group.needs
            and sum(node.size for node in job.created) >= _LARGE_RESULT
            and all(any(x.needs for x in later.needs - done) for later in job.group.needed_by)
        )

    def is_freed(x: Node) -> bool:
        """A large tensor is as good as freed once all its remaining readers can run."""
        last_readers = ready_readers[x] if x.size >= _LARGE_RESULT else 1
        return x in created and readers_left[x] == last_readers

    # Huge results of the same operands are the chunks of one product. They share one block if each
    # waits until all readers of the one before have run.
    huge = [job for job in jobs if sum(node.size for node in job.created) >= _HUGE_RESULT]
    alike = Counter(frozenset(job.group.reads) for job in huge)
    chunks = {job for job in huge if alike[frozenset(job.group.reads)] > 1}

    def priority(job: Job) -> tuple[int, int]:
        if job.group.needed_by and is_premature(job):
            return 5, positions[job]
        if job in chunks:
            return 3, positions[job]
        # A job can wait for a shared launch if nothing waits for it, or if it holds no memory to
        # speak of, as the last step of a gradient's norm does.
        if not job.group.needed_by and job.cost.work < can_wait:
            return 4, positions[job]
        if capabilities.has_workgroups and job.loop is None and job.cost.work < _TINY_WORK:
            return 2, positions[job]
        freed = sum(node.size for node in job.group.reads if is_freed(node))
        growth = sum(node.size for node in job.created) - freed
        if growth > 0 and _lasting_size(job, job_of) < freed:
            return 0, positions[job]
        # Jobs that only add to the memory in use keep the program's order.
        return min(growth, 1), positions[job]

    stages = []
    ready = [job for job in jobs if not job.group.needs]
    while ready:
        ready_readers = Counter(source for job in ready for source in job.group.reads)
        first, *others = sorted(ready, key=priority)
        stage, ready = [first], []
        # Equal layers leave many equal jobs waiting. If one cannot join, none of them can.
        refused = set()
        for job in others:
            equals = id(job.routines), bool(job.group.needs)
            if equals not in refused and _can_join(stage, job, capabilities):
                stage.append(job)
            else:
                refused.add(equals)
                ready.append(job)
        for job in stage:
            done.add(job.group)
            readers_left.subtract(job.group.reads.keys())
            for later in map(job_of.__getitem__, job.group.needed_by):
                waiting_for[later] -= 1
                if not waiting_for[later]:
                    ready.append(later)
        # The longest work starts first, and the rest fills in around it.
        stages.append(sorted(stage, key=lambda job: -_length(job, capabilities)))
    assert sum(map(len, stages)) == len(jobs)
    return stages
