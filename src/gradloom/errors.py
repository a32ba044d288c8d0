"""The errors that gradloom raises. Each message names the cause, the value and the remedy."""


class GradloomError(Exception):
    """The base of every error that gradloom raises on purpose."""


class ShapeError(GradloomError, ValueError):
    """Shapes or axes that do not fit the operation."""


class DTypeError(GradloomError, TypeError):
    """A value of a type that the operation does not take."""


class RangeError(GradloomError, IndexError):
    """An index, token or label outside its range."""


class Float16RangeError(GradloomError, ArithmeticError):
    """A model whose values are too large for precision="f16"."""


class UsageError(GradloomError, ValueError):
    """An argument or a call that makes no sense where it stands."""


class DeviceError(GradloomError, RuntimeError):
    """A device that cannot start, or that cannot do what was asked."""


class OutOfMemoryError(DeviceError):
    """A device has too little free memory."""


class DataError(GradloomError, ValueError):
    """Data that is missing, damaged, or not of the kind that was asked for."""


def printable(text: object, most_characters: int | None = 300) -> str:
    """A file's text for a message, without the control characters that could steer a terminal."""
    return "".join(filter(str.isprintable, str(text)[:most_characters]))
