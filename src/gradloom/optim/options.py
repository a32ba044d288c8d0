"""The keywords that all optimizers share."""

from typing import TypedDict

from gradloom.errors import UsageError


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes. They hold for all of its groups."""

    max_grad_value: float | None
    max_grad_norm_per_tensor: float | None
    max_grad_norm: float | None
    accumulation_steps: int


def checked_options(optimizer: object, options: Options) -> Options:
    """The base class would take an unknown keyword as a setting, which nothing would read."""
    if unknown := [name for name in options if name not in Options.__annotations__]:
        is_for_speed = unknown[0] in ("fused", "foreach", "capturable")
        raise UsageError(
            f"{type(optimizer).__name__} has no argument {unknown[0]!r}. Beside its own, it takes "
            f"{', '.join(Options.__annotations__)}."
            + (" Under gl.compile every update is fused." if is_for_speed else "")
        )
    return options
