"""The texts of a file, of several files, or of a folder of documents."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeGuard

from gradloom.data.decoding import decode, read_bytes
from gradloom.data.text.chat_records import EXAMPLE
from gradloom.data.text.json_sniffing import is_json
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.errors import DataError, UsageError

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")  # of the files that a folder is read for

_NAMES_SHOWN = 3
# Byte order marks and blanks, in any of the encodings.
_BLANK_BYTES = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"


class Documents(NamedTuple):
    texts: list[str]
    name: str  # of them all, for messages
    remarks: list[str]  # on what was read and what was left out

    def joined(self, tokenizer: object = None) -> str:
        """A published model has learnt that its end token lies between documents."""
        if len(self.texts) == 1:
            return self.texts[0]
        named = tokenizer.special_tokens if isinstance(tokenizer, PretrainedTokenizer) else {}
        return named.get("eos_token", "\n\n").join(text.strip("\n") for text in self.texts)


def are_paths(source: object) -> TypeGuard[Paths]:
    items = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(item, str | os.PathLike) for item in items)


def as_paths(source: Paths) -> list[Path]:
    if not are_paths(source):
        raise UsageError(f"Expected a path or a list of paths, but got {type(source).__name__}.")
    return [Path(source)] if isinstance(source, str | os.PathLike) else [*map(Path, source)]


def name_of(paths: Sequence[Path]) -> str:
    return str(paths[0]) if len(paths) == 1 else f"{paths[0]} with {len(paths) - 1:,} more"


def has_documents(folder: Path) -> bool:
    return any(map(_is_document, _files_in(folder)))


def read_documents(source: Paths) -> Documents:
    """Files are read in the order given, and a folder's in the order of their names."""
    paths = as_paths(source)
    if len(paths) == 1 and not paths[0].is_dir():
        return Documents([_prose(paths[0], read_bytes(paths[0]))], str(paths[0]), [])
    files: dict[str, Path] = {}  # by where links lead, so that no file is read twice
    others: list[Path] = []
    for path in paths:
        is_folder = path.is_dir()
        for file in _files_in(path) if is_folder else [path]:
            if is_folder and not _is_document(file):
                others.append(file)
            else:
                files.setdefault(os.path.realpath(file), file)
    texts, empty = [], []
    for file in files.values():
        if (raw := read_bytes(file)).strip(_BLANK_BYTES):
            texts.append(_prose(file, raw))
        else:
            empty.append(file)
    if not texts:
        raise DataError(
            f"{name_of(paths)} has no text. A folder is read for files that end in "
            f"{', '.join(SUFFIXES)}: export other documents to one of those, or name the files."
        )
    remarks = [f"Documents read: {len(texts):,}."]
    for reason, left_out in ("of other kinds", others), ("that are empty", empty):
        if left_out:
            names = [file.name for file in left_out[:_NAMES_SHOWN]]
            shown = ", ".join(names + ["..."] * (len(left_out) > _NAMES_SHOWN))
            remarks.append(f"Files {reason}, left out: {len(left_out):,} ({shown}).")
    return Documents(texts, name_of(paths), remarks)


def _prose(path: Path, raw: bytes) -> str:
    content = decode(path, raw)
    if is_json(path, content):
        raise DataError(
            f"{path} is JSON, and as plain text it would teach a model brackets and field names. "
            f"Write the texts themselves into a .txt file, or give chats, one a line: {EXAMPLE}"
        )
    return content


def _is_document(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES and file.is_file()


def _files_in(folder: Path) -> Iterator[Path]:
    """Without what is hidden, and without following links to folders, which may form a circle."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(x for x in folders if not x.startswith(".") and x != "__MACOSX")
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
