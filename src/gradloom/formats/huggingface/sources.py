"""Where a published model's files come from: a folder, or the hub through its cache."""

import os
import re
import reprlib
import warnings
from http import HTTPStatus
from pathlib import Path
from typing import Any

from gradloom.errors import DataError
from gradloom.formats.pretrained import DownloadError
from gradloom.formats.untrusted import parse_json, require_within

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
MOST_TEXT_BYTES = 100_000_000

_WORD = r"[A-Za-z0-9][\w.-]{0,95}"
# A revision is a branch, a tag or a commit. A pull request's is refs/pr/NUMBER.
_HUB_NAME = re.compile(rf"{_WORD}/{_WORD}(@{_WORD}(/{_WORD}){{0,3}})?", re.ASCII)
_FILE_NAME = re.compile(r"\w[\w.+ -]{0,200}", re.ASCII)
_FILE_ENDINGS = (
    ".safetensors",
    ".onnx",
    ".gguf",
    ".nrx",
    ".bin",
    ".model",
    ".checkpoint",
    ".json",
    ".txt",
)
# Without the hub, a file that the cache lacks may not exist, or may never have been downloaded.
# A model loads without those that many models lack, and without one whose other form is cached.
_OFTEN_ABSENT = (
    "generation_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_OTHER_FORMS = {"tokenizer.json": "vocab.json", "model.safetensors": "model.safetensors.index.json"}


def is_hub_name(path: str | os.PathLike[str]) -> bool:
    """OWNER/NAME[@REVISION]. What looks like a mistyped path is not sent to the network."""
    name = Path(path).as_posix()
    is_like_file = name.lower().endswith(_FILE_ENDINGS) or os.path.exists(name.partition("/")[0])
    return _HUB_NAME.fullmatch(name) is not None and not is_like_file


def is_published(path: str | os.PathLike[str]) -> bool:
    has_config = any(os.path.isfile(Path(path, name)) for name in (CONFIG, ADAPTER_CONFIG))
    return has_config or is_hub_name(path)


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, name: object) -> Path | None:
        """The file of this name, which may come from another file."""
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise DataError(f"it names the file {reprlib.repr(name)}, which is outside its folder")
        return self._find(name)

    def _find(self, name: str) -> Path | None:
        return self._path / name if os.path.isfile(self._path / name) else None

    def read(self, name: str) -> bytes | None:
        if (path := self.find(name)) is None:
            return None
        require_within(f"the size of its {name}", path.stat().st_size, MOST_TEXT_BYTES)
        return path.read_bytes()

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        data = self.read(name)
        fields = {} if data is None else parse_json(data, f"its {name}")
        if not isinstance(fields, dict):
            raise DataError(f"its {name} is not a JSON object")
        return fields


def _is_not_found(error: BaseException | None) -> bool:
    """A mirror answers with a bare 404, which the client reports as a failed connection."""
    return getattr(getattr(error, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND


class Hub(Folder):
    """Files are downloaded as they are asked for, so a refused model costs only its config."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._repository, _, revision = name.partition("@")
        self._revision = revision or None
        self._has_downloaded = False
        self._assumed_absent: list[str] = []  # because the hub could not be asked
        config = self._find(CONFIG)
        if config is None:
            raise DataError(f"it has no {CONFIG}")
        self._revision = config.parent.name  # so that all the files are of one commit

    def _cached(self, name: str) -> object:
        """The file's path, or None if the cache does not know. Anything else says it is absent."""
        import huggingface_hub

        return huggingface_hub.try_to_load_from_cache(
            self._repository, name, revision=self._revision
        )

    def _find(self, name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            # The cache comes first, so that a later run never waits for the network.
            if (known := self._cached(name)) is not None:
                return Path(known) if isinstance(known, str) else None
            path = huggingface_hub.hf_hub_download(self._repository, name, revision=self._revision)
        except Exception as error:  # which kinds depends on the client's version
            is_offline = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not is_offline:
                return None
            if name != CONFIG and _is_not_found(error.__cause__):
                return None
            if is_offline and not (self._has_downloaded or _is_not_found(error.__cause__)):
                self._do_without(name, error)
                return None
            raise DownloadError(
                f"{self._name} is no file or folder, and the Hugging Face hub does not give its "
                f"{name} ({type(error).__name__}). Check the name and the connection, and that "
                "HF_HUB_OFFLINE is not set. A gated model needs `hf auth login`."
            ) from error
        self._has_downloaded = True
        return Path(path)

    def _do_without(self, name: str, cause: Exception) -> None:
        """Another program may have filled the cache, and not have noted which files are absent."""
        has_other_form = name in _OTHER_FORMS and isinstance(self._cached(_OTHER_FORMS[name]), str)
        if not (has_other_form or name in _OFTEN_ABSENT):
            raise DownloadError(
                f"{self._name} is no file or folder, the Hugging Face hub cannot be reached, and "
                f"its cache here has no {name} of that model. Check the connection, and that "
                "HF_HUB_OFFLINE is not set. A model that has been loaded once needs no network."
            ) from cause
        if not name.endswith(".safetensors"):  # shards hold the same weights
            self._assumed_absent.append(name)

    def warn_of_assumptions(self) -> None:
        if self._assumed_absent:
            warnings.warn(
                f"The Hugging Face hub cannot be reached, so {self._name} is taken to have no "
                f"{' and no '.join(dict.fromkeys(self._assumed_absent))}. If it has, its tokens or "
                "its chats may differ. Loading it once with a connection settles that.",
                stacklevel=1,
            )
