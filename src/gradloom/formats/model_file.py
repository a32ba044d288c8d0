"""`gl.save` and `gl.load`: a model as one safetensors file. Loading runs no code from it."""

import os
import reprlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, overload

import safetensors
import safetensors.numpy

from gradloom.data.preprocessing import Preprocessing, preprocessing_from_config
from gradloom.dtypes import Array
from gradloom.errors import DataError, DTypeError, ShapeError, UsageError
from gradloom.formats import architecture
from gradloom.formats.atomic import replacing
from gradloom.formats.header import METADATA_KEY, Header, NewerFormatError, parse_header
from gradloom.nn.loading import UnmatchedKeys, describe_unmatched, some_names
from gradloom.nn.module import Module, named_states, walk
from gradloom.tensors.state import Parameter, State

PathLike: TypeAlias = str | os.PathLike[str]
Model = TypeVar("Model", bound=Module)

_STORED_TYPES = {"F32": "float32", "I32": "int32", "U8": "uint8", "BOOL": "bool"}


def save(model: Module, path: PathLike, preprocessing: Preprocessing | None = None) -> None:
    """Write the weights, the architecture and the preprocessing (by default the model's own).

    An earlier file at `path` is replaced only once the new one is complete.
    """
    if not isinstance(model, Module):
        raise DTypeError(
            f"gl.save takes an nn.Module and then a path, but got {type(model).__name__} first. "
            "Pass the model itself, not its state_dict() or a compiled function."
        )
    target = _as_path(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise DataError(f"Cannot write {target}: it is a folder or a device. Name a file.")
    stored: dict[str, State] = {}
    ties: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, state in named_states(model).items():
        first_name = first_names.setdefault(id(state), name)
        if first_name == name:
            stored[name] = state
        else:
            ties[name] = first_name
    frozen = [
        name for name, x in stored.items() if isinstance(x, Parameter) and not x.requires_grad
    ]
    config = _config_of(model.preprocessing if preprocessing is None else preprocessing)
    metadata = {METADATA_KEY: Header(architecture.describe(model), ties, frozen, config).to_text()}
    arrays = {name: state.numpy() for name, state in stored.items()}
    try:
        with replacing(target) as temporary:
            safetensors.numpy.save_file(arrays, temporary, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(
            f"Cannot write {target}: {getattr(error, 'strerror', None) or error}. Check that its "
            "folder exists, can be written and has room. An earlier file there is unchanged."
        ) from None


def _config_of(preprocessing: object) -> dict[str, Any] | None:
    if preprocessing is None:
        return None
    if isinstance(preprocessing, Preprocessing):
        config = preprocessing.to_config()
        try:
            # A user's subclass would be written without complaint, and never come back as itself.
            if type(preprocessing_from_config(config)) is type(preprocessing):
                return config
        except DataError:
            pass
    raise DTypeError(
        f"A model file holds only the preprocessing of gl.data, such as a CharacterTokenizer, but "
        f"got {type(preprocessing).__name__}. Set model.preprocessing to one of those, or to None."
    )


@overload
def load(path: PathLike, into: None = None) -> Module: ...
@overload
def load(path: PathLike, into: Model) -> Model: ...
def load(path: PathLike, into: Module | None = None) -> Module:
    """The model in a file, in eval mode. A class of your own needs `into`, built by you."""
    source = _as_path(path)
    if into is not None and not isinstance(into, Module):
        raise DTypeError(
            f"into= takes a model that is already built, such as into=Net(), but got {into!r}."
        )
    with _opened(source) as file:
        header = _read_header(source, file)
        config = header.preprocessing
        preprocessing = None if config is None else preprocessing_from_config(config)
        model = _build(source, file, header) if into is None else _fill(source, file, header, into)
    if preprocessing is not None:
        model.preprocessing = preprocessing
    states = named_states(model)
    frozen = set(header.frozen)
    for name, state in states.items():
        if isinstance(state, Parameter) and header.ties.get(name, name) in frozen:
            state.requires_grad = False
    model.eval()
    return model


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"A model file's path is a string or a Path, not {type(path).__name__}.")
    return Path(path)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        raise DataError(f"{path} {problem}. Give the path of a file that gl.save wrote.")
    try:
        with path.open("rb") as plain:
            start = plain.read(9)
        # A safetensors file starts with eight bytes of length, and then a JSON object.
        if start[8:] != b"{":
            raise DataError(
                f"{path} is not a model file: it is {'not safetensors' if start else 'empty'}. "
                "Give the path of a file that gl.save wrote."
            )
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except OSError as error:
        raise DataError(
            f"Cannot read {path}: {error.strerror or error}. Check its permissions."
        ) from None
    except safetensors.SafetensorError as error:
        raise DataError(
            f"{path} is truncated or damaged ({error}). Copy or save it again."
        ) from None


def _unreadable(path: Path, cause: object) -> DataError:
    return DataError(
        f"Cannot load {path}: {cause}. Upgrade gradloom if a newer version wrote it; otherwise it "
        "is damaged, and must be saved again."
    )


def _read_header(path: Path, file: Any) -> Header:
    text = (file.metadata() or {}).get(METADATA_KEY)
    if text is None:
        raise DataError(
            f"{path} is a safetensors file, but gl.save did not write it. To use its weights, "
            "build the model and call model.load_state_dict(safetensors.numpy.load_file(path))."
        )
    names = set(file.keys())
    try:
        header = parse_header(text, names)
    except NewerFormatError as error:
        raise DataError(f"{path} {error}. Upgrade gradloom.") from None
    except DataError as error:
        raise _unreadable(path, error) from None
    for name in names:
        if (stored_type := file.get_slice(name).get_dtype()) not in _STORED_TYPES:
            raise _unreadable(path, f"the tensor {reprlib.repr(name)} has the type {stored_type}")
    return header


def _stored_names(file: Any, header: Header) -> dict[str, str]:
    """For each name that the file has a value for, the name of the tensor that holds it."""
    return {name: name for name in file.keys()} | header.ties  # noqa: SIM118 (it is no dict)


def _mismatch(states: dict[str, State], file: Any, header: Header) -> str | None:
    """How the file's tensors fail to fit `states`, judged without reading any of them."""
    stored_names = _stored_names(file, header)
    unmatched = UnmatchedKeys(
        [name for name in states if name not in stored_names],
        [name for name in stored_names if name not in states],
    )
    if any(unmatched):
        return describe_unmatched(unmatched)
    for name, state in states.items():
        tensor = file.get_slice(stored_names[name])
        shape, dtype = tuple(tensor.get_shape()), _STORED_TYPES[tensor.get_dtype()]
        if (shape, dtype) != (state.shape, state.dtype.name):
            return (
                f"{name!r} is {state.dtype} of shape {state.shape} in the model, but {dtype} of "
                f"shape {shape} in the file"
            )
    return None


def _build(path: Path, file: Any, header: Header) -> Module:
    if "custom" in header.architecture:
        reason = "".join(filter(str.isprintable, str(header.architecture["custom"])[:300]))
        raise UsageError(
            f"{path} holds the weights of a model with {reason}. A file holds no code, so build "
            "the model as before and call gl.load(path, into=model)."
        )
    try:
        model = architecture.build(header.architecture)
    except DataError as error:
        raise _unreadable(path, error) from None
    placeholders = named_states(model)
    if mismatch := _mismatch(placeholders, file, header):
        raise _unreadable(path, mismatch)
    # The file's ties decide which layers share a parameter, whatever their constructors did.
    modules = {name: member for name, member in walk(model) if isinstance(member, Module)}
    states: dict[str, State] = {}
    for name, stored_name in _stored_names(file, header).items():
        kind = type(placeholders[name])  # Parameter or Buffer
        if stored_name not in states:
            states[stored_name] = kind(file.get_tensor(stored_name))
        elif type(states[stored_name]) is not kind:
            raise _unreadable(path, f"it ties a parameter and a buffer, at {name!r}")
        owner, _, attribute = name.rpartition(".")
        setattr(modules[owner], attribute, states[stored_name])
    return model


def _fill(path: Path, file: Any, header: Header, model: Module) -> Module:
    states = named_states(model)
    if mismatch := _mismatch(states, file, header):
        raise ShapeError(
            f"{path} does not fit this {type(model).__name__}: {mismatch}. Build the model as it "
            "was when it was saved."
        )
    if apart := [name for name, first in header.ties.items() if states[name] is not states[first]]:
        warnings.warn(
            f"In {path}, {some_names(apart)} shared a tensor with another name, but not in this "
            f"{type(model).__name__}, so training will move them apart. Tie them before loading.",
            stacklevel=3,
        )
    stored_names = _stored_names(file, header)
    arrays: dict[str, Array] = {name: file.get_tensor(name) for name in set(stored_names.values())}
    model.load_state_dict({name: arrays[stored] for name, stored in stored_names.items()})
    return model
