"""Operators on complex tensors, Fourier transforms among them.

A program holds a complex tensor as float32 [..., 2], as `torch.view_as_real` shows it. The
operators here have the prefix "complex::", and two more arguments: which of the others are complex,
and whether the results are. Their functions get and give a `Complex`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.frontends.torch.aten.table import OPERATORS, Ints, Number, operator, unsupported
from gradloom.tensors.fourier import transforms
from gradloom.tensors.fourier.complex import Complex, as_complex
from gradloom.tensors.fourier.short_time import stft
from gradloom.tensors.ops.arithmetic import common_shape, multiply, where
from gradloom.tensors.ops.einsum import einsum
from gradloom.tensors.ops.maths import cos, exp, sin
from gradloom.tensors.ops.products import matmul
from gradloom.tensors.ops.shapes import broadcast_to, stack
from gradloom.tensors.tensor import Tensor

PREFIX = "complex::"


def _unpacked(argument: Any, is_complex: Any) -> Any:
    if isinstance(is_complex, list):
        return [_unpacked(*pair) for pair in zip(argument, is_complex, strict=True)]
    return Complex(argument[..., 0], argument[..., 1]) if is_complex else argument


def _packed(result: Any, is_complex: bool) -> Any:
    if isinstance(result, list):
        return [_packed(item, is_complex) for item in result]
    if not is_complex:
        return result.real if isinstance(result, Complex) else result
    real, imag = result if isinstance(result, Complex) else as_complex(result)
    shape = common_shape("A complex number", [real.shape, imag.shape])
    return stack([broadcast_to(real, shape), broadcast_to(imag, shape)], -1)


def _enter(functions: dict[str, Callable[..., Any]]) -> None:
    def run(function: Callable[..., Any], *given: Any) -> Any:
        *arguments, which, gives_complex = given
        return _packed(function(*_unpacked(arguments, which)), gives_complex)

    for names, function in functions.items():
        operator(" ".join(PREFIX + name for name in names.split()))(
            functools.partial(run, function)
        )


def _on_each_part(name: str, z: Any, *others: Any) -> Any:
    """For an operator that is linear in its first argument, which may be a list of tensors."""
    if isinstance(z, list):
        z = Complex(*map(list, zip(*map(as_complex, z), strict=True)))  # type: ignore[arg-type]
    real, imag = (
        OPERATORS[name](part, *others) for part in (z if isinstance(z, Complex) else as_complex(z))
    )
    return [*map(Complex, real, imag)] if isinstance(real, list) else Complex(real, imag)


def _of_real_parts(name: str, *arguments: Any) -> Any:
    """For an operator that makes real numbers, and takes at most a shape from a tensor."""
    return OPERATORS[name](*(x.real if isinstance(x, Complex) else x for x in arguments))


def _bilinear(product: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any) -> Complex:
    if not isinstance(a, Complex):
        return Complex(product(a, b.real), product(a, b.imag))
    if not isinstance(b, Complex):
        return Complex(product(a.real, b), product(a.imag, b))
    real = product(a.real, b.real) - product(a.imag, b.imag)
    return Complex(real, product(a.real, b.imag) + product(a.imag, b.real))


def _einsum(equation: str, operands: Sequence[Any], path: Any) -> Complex:
    at = next((at for at, x in enumerate(operands) if isinstance(x, Complex)), None)
    if at is None:
        return as_complex(einsum(equation, *operands))
    real, imag = (
        _einsum(equation, [*operands[:at], x, *operands[at + 1 :]], path) for x in operands[at]
    )
    return Complex(real.real - imag.imag, real.imag + imag.real)


def _pad(z: Complex, widths: Ints, mode: str, value: Number | None) -> Complex:
    pad = OPERATORS["pad"]
    return Complex(pad(z.real, widths, mode, value), pad(z.imag, widths, mode, None))


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * cos(angle), size * sin(angle))


def _short_time(
    x: Tensor,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Complex | Tensor:
    if align_to_window or isinstance(x, Complex) or isinstance(window, Complex):
        raise unsupported("an stft of complex numbers, or with align_to_window")
    options: Any = {"center": False, "normalized": normalized, "onesided": onesided is not False}
    spectra = stft(x, n_fft, hop_length, win_length, window, **options)
    return spectra if return_complex else stack(spectra, -1)


_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _hermitian(
    inverse: Callable[..., Tensor], z: Any, lengths: Any, axes: Any, norm: Any
) -> Tensor:
    return inverse(as_complex(z).conj(), lengths, axes, _OPPOSITE_NORMS[norm])


def _inverse_hermitian(
    real: Callable[..., Complex], x: Tensor, lengths: Any, axes: Any, norm: Any
) -> Complex:
    return real(x, lengths, axes, _OPPOSITE_NORMS[norm]).conj()


_LINEAR = """
    alias detach view reshape _unsafe_view flatten.using_ints unsqueeze squeeze squeeze.dim
    squeeze.dims permute transpose.int t expand slice.Tensor select.int split.Tensor chunk
    split_with_sizes unbind.int cat stack flip roll repeat repeat_interleave.self_int diagonal tril
    triu index.Tensor index_select gather neg sum sum.dim_IntList mean mean.dim cumsum
"""
_CREATING = "zeros ones empty.memory_format zeros_like ones_like empty_like new_zeros new_empty"

_enter({name: functools.partial(_on_each_part, name) for name in _LINEAR.split()})
_enter({name: functools.partial(_of_real_parts, name) for name in _CREATING.split()})
for _axes in "", "2", "n":
    _forward, _inverse = (getattr(transforms, name + _axes) for name in ("rfft", "irfft"))
    _enter(
        {
            f"fft_{name}{_axes}": getattr(transforms, name + _axes)
            for name in ("fft", "ifft", "rfft", "irfft")
        }
    )
    _enter(
        {
            f"fft_hfft{_axes}": functools.partial(_hermitian, _inverse),
            f"fft_ihfft{_axes}": functools.partial(_inverse_hermitian, _forward),
        }
    )
_enter(
    {
        "view_as_complex": lambda x: Complex(x[..., 0], x[..., 1]),
        "view_as_real": lambda z: stack(z, -1),
        "complex": Complex,
        "polar": _polar,
        "copy": lambda z, source: Complex(*(broadcast_to(x, z.shape) for x in as_complex(source))),
        "conj_physical": Complex.conj,
        "abs": Complex.abs,
        "angle": Complex.angle,
        "exp": lambda z: _polar(exp(z.real), z.imag),
        "add.Tensor add.Scalar": lambda a, b, alpha: as_complex(a) + as_complex(b) * alpha,
        "sub.Tensor sub.Scalar": lambda a, b, alpha: as_complex(a) - as_complex(b) * alpha,
        "mul.Tensor mul.Scalar": functools.partial(_bilinear, multiply),
        "div.Tensor div.Scalar": lambda a, b: as_complex(a) / b,
        "matmul mm bmm mv dot": functools.partial(_bilinear, matmul),
        "einsum": _einsum,
        "where.self": lambda mask, a, b: Complex(
            *map(functools.partial(where, mask), as_complex(a), as_complex(b))
        ),
        "pad": _pad,
        "constant_pad_nd": lambda z, widths, value: _pad(z, widths, "constant", value),
        "stft": _short_time,
    }
)
