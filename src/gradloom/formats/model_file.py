"""Our own format: a model as one safetensors file. Reading it runs no code from it."""

import json
import os
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from gradloom.data.preprocessing import Preprocessing, preprocessing_from_config
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, DTypeError, ShapeError, UsageError, printable
from gradloom.formats import architecture, checksum, trained_inputs
from gradloom.formats.header import METADATA_KEY, Header, NewerFormatError, parse_header
from gradloom.formats.paths import PathLike, as_path
from gradloom.formats.tensor_file import TYPES, tensors_in, write_arrays
from gradloom.formats.untrusted import require_shallow, require_within
from gradloom.nn import initial
from gradloom.nn.loading import EarlierForm, UnmatchedKeys, describe_unmatched, some_names
from gradloom.nn.module import Module, earlier_forms, named_states, walk
from gradloom.outputs import Kind, writing
from gradloom.outputs.kinds import begins_with
from gradloom.tensors.state import Parameter, State

MOST_TENSORS = 100_000
# The start of the names of the preprocessing's arrays. No name in a model starts with a dot.
_OF_PREPROCESSING = ".preprocessing."


class CustomModelError(UsageError):
    """The file is sound, but only its owner's code can build the model."""

    reason: str
    shapes: dict[str, Shape]


def save(
    model: Module,
    path: PathLike,
    preprocessing: Preprocessing | None = None,
    *,
    force: bool = False,
) -> None:
    """Write the weights, the architecture and the preprocessing (by default the model's own).

    An earlier model file at `path` is replaced once the new one is complete. Any other file is
    replaced only with `force`.
    """
    if not isinstance(model, Module):
        raise DTypeError(
            f"gl.save takes an nn.Module and then a path, but got {type(model).__name__} first. "
            "Pass the model itself, not its state_dict() or a compiled function."
        )
    target = as_path(path)
    stored: dict[str, State] = {}
    ties: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, state in named_states(model).items():
        first_name = first_names.setdefault(id(state), name)
        if first_name == name:
            stored[name] = state
        else:
            ties[name] = first_name
    if len(stored) > MOST_TENSORS:
        raise DataError(
            f"A model file holds {MOST_TENSORS:,} tensors, but this model has {len(stored):,}. "
            "Stack small parameters into larger ones."
        )
    frozen = [
        name for name, x in stored.items() if isinstance(x, Parameter) and not x.requires_grad
    ]
    preprocessing = model.preprocessing if preprocessing is None else preprocessing
    config = stored_preprocessing(preprocessing)
    frozen_statistics = tuple(
        name for name, norm in _batch_norms(model).items() if norm.statistics_frozen
    )
    header = Header(
        architecture.describe(model),
        ties,
        frozen,
        config,
        frozen_statistics,
        stored_metadata(model),
        inputs=trained_inputs.to_json(trained_inputs.trained_inputs(model)),
        checksum=checksum.BLANK,
    )
    text = header.to_text()
    arrays = {name: state.numpy() for name, state in stored.items()}
    if preprocessing is not None:
        arrays |= {_OF_PREPROCESSING + name: x for name, x in preprocessing.arrays.items()}
    with writing(target, MODEL_FILE, force=force) as temporary:
        write_arrays(temporary, arrays, {METADATA_KEY: checksum.with_checksum(text, arrays)})


def _batch_norms(model: Module) -> dict[str, Any]:
    """Ours, and those of an imported model."""
    parts = model.named_modules()
    return {name: part for name, part in parts if hasattr(type(part), "statistics_frozen")}


def stored_metadata(model: object) -> Any:
    """`model.metadata` as it will be read again. Notes are no reason to lose a trained model."""
    try:
        metadata = json.loads(json.dumps(getattr(model, "metadata", None)))
        require_shallow(metadata)
    except (TypeError, ValueError, RecursionError) as error:
        warnings.warn(
            f"model.metadata is left out of the file: {error}. Use JSON values only.",
            stacklevel=3,
        )
        return None
    return metadata


def stored_preprocessing(preprocessing: object) -> dict[str, Any] | None:
    if preprocessing is None:
        return None
    if isinstance(preprocessing, Preprocessing):
        config = preprocessing.to_config()
        try:
            # A user's subclass would be written without complaint, and never come back as itself.
            if type(preprocessing_from_config(config, preprocessing.arrays)) is type(preprocessing):
                return config
        except DataError:
            pass
    raise DTypeError(
        f"A model file holds only the preprocessing of gl.data, such as a CharacterTokenizer, but "
        f"got {type(preprocessing).__name__}. Set model.preprocessing to one of those, or to None."
    )


