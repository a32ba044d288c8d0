"""The host's stopwatch for work on a device."""

import time
from collections.abc import Callable, Sequence

# Long enough to hide the wait at a round's end, and for a GPU to raise its clock.
STEADY_SECONDS = 0.1


def race(
    runs: Sequence[Callable[[], object]],
    wait: Callable[[], None],
    rounds: int,
    least_seconds: float = 0,
) -> list[float]:
    """The best seconds of each run, until `wait` returns. The first round only warms them up.

    The runs alternate, so that a change in the machine's speed meets them all. In a round, each is
    repeated until it has taken about `least_seconds`.
    """

    def seconds(run: Callable[[], object], calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return time.perf_counter() - began

    def warm_up(run: Callable[[], object]) -> int:
        seconds(run, calls := 1)  # which may compile
        while least_seconds and seconds(run, calls) < least_seconds:
            calls *= 2
        return calls

    entrants = [(run, warm_up(run)) for run in runs]
    times = [[seconds(run, calls) / calls for run, calls in entrants] for _ in range(rounds - 1)]
    return [min(own) for own in zip(*times, strict=True)]
