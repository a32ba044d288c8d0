"""ONNX's operators on tensors, written with `gl`."""

import functools
import itertools
import math

import numpy as np

import gradloom as gl
from onnx_nodes.interpreter import OPERATORS, LeftOut, Static, operator, our_type

OPERATORS.update(
    Abs=gl.abs,
    Acos=gl.arccos,
    Acosh=gl.arccosh,
    Add=gl.add,
    And=gl.logical_and,
    Asin=gl.arcsin,
    Asinh=gl.arcsinh,
    Atan=gl.arctan,
    Atanh=gl.arctanh,
    BitwiseAnd=gl.bitwise_and,
    BitwiseNot=gl.invert,
    BitwiseOr=gl.bitwise_or,
    BitwiseXor=gl.bitwise_xor,
    Ceil=gl.ceil,
    Clip=gl.clip,
    Cos=gl.cos,
    Cosh=gl.cosh,
    Equal=gl.equal,
    Erf=gl.erf,
    Exp=gl.exp,
    Expm1=gl.expm1,
    Floor=gl.floor,
    Greater=gl.greater,
    GreaterOrEqual=gl.greater_equal,
    Identity=lambda x: x,
    IsNaN=gl.isnan,
    Less=gl.less,
    LessOrEqual=gl.less_equal,
    Log=gl.log,
    Log1p=gl.log1p,
    MatMul=gl.matmul,
    Max=lambda *parts: functools.reduce(gl.maximum, parts),
    Mean=lambda *parts: gl.stack(parts).mean(0),
    Min=lambda *parts: functools.reduce(gl.minimum, parts),
    Mul=gl.multiply,
    Neg=gl.negative,
    Not=gl.logical_not,
    Or=gl.logical_or,
    Pow=lambda base, exponent: gl.power(base, exponent).astype(base.dtype),
    Reciprocal=lambda x: 1 / x,
    Round=gl.round,
    Sign=gl.sign,
    Sin=gl.sin,
    Sinh=gl.sinh,
    Sqrt=gl.sqrt,
    Sub=gl.subtract,
    Sum=lambda *parts: functools.reduce(gl.add, parts),
    Tan=gl.tan,
    Tanh=gl.tanh,
    Where=gl.where,
    Xor=gl.logical_xor,
)

# Values and types.


@operator("Constant")
def constant(**given):
    """An array, not a tensor, because the end of a slice may be too large for int32."""
    (value,) = given.values()
    return np.asarray(value)


@operator("Shape")
def shape_of(x, start=0, end=None):
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x):
    return np.array(x.size)


@operator("ConstantOfShape")
def constant_of_shape(shape: Static, value=None):
    if value is None:
        return gl.zeros(shape)
    return gl.full(shape, value.item(), our_type(value.dtype))


@operator("Range")
def range_(start: Static, limit: Static, delta: Static):
    return gl.arange(*(np.array(number).item() for number in (start, limit, delta)))


@operator("EyeLike")
def eye_like(x, dtype=None, k=0):
    ones = gl.ones(x.shape, x.dtype if dtype is None else our_type(dtype))
    return gl.tril(gl.triu(ones, k), k)


@operator("OneHot")
def one_hot(indices, depth: Static, values, axis=-1):
    is_hot = gl.where(indices < 0, indices + depth, indices)[..., None] == gl.arange(depth)
    return gl.moveaxis(gl.where(is_hot, values[1], values[0]), -1, axis)


@operator("Cast")
def cast(x, to, saturate=1):
    return x.astype(our_type(to))


@operator("CastLike")
def cast_like(x, like, saturate=1):
    return x.astype(like.dtype)


@operator("If")
def if_(condition: Static, *, then_branch, else_branch, run):
    return run(then_branch if np.all(condition) else else_branch)


@operator("Scan")
def scan(*operands, body, num_scan_inputs, run):
    if operands[0] is None:
        raise LeftOut("the Scan of opset 8, which has a batch axis")
    carried = len(operands) - num_scan_inputs

    def step(carry, items):
        results = run(body, *carry, *items)
        return results[:carried], results[carried:]

    carry, outputs = gl.scan(step, list(operands[:carried]), list(operands[carried:]))
    return [*carry, *outputs]


# Arithmetic.


@operator("Div")
def divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    return gl.abs(a) // gl.abs(b) * gl.sign(a) * gl.sign(b)  # toward zero


@operator("Mod")
def modulo(a, b, fmod=0):
    return gl.abs(a) % gl.abs(b) * gl.sign(a) if fmod else a % b


@operator("IsInf")
def is_infinite(x, detect_negative=1, detect_positive=1):
    return gl.isinf(x) & gl.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Gemm")
def gemm(a, b, c=None, *, alpha=1.0, beta=1.0, transA=0, transB=0):
    product = alpha * (
        (a.swapaxes(-1, -2) if transA else a) @ (b.swapaxes(-1, -2) if transB else b)
    )
    return (product if c is None else product + beta * c).astype(a.dtype)


# Reductions.


def reduction(reduce):
    def run(x, axes: Static = None, *, keepdims=1, noop_with_empty_axes=0):
        axes = axes or (() if noop_with_empty_axes else None)
        return reduce(x, axes, keepdims=bool(keepdims)).astype(x.dtype)

    return run


def of_some_elements(extreme):
    def reduce(x, axes, keepdims):
        if x.size == 0:
            raise LeftOut("the maximum or minimum of no elements, which is an error as in NumPy")
        return extreme(x, axes, keepdims=keepdims)

    return reduce


def of_sum(before, after):
    return reduction(lambda x, axes, keepdims: after(gl.sum(before(x), axes, keepdims=keepdims)))


