"""The keywords that all optimizers share."""

from typing import TypedDict

from gradloom.errors import UsageError


class Options(TypedDict, total=False):
    """The keywords that every optimizer takes. They hold for all of its groups."""

    max_grad_value: float | None
    max_grad_norm_per_tensor: float | None
    max_grad_norm: float | None
    accumulation_steps: int


_ADVICE = {
    **dict.fromkeys(("fused", "foreach", "capturable"), " Under gl.compile every update is fused."),
    "learning_rate": " The learning rate is lr=.",
}


def checked_options(optimizer: object, options: Options) -> Options:
    """The base class would take an unknown keyword as a setting, which nothing would read."""
    if unknown := [name for name in options if name not in Options.__annotations__]:
        raise UsageError(
            f"{type(optimizer).__name__} has no argument {unknown[0]!r}. Beside its own, it takes "
            f"{', '.join(Options.__annotations__)}.{_ADVICE.get(unknown[0], '')}"
        )
    return options
