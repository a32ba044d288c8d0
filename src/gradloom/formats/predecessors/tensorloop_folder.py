"""Finds what each file in a tensorloop folder holds. They are bare floats, named by the user."""

import itertools
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gradloom.errors import DataError, GradloomError, printable
from gradloom.formats.untrusted import require_within

MOST_ENTRIES = 1_000

# For each major version, the file in a block's folder for each of the block's parameters.
BLOCK_FILES = {
    1: {
        "query.weight": "query.bin",
        "query.bias": "queryBias.bin",
        "key.weight": "key.bin",
        "key.bias": "keyBias.bin",
        "value.weight": "value.bin",
        "value.bias": "valueBias.bin",
        "up.weight": "ffnWeights.bin",
        "up.bias": "ffnBias.bin",
        "down.weight": "ffnWeights1.bin",
        "down.bias": "ffnBias1.bin",
    },
    2: {
        "query.weight": "SELF-W-1.bin",
        "query.bias": "SELF-B-1.bin",
        "key.weight": "SELF-W-2.bin",
        "key.bias": "SELF-B-2.bin",
        "value.weight": "SELF-W-3.bin",
        "value.bias": "SELF-B-3.bin",
        "up.weight": "FFN_weights1.bin",
        "up.bias": "FFN_bias1.bin",
        "down.weight": "FFN_weights2.bin",
        "down.bias": "FFN_bias2.bin",
    },
}
GAIN_FILES = {"attention_norm.weight": "LAYERNORM-1.bin", "mlp_norm.weight": "LAYERNORM-2.bin"}
_IN_BLOCKS = {name for files in (*BLOCK_FILES.values(), GAIN_FILES) for name in files.values()}

_NEEDED = ("tokens", "head_weight", "head_bias")
ROLES = (*_NEEDED, "positions", "blocks")
# What a name suggests; the first match counts. tensorloop's own guide swaps the head's two names.
_SUGGESTIONS = {
    "pos": ("positions",),
    "vec|emb|tok": ("tokens",),
    "weight|bias|head|linear|out": ("head_weight", "head_bias"),
}
_NAME_THEM = (
    "Name them, as in files={'tokens': 'a.bin', 'head_weight': 'b.bin', 'head_bias': 'c.bin', "
    "'positions': 'd.bin'}, or with --file tokens=a.bin and so on for gradloom convert."
)


class NeedsHintError(GradloomError):
    """The files leave something open, or contradict a hint. The message has its own remedy."""


class Tables(NamedTuple):
    tokens: Path
    head_weight: Path
    head_bias: Path
    positions: Path | None = None