def read_model(source: Path, into: Module | None) -> Module:
    with _opened(source) as file:
        header = _read_header(source, file)
        preprocessing, digests = _read_preprocessing(source, header)
        if into is None:
            model = _build(source, file, header, digests)
        else:
            model = _fill(source, file, header, into)
    if preprocessing is not None:
        model.preprocessing = preprocessing
    if inputs := trained_inputs.from_json(header.inputs):
        trained_inputs.set_trained_inputs(model, inputs)
    if header.metadata is not None:
        model.metadata = header.metadata
    frozen, frozen_statistics = set(header.frozen), set(header.frozen_statistics)
    for name, state in named_states(model).items():
        if isinstance(state, Parameter) and header.ties.get(name, name) in frozen:
            state.requires_grad = False
    for name, norm in _batch_norms(model).items():
        if name in frozen_statistics:
            norm.statistics_frozen = True
    return model


def _read_preprocessing(
    path: Path, header: Header
) -> tuple[Preprocessing | None, dict[str, bytes]]:
    """With the digests of its arrays, by their names in the file."""
    arrays: dict[str, Array] = {
        name.removeprefix(_OF_PREPROCESSING): stored.read()
        for name, stored in tensors_in(path).items()
        if name.startswith(_OF_PREPROCESSING)
    }
    config = header.preprocessing
    preprocessing = None if config is None else preprocessing_from_config(config, arrays)
    if spare := arrays.keys() - (preprocessing.arrays if preprocessing else {}).keys():
        raise _unreadable(path, f"its preprocessing has no use for {reprlib.repr(min(spare))}")
    digests = {_OF_PREPROCESSING + name: checksum.tensor_digest(x) for name, x in arrays.items()}
    return preprocessing, digests


def _require_checksum(path: Path, file: Any, header: Header, digests: Mapping[str, bytes]) -> None:
    """Files of the first release have no checksum."""
    text = file.metadata()[METADATA_KEY]
    if header.checksum is not None and not checksum.matches(text, header.checksum, digests):
        raise DataError(
            f"{path} is damaged, or another program has changed it: its contents do not match its "
            "checksum. Copy it again from where it came from, or save the model again."
        )


def _is_unchanged(path: Path) -> bool:
    """Whether `save` wrote this file. A program that edits one copies its metadata along."""
    # The library writes the metadata first, after eight bytes of length.
    if not begins_with(path, f'{{"__metadata__":{{"{METADATA_KEY}":'.encode(), offset=8):
        return False
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = _read_header(path, file)
            if header.checksum is not None:
                stored = tensors_in(path).items()
                digests = {name: checksum.tensor_digest(x.read()) for name, x in stored}
                _require_checksum(path, file, header, digests)
            return len(file.metadata()) == 1
    except safetensors.SafetensorError:
        return True  # It was cut short, and no program can open it.
    except DataError:
        return False


MODEL_FILE = Kind(name="model file", is_intact=_is_unchanged)

_ADVICE_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth"), " PyTorch's weights come in through gl.from_torch."),
    ".gguf": " For a language model, give its hub name or its Hugging Face folder.",
}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        hub = "" if path.suffix else ", or a hub name with its owner, as in openai-community/gpt2"
        raise DataError(f"{path} {problem}. Give the path of a file that gl.save wrote{hub}.")
    try:
        with path.open("rb") as plain:
            start = plain.read(9)
        # A safetensors file starts with eight bytes of length, and then a JSON object.
        if start[8:] != b"{":
            raise DataError(
                f"{path} is not a model file: it is {'not safetensors' if start else 'empty'}. "
                "Give a file that gl.save, neurex or intricate wrote, or a tensorloop folder."
                + _ADVICE_BY_SUFFIX.get(path.suffix.lower(), "")
            )
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise DataError(
            f"{path} is truncated or damaged ({printable(error)}). Copy or save it again."
        ) from None


def _unreadable(path: Path, cause: object) -> DataError:
    return DataError(
        f"Cannot load {path}: {cause}. Upgrade gradloom if a newer version wrote it; otherwise it "
        "is damaged, and must be saved again."
    )


def _read_header(path: Path, file: Any) -> Header:
    metadata = file.metadata() or {}
    text = metadata.get(METADATA_KEY)
    if text is None and "gradloom.checkpoint" in metadata:
        raise DataError(
            f"{path} is a training checkpoint, not a model file. Resume it with "
            "fit(checkpoint=) or `gradloom train --resume`, or take its weights with "
            "gl.Checkpoint(path).load_weights(model)."
        )
    if text is None:
        raise DataError(
            f"{path} is a safetensors file, but gl.save did not write it. To use its weights, "
            "build the model and call model.load_state_dict(safetensors.numpy.load_file(path))."
        )
    names = set(file.keys())
    try:
        require_within("the number of its tensors", len(names), MOST_TENSORS)
        header = parse_header(text, names)
    except NewerFormatError as error:
        raise DataError(f"{path} {error}. Upgrade gradloom.") from None
    except DataError as error:
        raise _unreadable(path, error) from None
    for name in names:
        if (stored_type := file.get_slice(name).get_dtype()) not in TYPES:
            raise _unreadable(path, f"the tensor {reprlib.repr(name)} has the type {stored_type}")
    return header


