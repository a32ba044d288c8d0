"""Opens an ONNX file as a model, with whatever our exporter stored beside the graph."""

import importlib.util
import re
from pathlib import Path

from gradloom.data.preprocessing import preprocessing_from_config
from gradloom.errors import DataError, GradloomError, UsageError
from gradloom.formats.untrusted import MOST_BYTES, parse_json, require_shallow, require_within
from gradloom.frontends.onnx.elements import UnsupportedError
from gradloom.frontends.onnx.endings import with_softmax_apart
from gradloom.nn.module import Module

# The IR version comes first, and then one of the model's other fields.
_START = re.compile(rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]")


def is_onnx(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    is_safetensors = start[4:] == b"\0\0\0\0{"
    return not is_safetensors and (path.suffix.lower() == ".onnx" or bool(_START.match(start)))


def read_onnx(path: Path) -> Module:
    if importlib.util.find_spec("onnx") is None:
        raise UsageError(f"Reading {path} needs the onnx package: pip install onnx.")
    from gradloom.frontends.onnx.reading import read_file  # imports onnx, which is optional

    try:
        require_within("its size in bytes", path.stat().st_size, MOST_BYTES)
        found = read_file(path)
        stored = found.properties if found.producer == "gradloom" else {}
        config, metadata = (
            parse_json(stored.get(key, "null"), f"its {key}")
            for key in ("preprocessing", "metadata")
        )
        require_shallow(metadata)
        preprocessing = None if config is None else preprocessing_from_config(config)
    except UnsupportedError as error:
        raise DataError(
            f"Cannot load {path}: {error}, which gradloom lacks. Export the model without that, or "
            "bring it from PyTorch with gl.import_torch."
        ) from None
    except GradloomError as error:
        raise DataError(
            f"Cannot load {path}: {str(error).rstrip('.')}. Copy it again with any data files "
            "beside it, or export it again."
        ) from None
    # Preprocessing makes probabilities of logits, unless it sees that a softmax has already.
    model = found.model if preprocessing is None else with_softmax_apart(found.model)
    model.preprocessing = preprocessing
    model.metadata = metadata if found.labels is None else {"labels": found.labels}
    return model
