"""`gl.profile`: where the device's time goes, kernel by kernel."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gradloom.kernel.plan import Plan

_SEPARATOR = " | "
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class KernelRecord:
    """One kernel's totals over all of its launches."""

    name: str
    launches: int
    seconds: float
    share: float  # of the time of all kernels, from 0 to 1
    flops: int  # in matrix products, where a multiply-add is two
    bytes: int  # read and written, with each element counted once


@dataclass
class _Tally:
    name: str
    launches: int = 0
    seconds: float = 0.0
    flops: int = 0
    bytes: int = 0


class Profile:
    """What `gl.profile` has measured. It prints as a table."""

    def __init__(self) -> None:
        self._tallies: dict[Hashable, _Tally] = {}

    @property
    def seconds(self) -> float:
        """The time of all kernels."""
        return sum((tally.seconds for tally in self._tallies.values()), 0.0)

    @property
    def kernels(self) -> list[KernelRecord]:
        """The kernel that took the most time comes first."""
        total = self.seconds
        return [
            KernelRecord(**vars(tally), share=tally.seconds / total if total else 0.0)
            for tally in sorted(self._tallies.values(), key=lambda tally: -tally.seconds)
        ]

    def __repr__(self) -> str:
        if not (kernels := self.kernels):
            return "No kernels ran. On the reference device, none ever do."
        launches = sum(kernel.launches for kernel in kernels)
        summary = f"{self.seconds * 1e3:,.3f} ms in {launches:,} launches of {len(kernels)} kernels"
        header = " share    total ms  launches   us each   TFLOP/s      GB/s  kernel"
        return "\n".join([summary, header, *map(_line, kernels)])


def _line(kernel: KernelRecord) -> str:
    def rate(amount: float, form: str) -> str:
        # A launch may be over before a coarse clock has ticked.
        return format(amount / kernel.seconds, form) if amount and kernel.seconds else "-"

    names = kernel.name.split(_SEPARATOR)
    if len(names) > _NAMES_SHOWN + 1:
        names[_NAMES_SHOWN:] = [f"{len(names) - _NAMES_SHOWN} more"]
    return (
        f"{kernel.share:6.1%} {kernel.seconds * 1e3:11,.3f} {kernel.launches:9,} "
        f"{kernel.seconds / kernel.launches * 1e6:9,.1f} {rate(kernel.flops / 1e12, '.3f'):>9} "
        f"{rate(kernel.bytes / 1e9, ',.1f'):>9}  {_SEPARATOR.join(names)}"
    )


_open_profiles: ContextVar[tuple[Profile, ...]] = ContextVar("open_profiles", default=())


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel that this thread launches inside the block.

    Results are exactly those without it, but the host waits for each step, so steps are slower.
    """
    report = Profile()
    before = _open_profiles.set((*_open_profiles.get(), report))
    try:
        yield report
    finally:
        _open_profiles.reset(before)
        # The keys hold compiled kernels, which a kept report must not keep loaded.
        report._tallies = dict(enumerate(report._tallies.values()))


def is_profiling() -> bool:
    return bool(_open_profiles.get())


def record_run(plan: Plan, functions: Sequence[Hashable], seconds: Sequence[float]) -> None:
    """Add the time of each of the plan's launches. Plans that share a function share its line."""
    names = [
        _SEPARATOR.join(subkernel.routine.name for subkernel in kernel.subkernels)
        for kernel in plan.kernels
    ]
    for report in _open_profiles.get():
        for launch, taken in zip(plan.launches, seconds, strict=True):
            name = names[launch.kernel]
            tally = report._tallies.setdefault((functions[launch.kernel], name), _Tally(name))
            tally.launches += 1
            tally.seconds += taken
            tally.flops += launch.cost.flops
            tally.bytes += launch.cost.bytes