def _stored_names(file: Any, header: Header) -> dict[str, str]:
    """For each name that the file has a value for, the name of the tensor that holds it."""
    names = file.keys()
    return {name: name for name in names if not name.startswith(_OF_PREPROCESSING)} | header.ties


class _Place(NamedTuple):
    """A parameter or buffer of the model, and the form in which the file must hold it."""

    name: str
    state: State
    form: EarlierForm | None  # None for today's


def _places(model: Module, file: Any, header: Header) -> dict[str, _Place]:
    """By their names in the file, which may be those of an earlier release."""
    stored_names, forms = _stored_names(file, header), earlier_forms(model)
    places = {}
    for name, state in named_states(model).items():
        form = forms[name] if name in forms and forms[name].name in stored_names else None
        places[name if form is None else form.name] = _Place(name, state, form)
    return places


def _mismatch(places: dict[str, _Place], file: Any, header: Header) -> str | None:
    """How the file's tensors fail to fit `places`, judged without reading any of them."""
    stored_names = _stored_names(file, header)
    unmatched = UnmatchedKeys(
        [name for name in places if name not in stored_names],
        [name for name in stored_names if name not in places],
    )
    if any(unmatched):
        return describe_unmatched(unmatched)
    for name, (_, state, form) in places.items():
        tensor, wanted = file.get_slice(stored_names[name]), form or state._node
        shape, dtype = tuple(tensor.get_shape()), TYPES[tensor.get_dtype()]
        if (shape, dtype) != (wanted.shape, wanted.dtype):
            return (
                f"{name!r} is {wanted.dtype} of shape {wanted.shape} in the model, but {dtype} of "
                f"shape {shape} in the file"
            )
    return None


def _build(path: Path, file: Any, header: Header, digests: dict[str, bytes]) -> Module:
    """`digests` has those of the preprocessing's arrays, and gets those of the model's."""
    if "custom" in header.architecture:
        reason = printable(header.architecture["custom"])
        custom = CustomModelError(
            f"{path} holds the weights of a model with {reason}. A file holds no code, so build "
            "the model as before and call gl.load(path, into=model)."
        )
        custom.reason = reason
        custom.shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        raise custom
    try:
        model = architecture.build(header.architecture)
    except DataError as error:
        raise _unreadable(path, error) from None
    places = _places(model, file, header)
    if mismatch := _mismatch(places, file, header):
        raise _unreadable(path, mismatch)
    # The file's ties decide which layers share a parameter, whatever their constructors did.
    modules = {name: member for name, member in walk(model) if isinstance(member, Module)}
    states: dict[str, State] = {}
    tensors = tensors_in(path)
    # The largest come first: reading one briefly takes twice its size.
    names = sorted(_stored_names(file, header).items(), key=lambda x: -places[x[0]].state.size)
    for name_in_file, stored_name in names:
        name, placeholder, form = places[name_in_file]
        kind = type(placeholder)  # Parameter or Buffer
        if stored_name not in states:
            array = tensors[stored_name].read()
            digests[stored_name] = checksum.tensor_digest(array)
            states[stored_name] = initial.holding(kind, form.upgrade(array) if form else array)
            del array
        elif type(states[stored_name]) is not kind:
            raise _unreadable(path, f"it ties a parameter and a buffer, at {name!r}")
        elif states[stored_name].shape != placeholder.shape:
            raise _unreadable(path, f"it ties tensors of different shapes, at {name!r}")
        owner, _, attribute = name.rpartition(".")
        setattr(modules[owner], attribute, states[stored_name])
    _require_checksum(path, file, header, digests)
    return model


def _fill(path: Path, file: Any, header: Header, model: Module) -> Module:
    places = _places(model, file, header)
    if mismatch := _mismatch(places, file, header):
        raise ShapeError(
            f"{path} does not fit this {type(model).__name__}: {mismatch}. Build the model as it "
            "was when it was saved."
        )
    states = {name: place.state for name, place in places.items()}
    if apart := [name for name, first in header.ties.items() if states[name] is not states[first]]:
        warnings.warn(
            f"In {path}, {some_names(apart)} shared a tensor with another name, but not in this "
            f"{type(model).__name__}, so training will move them apart. Tie them before loading.",
            stacklevel=4,
        )
    stored_names = _stored_names(file, header)
    arrays = {name: stored.read() for name, stored in tensors_in(path).items()}
    digests = {name: checksum.tensor_digest(array) for name, array in arrays.items()}
    _require_checksum(path, file, header, digests)
    model.load_state_dict({name: arrays[stored] for name, stored in stored_names.items()})
    return model
