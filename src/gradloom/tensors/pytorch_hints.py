"""PyTorch's spellings that gradloom lacks. Each is an error that shows ours."""

import functools
from collections.abc import Callable, Mapping
from typing import NoReturn, ParamSpec, TypeVar

from gradloom.errors import DTypeError, UsageError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _spellings(advice: Mapping[str, str]) -> dict[str, str]:
    """A key may be several names, with spaces between them."""
    return {name: text for names, text in advice.items() for name in names.split()}


_KEYWORDS = {"dim": "axis", "dims": "axis", "keepdim": "keepdims"}

# These are both methods and functions in PyTorch.
_OF_EITHER = {
    "clone": "Tensors never change, so they need no copy; detach() gives a Parameter's value now.",
    "numel": "Use the tensor's size.",
    "permute": "Use transpose(), which takes all the axes in their new order.",
    "unsqueeze": "Use gl.expand_dims(tensor, axis), or index with None.",
    "clamp": "Use clip().",
    "gather": "Use gl.take_along_axis(tensor, indices, axis).",
    "index_add": "Use gl.scatter_add(tensor, indices, values, axis).",
    "scatter_reduce": "Use gl.put_along_axis(tensor, indices, values, axis, reduce=...).",
    "masked_fill": "Use gl.where(mask, value, tensor).",
    "pow": "Use the operator **.",
    "mm bmm dot": "Use the operator @.",
    "chunk": "Use gl.split(tensor, parts, axis).",
    "repeat_interleave": "Use gl.repeat(tensor, repeats, axis).",
    "relu sigmoid softmax log_softmax": "It is a function of gradloom.nn.functional.",
}

OF_TENSORS = _spellings(
    {
        **_OF_EITHER,
        "backward": "Gradients are values here: call optimizer.minimize(loss), or "
        "gl.grad(loss, tensors) for a list of them.",
        "grad": "Gradients are values, not fields: call gl.grad(loss, tensors).",
        "requires_grad": "gl.grad works on any float tensor; nn.Parameter makes one that trains.",
        "requires_grad_": "gl.grad works on any float tensor. Freeze a Parameter with "
        "parameter.requires_grad = False.",
        "data": "Use detach() for the value, and assign() to change a Parameter or Buffer.",
        "copy_ add_ mul_ fill_ zero_": "Use assign() to change a Parameter or Buffer.",
        "dim": "Use ndim.",
        "t": "Use T.",
        "values indices": "max() and min() give the values, and argmax() and argmin() the indices.",
        "view": "Use reshape().",
        "expand": "Use gl.broadcast_to(tensor, shape).",
        "repeat": "Use gl.tile for PyTorch's repeat, and gl.repeat for NumPy's.",
        **{
            name: f"It is a function: gl.{name}."
            for name in (
                "matmul",
                "split",
                "sort",
                "argsort",
                "topk",
                "median",
                "norm",
                "nonzero",
                "unique",
                "scatter",
                "scatter_add",
            )
        },
        "contiguous": "Leave it out: the compiler chooses layouts.",
        "to": "Use astype() for a type. Tensors follow gl.use_device() by themselves.",
        "cuda device": "Tensors follow gl.use_device() by themselves.",
        "cpu": "Use numpy() for a copy on the host.",
        "float double": "Use astype('float32'), which is the widest float.",
        "half": "Use astype('float16').",
        "bfloat16": "Use astype('bfloat16').",
        "type type_as": "Use astype().",
        "char": "Use astype('int8').",
        "long int": "Use astype('int32').",
    }
)

OF_MODULES = _spellings(
    {
        "zero_grad": "Leave it out: gradients are values here, and optimizer.minimize(loss) takes "
        "a whole step.",
        "to cuda cpu": "Leave it out: a model follows gl.use_device(name) by itself.",
        "half bfloat16": "Weights are float32. Pass precision= to gl.fit or gl.compile.",
        **{
            name: f"It is a function: gl.{name}(model, ...)."
            for name in ("fit", "evaluate", "predict", "generate", "save", "summary")
        },
        "register_buffer": "Write self.name = nn.Buffer(array).",
        "register_parameter": "Write self.name = nn.Parameter(array).",
        "register_forward_hook": "Wrap the layer in a module of your own.",
        "add_module": "Set an attribute, or append() to a Sequential or ModuleList.",
    }
)

# By the name of our package.
_OF_PACKAGES = {
    "gradloom": _spellings(
        {
            **_OF_EITHER,
            "cat concat": "Use gl.concatenate.",
            "array asarray as_tensor from_numpy": "Use gl.tensor.",
            "rand": "Use gl.random.uniform(size=shape).",
            "randn": "Use gl.random.normal(size=shape).",
            "randint randperm bernoulli multinomial": "See gl.random: integers, permutation, "
            "bernoulli and categorical.",
            "linalg": "Use gl.norm, gl.einsum, gl.trace and the operator @.",
            "manual_seed": "Use gl.seed.",
            "float32 float16 bfloat16 half int32 int8 uint8 bool": "Types are NumPy's, or their "
            "names, such as 'float32' and 'bfloat16'.",
            "cuda device": "Use gl.use_device(name), once. gl.devices() lists the names.",
            "autograd": "Use gl.grad, and gl.custom_gradient for a rule of your own.",
            "autocast": "Pass precision='bf16' to gl.fit or gl.compile.",
            "flatten": "Use reshape(), or nn.Flatten().",
            "utils": "gl.fit makes batches of arrays by itself, and also takes a DataLoader.",
            "inference_mode": "Use gl.no_grad.",
        }
    ),
    "gradloom.nn": _spellings(
        {
            "ModuleDict ParameterDict ParameterList": "Use a plain dict or list.",
            "Dense": "Use nn.Linear(in_features, out_features).",
            "Transformer": "Use an nn.TransformerEncoder and an nn.TransformerDecoder.",
            "utils": "To clip gradients, pass max_grad_norm= to the optimizer.",
        }
    ),
    "gradloom.nn.functional": {
        "pad": "Use gl.pad, which takes a pair for each axis, the first axis first.",
    },
}


class ForeignHabit(UsageError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers no."""


def refuse_in_package(package: str, name: str) -> NoReturn:
    """The end of a package's `__getattr__`."""
    message = f"module {package!r} has no attribute {name!r}"
    if advice := _OF_PACKAGES[package].get(name):
        raise ForeignHabit(f"{message}. {advice}")
    raise AttributeError(message)


def numpy_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that takes `axis=`: it explains itself when it is given `dim=`."""

    @functools.wraps(function)
    def run_checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not _KEYWORDS.keys().isdisjoint(keywords):
            pairs = (f"{_KEYWORDS[name]}= for {name}=" for name in keywords if name in _KEYWORDS)
            raise DTypeError(
                f"{function.__name__} has NumPy's keywords. Write {' and '.join(pairs)}."
            )
        return function(*arguments, **keywords)

    return run_checked
