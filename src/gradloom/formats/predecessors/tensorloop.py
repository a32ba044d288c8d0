"""A tensorloop folder as a language model."""

import math
import os
import re
import reprlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradloom import nn
from gradloom.errors import DataError
from gradloom.formats.predecessors.tensorloop_folder import (
    BLOCK_FILES,
    GAIN_FILES,
    ROLES,
    Folder,
    NeedsHintError,
    major_version,
)
from gradloom.formats.predecessors.tensorloop_model import DESIGNS, TensorloopTransformer
from gradloom.formats.predecessors.tensorloop_tokenizer import TensorloopTokenizer
from gradloom.formats.untrusted import MOST_BYTES, parse_json, require_within
from gradloom.nn import initial

MOST_VOCABULARY_BYTES = 2**24
_CONTEXT_WITHOUT_POSITIONS = 128


class Hints(NamedTuple):
    """What tensorloop's files do not record."""

    version: str | None = None
    vocabulary: Path | None = None
    files: Mapping[str, str] | None = None


def read(path: Path, hints: Hints) -> TensorloopTransformer:
    folder = Folder(path, _checked_names(hints.files))
    blocks = folder.blocks()
    version = _version(hints.version, blocks, has_model_names=(path / "vec.bin").exists())
    in_block = BLOCK_FILES[int(version[0])] | (GAIN_FILES if version == "2.1.78" else {})
    width = folder.floats_in(blocks[0] / in_block["query.bias"]) if blocks else None
    tables = folder.tables(width)
    vocab_size = folder.floats_in(tables.head_bias)
    width = folder.floats_in(tables.tokens) // vocab_size
    sources = {
        "token_embedding.weight": tables.tokens,
        "head.weight": tables.head_weight,
        "head.bias": tables.head_bias,
    }
    context = _CONTEXT_WITHOUT_POSITIONS
    if tables.positions is not None:
        sources["position_embedding.weight"] = tables.positions
        context = folder.floats_in(tables.positions) // width
    for number, block in enumerate(blocks):
        sources |= {f"blocks.{number}.{name}": block / file for name, file in in_block.items()}
    floats = {name: folder.floats_in(source) for name, source in sources.items()}
    require_within("the size of its files in bytes", 4 * sum(floats.values()), MOST_BYTES)
    with initial.shapes_only():
        model = TensorloopTransformer(
            vocab_size, context, len(blocks), width, version, tables.positions is not None
        )
    placeholders = dict(model.named_parameters())
    for name, source in sources.items():
        if floats[name] != (needed := math.prod(placeholders[name].shape)):
            raise DataError(
                f"{folder.name_of(source)} has {floats[name]:,} floats, but a model of width "
                f"{width} needs {needed:,} there"
            )
    if hints.vocabulary is not None:
        model.preprocessing = _tokenizer(hints.vocabulary, int(version[0]), vocab_size)
    modules = dict(model.named_modules())
    for name, placeholder in placeholders.items():
        owner, _, attribute = name.rpartition(".")
        if name in sources:
            values = np.fromfile(sources[name], "<f4", floats[name]).reshape(placeholder.shape)
        else:  # a norm that tensorloop did not save starts afresh, there as here
            values = np.full(placeholder.shape, attribute == "weight", np.float32)
        setattr(modules[owner], attribute, nn.Parameter(values))
    model.metadata = {"imported_from": f"tensorloop {version}"}
    return model


def _checked_names(files: Mapping[str, str] | None) -> dict[str, str]:
    if files is None:
        return {}
    if not isinstance(files, Mapping) or not all(
        role in ROLES and isinstance(name, str | os.PathLike) for role, name in files.items()
    ):
        raise NeedsHintError(
            f"files are named by their roles, but got {reprlib.repr(files)}. The roles are "
            f"{', '.join(ROLES)}."
        )
    return {role: os.fspath(name) for role, name in files.items()}


def _version(given: str | None, blocks: list[Path], has_model_names: bool) -> str:
    """A key of DESIGNS."""
    found = major_version(blocks[0]) if blocks else None
    has_gains = any((block / name).exists() for block in blocks for name in GAIN_FILES.values())
    if given is not None:
        version = _design_of(given)
        if found not in (None, int(version[0])) or (has_gains and version != "2.1.78"):
            raise NeedsHintError(
                f"its blocks have other files than {given} writes. Omit the version."
            )
        return version
    if (found or (2 if has_model_names else 1)) == 1:
        return "1.5"
    if has_gains or not blocks:
        return "2.1.78"
    warnings.warn(
        "These tensorloop blocks have no files of gains, and are taken for those of 2.1.68, "
        "without norms. If 2.1.69 to 2.1.77 wrote them, give that version.",
        stacklevel=5,
    )
    return "2.1.68"


def _design_of(release: object) -> str:
    """The latest design that is not later than `release`, within its major version."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")]

    if isinstance(release, str) and re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", release):
        for design in reversed(DESIGNS):
            if numbers(design)[0] == numbers(release)[0] and numbers(design) <= numbers(release):
                return design
    raise NeedsHintError(
        f"the version {reprlib.repr(release)} is not known. Give a release of 1.x from '1.4' on, "
        "or of 2.x from '2.1.68' on."
    )


def _tokenizer(path: Path, major: int, vocab_size: int) -> TensorloopTokenizer:
    remedy = "Give the vocabs.json that the model was trained with."
    try:
        if not path.is_file():
            raise DataError("there is no such file")
        require_within("its size in bytes", path.stat().st_size, MOST_VOCABULARY_BYTES)
        tokenizer = TensorloopTokenizer(parse_json(path.read_bytes(), "it"), major)
    except DataError as error:
        cause = str(error).rstrip(".")
        raise NeedsHintError(f"the vocabulary {path} cannot be read: {cause}. {remedy}") from None
    if tokenizer.vocab_size > vocab_size:
        raise NeedsHintError(
            f"the model has {vocab_size:,} tokens, but {path} has {tokenizer.vocab_size:,}. "
            + remedy
        )
    return tokenizer