OPERATORS.update(
    ReduceL1=of_sum(gl.abs, gl.tensor),
    ReduceL2=of_sum(gl.square, gl.sqrt),
    ReduceLogSum=of_sum(gl.tensor, gl.log),
    ReduceLogSumExp=of_sum(gl.exp, gl.log),
    ReduceMax=reduction(of_some_elements(gl.max)),
    ReduceMean=reduction(gl.mean),
    ReduceMin=reduction(of_some_elements(gl.min)),
    ReduceProd=reduction(gl.prod),
    ReduceSum=reduction(gl.sum),
    ReduceSumSquare=of_sum(gl.square, gl.tensor),
)


def position(find):
    def run(x, axis=0, keepdims=1, select_last_index=0):
        if select_last_index:
            return x.shape[axis] - 1 - find(gl.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return run


def running(accumulate, identity):
    def run(x, axis: Static, exclusive=0, reverse=0):
        x = gl.moveaxis(x, axis, 0)
        totals = accumulate(x[::-1] if reverse else x, 0)
        if exclusive:
            totals = gl.concatenate([gl.full_like(totals[:1], identity), totals[:-1]])
        return gl.moveaxis(totals[::-1] if reverse else totals, 0, axis)

    return run


OPERATORS.update(
    ArgMax=position(gl.argmax),
    ArgMin=position(gl.argmin),
    CumProd=running(gl.cumprod, 1),
    CumSum=running(gl.cumsum, 0),
)


@operator("Hardmax")
def hardmax(x, axis=-1):
    is_first = x.argmax(axis)[..., None] == gl.arange(x.shape[axis])
    return gl.moveaxis(is_first, -1, axis).astype(x.dtype)


# Shapes.


@operator("Reshape")
def reshape(x, shape: Static, allowzero=0):
    return x.reshape([n if n or allowzero else x.shape[at] for at, n in enumerate(shape)])


@operator("Flatten")
def flatten(x, axis=1):
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x, axes: Static = None):
    return x.squeeze(axes)


@operator("Unsqueeze")
def unsqueeze(x, axes: Static):
    return gl.expand_dims(x, axes)


@operator("Transpose")
def transpose(x, perm=None):
    return x if perm == [0, 1] else gl.transpose(x, perm)  # gradloom refuses that identity


@operator("Expand")
def expand(x, shape: Static):
    return gl.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile(x, repeats: Static):
    return gl.tile(x, repeats)


@operator("Concat")
def concatenate(*parts, axis):
    return gl.concatenate(parts, axis)


@operator("Split")
def split(x, lengths: Static = None, *, outputs, axis=0, num_outputs=None):
    lengths = lengths or [math.ceil(x.shape[axis] / outputs)] * outputs
    return gl.split(x, list(itertools.accumulate(lengths[:-1])), axis)


@operator("Slice")
def slice_(x, starts: Static, ends: Static, axes: Static = None, steps: Static = None):
    key = [slice(None)] * x.ndim
    for at, axis in enumerate(axes or range(len(starts))):
        key[axis] = slice(starts[at], ends[at], steps[at] if steps else 1)
    return x[tuple(key)]


@operator("Pad")
def pad(x, pads: Static, value: Static = None, axes: Static = None, *, mode="constant"):
    if mode != "constant" or min(pads) < 0:
        raise LeftOut("padding that crops, or fills with anything but a constant")
    widths, count = [(0, 0)] * x.ndim, len(pads) // 2
    for at, axis in enumerate(axes or range(count)):
        widths[axis] = pads[at], pads[count + at]
    return gl.pad(x, widths, constant_values=np.array(value or 0).item())


@operator("Trilu")
def triangle(x, k: Static = 0, upper=1):
    return (gl.triu if upper else gl.tril)(x, k)


@operator("DepthToSpace")
def depth_to_space(x, blocksize, mode="DCR"):
    batch, _, height, width = x.shape
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, -1, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, -1, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x, blocksize, mode="DCR"):
    batch, channels, height, width = *x.shape[:2], *(n // blocksize for n in x.shape[2:])
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, -1, height, width)


# Indexing.


@operator("Gather")
def gather(x, indices, axis=0):
    return gl.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x, indices, axis=0):
    covered = [slice(None if at == axis % x.ndim else n) for at, n in enumerate(indices.shape)]
    return gl.take_along_axis(x[tuple(covered)], indices, axis)


@operator("GatherND")
def gather_nd(x, indices, batch_dims=0):
    batches = [
        gl.arange(n).reshape(-1, *[1] * (indices.ndim - 2 - at))
        for at, n in enumerate(x.shape[:batch_dims])
    ]
    return x[*batches, *gl.moveaxis(indices, -1, 0)]


@operator("Compress")
def compress(x, condition: Static, axis=None):
    x, axis = (x.flatten(), 0) if axis is None else (x, axis % x.ndim)
    return x[*[slice(None)] * axis, np.flatnonzero(condition)]


def scatter(pick):
    """gradloom scatters only in the gradient of a gather, where updates that meet add up."""

    def run(x, indices, updates, reduction="none", **keywords):
        if reduction not in ("none", "add", "mean") or x.dtype.kind != "f":
            raise LeftOut("a scatter that does not add floats")

        def spread(values):
            return gl.grad((pick(x, indices, **keywords) * values).sum(), [x])[0]

        total, count = spread(updates), spread(1.0)
        if reduction == "none":
            return gl.where(count > 0, total, x)
        return x + total if reduction == "add" else (x + total) / (1 + count)

    return run


OPERATORS.update(
    Scatter=scatter(gather_elements),
    ScatterElements=scatter(gather_elements),
    ScatterND=scatter(gather_nd),
)