class Folder:
    def __init__(self, path: Path, named: Mapping[str, str]) -> None:
        self._path, self._named = path, named
        entries = list(itertools.islice(path.iterdir(), MOST_ENTRIES + 1))
        require_within("the number of its entries", len(entries), MOST_ENTRIES)
        # macOS puts a hidden "._name" beside each file that it copies to a stick or an archive.
        self._entries = sorted(entry for entry in entries if not entry.name.startswith("."))

    def name_of(self, path: Path) -> str:
        return printable(os.path.relpath(path, self._path))

    def floats_in(self, path: Path) -> int:
        """Every file passes here before it is read."""
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self._path)):
            raise DataError(f"{self.name_of(path)} leads out of the folder")
        if not path.is_file():
            raise DataError(f"the file {self.name_of(path)} is missing")
        size = path.stat().st_size
        if size == 0 or size % 4:
            raise DataError(f"{self.name_of(path)} is cut short: it has {size:,} bytes")
        return size // 4

    def blocks(self) -> list[Path]:
        """Their folders, in the order of the numbers in their names."""
        if "blocks" in self._named:
            return [self._path / name.strip() for name in self._named["blocks"].split(",") if name]
        found = [
            entry
            for entry in self._entries
            if entry.is_dir() and (re.fullmatch(r"block\W?\d+", entry.name) or _is_block(entry))
        ]
        if _is_block(self._path):
            found.append(self._path)
        if len(found) < 2:
            return found
        parts = [re.fullmatch(r"(.*?)([0-9]+)(\D*)", entry.name) for entry in found]
        numbered = {int(part[2]): entry for part, entry in zip(parts, found, strict=True) if part}
        if len(numbered) < len(found) or len({(part[1], part[3]) for part in parts if part}) > 1:
            raise NeedsHintError(
                f"the names of its blocks, {self._names(found)}, do not say their order. Give it, "
                "as in files={'blocks': 'first,second'}, or --file blocks=first,second for "
                "gradloom convert."
            )
        in_order = [numbered[number] for number in sorted(numbered)]
        if max(numbered) - min(numbered) >= len(numbered):
            warnings.warn(
                f"The numbers of these tensorloop blocks have a gap: {self._names(in_order)}. If a "
                "block's folder was lost, the model's outputs are wrong. If not, list the blocks "
                "in files={'blocks': ...}, or with --file blocks=... for gradloom convert.",
                stacklevel=5,
            )
        return in_order

    def tables(self, width: int | None) -> Tables:
        """The one way to give the files their roles that fits their sizes and their names."""
        known = {
            role: self._path / self._named[role] for role in Tables._fields if role in self._named
        }
        others = [
            entry
            for entry in self._entries
            if entry.suffix.lower() == ".bin" and not entry.is_dir()
            if entry.name not in _IN_BLOCKS and entry not in known.values()
        ]
        if not (known or others):
            raise NeedsHintError(
                "it has no .bin files. Give the path of a model file, or of the folder in which "
                "tensorloop saved its token table."
            )
        roles = [role for role in Tables._fields if role not in known]
        if set(_NEEDED) <= set(known):  # then the rest may be strays
            others = [entry for entry in others if _suggested_roles(entry) == ("positions",)]
            others *= len(roles)
        every_file = [*known.values(), *others]
        floats = {path: self.floats_in(path) for path in every_file}
        listing = printable(", ".join(f"{self.name_of(p)} ({n:,})" for p, n in floats.items()))
        if len(others) < len(set(_NEEDED) - set(known)):
            raise DataError(f"it needs a token table, a head and its bias, but has only {listing}")
        if len(others) > len(roles):
            raise NeedsHintError(f"it has more files than tables: {listing}. {_NAME_THEM}")
        ways = (
            Tables(**known, **dict(zip(roles, order, strict=False)))
            for order in itertools.permutations(others)
        )
        fitting = [way for way in ways if _fits(way, floats, width)]
        if not fitting:
            raise DataError(
                f"a file is cut short or missing, since the numbers of floats in {listing} fit no "
                "token table, head and bias" + (f" of width {width}" if width else "")
            )
        agreeing = [way for way in fitting if _agrees(way, others)]
        if len(agreeing) != 1:
            raise NeedsHintError(f"the names do not say which is which of {listing}. {_NAME_THEM}")
        return agreeing[0]

    def _names(self, paths: list[Path]) -> str:
        return printable(", ".join(map(self.name_of, paths)))


def major_version(block: Path) -> int | None:
    """The version that has the most of its files in this folder, if either has any."""
    counts = {
        major: sum(os.path.lexists(block / name) for name in files.values())
        for major, files in BLOCK_FILES.items()
    }
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def _is_block(folder: Path) -> bool:
    return major_version(folder) is not None


def _suggested_roles(path: Path) -> tuple[str, ...]:
    matching = (
        roles for words, roles in _SUGGESTIONS.items() if re.search(words, path.stem.lower())
    )
    return next(matching, Tables._fields)


def _agrees(way: Tables, guessed: list[Path]) -> bool:
    return all(
        role in _suggested_roles(path) for role, path in way._asdict().items() if path in guessed
    )


def _fits(way: Tables, floats: Mapping[Path, int], width: int | None) -> bool:
    found_width, rest = divmod(floats[way.tokens], floats[way.head_bias])
    if rest or floats[way.head_weight] != floats[way.tokens] or width not in (None, found_width):
        return False
    return way.positions is None or floats[way.positions] % found_width == 0
