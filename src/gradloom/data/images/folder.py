"""A folder of pictures as training data. Subfolders or a table give their answers."""

import hashlib
import math
import os
import reprlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.backends.host import free_host_memory
from gradloom.data.arrays.scaling import Scaling
from gradloom.data.dataset import Dataset
from gradloom.data.images.decoding import (
    describe_unreadable,
    read_and_measure,
    read_pictures,
    upright_sizes,
)
from gradloom.data.images.depth import Ranges, describe_ranges
from gradloom.data.images.examples import Pictures
from gradloom.data.images.files import ClassFolders, find_parts, find_pictures
from gradloom.data.images.listing import Listing, listed_pictures
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.data.splitting import held_out_fraction, shuffled, stratified_split
from gradloom.data.trained_examples import (
    UNKNOWN_EXAMPLES,
    TrainedExamples,
    all_learnt,
    example_keys,
)
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, UsageError

Size: TypeAlias = int | tuple[int, int] | None

# ImageNet's statistics, by the number of channels. Pretrained networks need them, and any other
# network is as well served by them as by the folder's own.
MEAN = {1: (0.449,), 3: (0.485, 0.456, 0.406)}
STD = {1: (0.226,), 3: (0.229, 0.224, 0.225)}

_DEFAULT_SIDE = 160  # half the work of ImageNet's usual 224
_LARGEST_SIDE = 4096
_SIZES_SAMPLED = 500
_CLASSES_SHOWN = 12


@dataclass(frozen=True)
class PictureDataset(Dataset):
    train: Pictures
    validation: Pictures
    preprocessing: ImagePreprocessing
    unreadable: dict[Path, str] = field(default_factory=dict)  # why each picture was skipped


class _Decoded(NamedTuple):
    pixels: Array
    classes: Array  # of strings: the name of each picture's subfolder
    files: Array  # of paths
    numbers: Array  # NaN for pictures that have a class

    def rows(self, positions: Array) -> "_Decoded":
        return _Decoded(*(column[positions] for column in self))

    def hashes(self) -> Array:
        return example_keys(first_channel(self.pixels))

    def originals(self) -> Array:
        """For each picture, the position of the first one that has the same pixels."""
        first: dict[bytes, int] = {}
        digests = _digests(self.pixels)
        return np.array([first.setdefault(digest, at) for at, digest in enumerate(digests)])


def images(
    folder: str | os.PathLike[str],
    *,
    labels: Any = None,
    target: str | None = None,
    task: str | None = None,
    size: Size = None,
    channels: int | None = None,
    flip: bool = True,
    shift: bool = True,
    limit: int | None = None,
    seed: int = 0,
    preprocessing: ImagePreprocessing | None = None,
) -> PictureDataset:
    """The pictures in a folder that has a subfolder for each class, decoded once.

    Instead of subfolders, `labels` may be a table of file names whose column `target` has each
    picture's class or number; `task` is as for `gl.data.table`.

    `size` is a side or (height, width), and `channels` is 1 for grey or 3 for colour. `flip` and
    `shift` change the pictures at random in each training step. `limit` is the most pictures to
    take from a class. With a trained model's `preprocessing`, the pictures get that model's shape
    and label numbers.
    """
    if labels is None and (target or task):
        raise UsageError("target and task are for a table of file names. Pass it as labels=.")
    dataset = read_folder(
        Path(folder),
        listing=None if labels is None else Listing(labels, target, task),
        size=size,
        channels=channels,
        flip=flip,
        shift=shift,
        limit=limit,
        seed=seed,
        preprocessing=preprocessing,
    )
    if dataset.unreadable:
        warnings.warn(describe_unreadable(dataset.unreadable.items()), stacklevel=2)
    return dataset


def read_folder(
    folder: Path,
    *,
    listing: Listing | None = None,
    size: Size = None,
    channels: int | None = None,
    flip: bool = True,
    shift: bool = True,
    limit: int | None = None,
    seed: int = 0,
    preprocessing: ImagePreprocessing | None = None,
    may_add_ranges: bool = False,
) -> PictureDataset:
    """`images`, for a caller that reports the unreadable pictures itself.

    With `may_add_ranges`, a model that has no range for deep pictures gets that of a new folder.
    """
    if limit is not None and (type(limit) is not int or limit < 1):
        raise UsageError(f"limit is a number of pictures from 1 up, or None, but got {limit!r}.")
    files = find_pictures(folder)
    parts, table_notes = _parts(folder, files, listing, preprocessing)
    train_part, held_out_part = parts["train"], parts.get("validation") or parts.get("test")
    shape = _shape(train_part, size, channels, preprocessing)
    fingerprint = _fingerprint(train_part)
    joins_copies, repeats = True, False
    is_further, earlier = preprocessing is not None, preprocessing.split if preprocessing else None
    if earlier and earlier["files"] == fingerprint:  # the same folder holds out the same again
        seed, limit = earlier["seed"], limit or earlier["limit"]
        joins_copies, repeats = "copies" in earlier, limit == earlier["limit"]
        may_add_ranges = False
    trained = TrainedExamples(earlier, repeats_split=repeats)

    unreadable: dict[Path, str] = {}
    known_ranges = None if preprocessing is None else preprocessing.value_ranges
    if may_add_ranges and not known_ranges:
        known_ranges = None
    train, ranges = _decode(train_part, shape, known_ranges, unreadable, limit, seed)
    if preprocessing is None:
        preprocessing = _new_preprocessing(train_part, train, channels, unreadable)
    if held_out_part is None:
        train, held_out, copies = _hold_out(
            train_part, train, seed, trained, joins_copies=joins_copies
        )
        split = {"files": fingerprint, "seed": int(seed), "limit": limit}
        notes = [f"{len(held_out.files):,} more are held out for validation."]
        if copies:
            split["copies"] = copies
            notes.append(f"Copies, each on the same side as its original: {copies:,}.")
        if is_further and not trained.are_known:
            notes.append(UNKNOWN_EXAMPLES)
    else:
        held_out, _ = _decode(held_out_part, preprocessing.shape, ranges, unreadable, limit, seed)
        # No folder has the empty fingerprint, so this split is never drawn again.
        split = {"files": "", "seed": int(seed), "limit": limit}
        notes = [f"The {len(held_out.files):,} in {held_out_part.folder} are for validation."]
        if copies := _count_copies(train, held_out):
            notes.append(
                f"Warning: Of those, {copies:,} are also among the training pictures, which "
                "flatters the score. Remove them from one of the two folders."
            )
    if ranges:
        notes.append(describe_ranges(ranges))
    preprocessing = preprocessing._replace(
        split=split | trained.after_training_on(train.hashes()), value_ranges=ranges
    )
    if train_part.numbers:  # an angle or a position would change with the picture
        flip = shift = False
    examples = _examples(train, preprocessing, flip=flip, shift=shift)
    lines = [*_describe(examples), *table_notes, *notes, *_note_left_over(files, parts)]
    if unreadable:
        lines.append(describe_unreadable(unreadable.items()))
    return PictureDataset(
        examples,
        _examples(held_out, preprocessing),
        preprocessing,
        description="\n".join(lines),
        unreadable=unreadable,
    )


def _parts(
    folder: Path, files: list[Path], listing: Listing | None, known: ImagePreprocessing | None
) -> tuple[dict[str, ClassFolders], list[str]]:
    """The parts by their role, and notes on the table. A trained model decides the task."""
    if listing is None:
        if known and known.target_scaling:
            raise DataError(
                f"The model predicts a number, which the subfolders of {folder} do not give. Pass "
                "a table of file names and numbers with --labels FILE (in Python, labels=)."
            )
        return find_parts(folder, files), []
    if known:
        listing = listing._replace(task="classification" if known.labels else "regression")
    part, notes = listed_pictures(folder, files, listing)
    return {"train": part}, notes


def first_channel(pixels: Array) -> Array:
    """What a picture is known again by, since a grey one may be decoded as grey or as colour."""
    return pixels[..., 0]


def as_first_released(preprocessing: ImagePreprocessing) -> ImagePreprocessing:
    """With the scale and the split of the first release, whose checkpoints need them to resume."""
    split = preprocessing.split and {x: y for x, y in preprocessing.split.items() if x != "copies"}
    return preprocessing._replace(split=split, value_ranges=None)


def pictures_to_evaluate(
    folder: Path,
    preprocessing: ImagePreprocessing,
    listing: Listing | None = None,
    *,
    everything: bool = False,
) -> tuple[Pictures, str, dict[Path, str]]:
    """What a model has not trained on, or `everything`; its description; what was unreadable."""
    parts, _ = _parts(folder, find_pictures(folder), listing, preprocessing)
    part = parts.get("test") or parts.get("validation") or parts["train"]
    split, shape, ranges = preprocessing.split, preprocessing.shape, preprocessing.value_ranges
    unreadable: dict[Path, str] = {}
    if everything:
        each = [_decode(part, shape, ranges, unreadable)[0] for part in parts.values()]
        decoded = _Decoded(*map(np.concatenate, zip(*each, strict=True)))
        description = f"all of {folder}"
    elif split is not None and split["files"] == _fingerprint(part):
        decoded, _ = _decode(part, shape, ranges, unreadable, split["limit"], split["seed"])
        trained, joins_copies = TrainedExamples(split, repeats_split=True), "copies" in split
        _, decoded, _ = _hold_out(part, decoded, split["seed"], trained, joins_copies=joins_copies)
        description = f"the part of {part.folder} that was held out of training"
    else:
        decoded, _ = _decode(part, shape, ranges, unreadable)
        description = f"all of {part.folder}"
    return _examples(decoded, preprocessing), description, unreadable


def _shape(
    part: ClassFolders, size: Size, channels: int | None, preprocessing: ImagePreprocessing | None
) -> Shape:
    """The shape to decode to. Whether new pictures have colour shows only afterwards."""
    if channels is not None and (type(channels) is not int or channels not in MEAN):
        raise UsageError(f"channels is 1 for grey or 3 for colour, but got {channels!r}.")
    sides = None if size is None else _sides(size)
    if preprocessing is None:
        return (*(sides or _default_size(part)), channels or 3)
    shape = preprocessing.shape
    if (asked := (*(sides or shape[:2]), channels or shape[2])) != shape:
        raise UsageError(
            f"The model takes pictures of shape {shape}, but {asked} was asked for. Leave out the "
            "size and the channels."
        )
    return shape


def _sides(size: int | Sequence[int]) -> Shape:
    sides = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2 or not all(type(x) is int and 1 <= x <= _LARGEST_SIDE for x in sides):
        raise UsageError(
            f"The image size is a side or (height, width), from 1 to {_LARGEST_SIDE} pixels, but "
            f"got {size!r}."
        )
    return sides


def _default_size(part: ClassFolders) -> tuple[int, int]:
    """Pictures of one size keep their proportions, and others become square. Few are enlarged."""
    files = part.files
    sizes = upright_sizes(files[:: len(files) // _SIZES_SAMPLED + 1]) or [(1, 1)]
    height, width = sizes[0]
    if len(set(sizes)) > 1:
        height = width = round(math.sqrt(np.median(np.prod(sizes, axis=1))))
    scale = min(_DEFAULT_SIDE / math.sqrt(height * width), _LARGEST_SIDE / max(height, width), 1)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def _fingerprint(part: ClassFolders) -> str:
    """Recognises the pictures by their names, wherever the folder has been moved."""
    depth = len(part.folder.parts)
    names = [file.parts[depth:] for file in part.files]
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]


def _decode(
    part: ClassFolders,
    shape: Shape,
    ranges: Ranges | None,
    unreadable: dict[Path, str],
    limit: int | None = None,
    seed: int = 0,
) -> tuple[_Decoded, Ranges]:
    """The part's readable pictures, and `ranges`, which are measured if they are None.

    The other pictures are added to `unreadable`.
    """
    chosen = [
        (name, inside[position])
        for name, inside in part.classes.items()
        for position in np.sort(shuffled(len(inside), seed)[:limit])
    ]
    classes, files = np.array(chosen, object).T
    _require_memory(part, len(files), shape)
    if ranges is None:
        pixels, reasons, ranges = read_and_measure(list(files), shape)
    else:
        pixels, reasons = read_pictures(list(files), shape, ranges)
    unreadable |= {files[row]: reason for row, reason in reasons.items()}
    if len(reasons) == len(files):
        skipped = describe_unreadable(unreadable.items())
        raise DataError(f"{part.folder} has no usable picture. {skipped}")
    numbers = np.array([part.numbers[x] if part.numbers else np.nan for x in files])
    decoded = _Decoded(pixels, classes, files, numbers)
    if reasons:
        decoded = decoded.rows(np.delete(np.arange(len(files)), list(reasons)))
    return decoded, ranges


def _require_memory(part: ClassFolders, count: int, shape: Shape) -> None:
    needed = 2 * count * math.prod(shape)  # splitting copies the pixels
    free = free_host_memory()
    if needed > free:
        raise DataError(
            f"The {count:,} pictures in {part.folder} need {needed / 1e9:,.1f} GB of memory at "
            f"{shape[1]} by {shape[0]} pixels, but {free / 1e9:,.1f} GB is free. Choose a smaller "
            "image size, or a limit for each class."
        )


def _new_preprocessing(
    part: ClassFolders, decoded: _Decoded, channels: int | None, unreadable: dict[Path, str]
) -> ImagePreprocessing:
    labels = sorted(set(decoded.classes))
    if len(labels) == 1 and not part.numbers:
        skipped = f" {describe_unreadable(unreadable.items())}" if unreadable else ""
        raise DataError(
            f"{part.folder} has pictures of one class only, {labels[0]!r}, so there is nothing to "
            f"tell apart. Add a subfolder for another class.{skipped}"
        )
    if channels is None:  # by the pixels, since grey pictures are often saved as colour
        are_grey = all((picture == picture[..., :1]).all() for picture in decoded.pixels)
        channels = 1 if are_grey else 3
    shape = (*decoded.pixels.shape[1:3], channels)
    if part.numbers:
        scaling = Scaling.measured(decoded.numbers, 1)
        return ImagePreprocessing(shape, (), MEAN[channels], STD[channels], target_scaling=scaling)
    return ImagePreprocessing(shape, labels, MEAN[channels], STD[channels])


def _hold_out(
    part: ClassFolders,
    decoded: _Decoded,
    seed: int,
    trained: TrainedExamples,
    *,
    joins_copies: bool,
) -> tuple[_Decoded, _Decoded, int]:
    """The pictures to train on, those to validate on, and how many copies follow their originals.

    A model's stored split says whether it joined copies, so that the split can be repeated.
    """
    everything = np.arange(len(decoded.files))
    originals = decoded.originals() if joins_copies else everything
    distinct = np.unique(originals)
    if len(distinct) == len(set(decoded.classes[distinct])):
        # Each class is one picture, repeated. Only a copy can be held out.
        originals = distinct = everything
    is_trained, fraction = (
        trained.to_avoid(decoded.hashes()[distinct]),
        held_out_fraction(len(distinct)),
    )
    _, chosen = stratified_split(decoded.classes[distinct], fraction, seed, is_trained)
    is_held_out = np.isin(originals, distinct[chosen])
    kept, held_out = everything[~is_held_out], everything[is_held_out]
    if len(held_out) == 0 and is_trained.any():
        raise all_learnt(part.folder, "pictures", "put a val/ folder beside train/")
    if len(held_out) == 0:
        raise DataError(
            f"{part.folder} gives one picture of each class, which leaves none to validate on. "
            "Use more pictures."
        )
    return decoded.rows(kept), decoded.rows(held_out), len(everything) - len(distinct)


def _count_copies(train: _Decoded, held_out: _Decoded) -> int:
    channels = held_out.pixels.shape[-1]  # grey training pictures are still decoded as colour
    known = set(_digests(train.pixels[..., :channels]))
    return sum(digest in known for digest in _digests(held_out.pixels))


def _digests(pixels: Array) -> list[bytes]:
    return [hashlib.sha256(picture.tobytes()).digest() for picture in pixels]


def _targets(decoded: _Decoded, preprocessing: ImagePreprocessing) -> Array:
    if preprocessing.target_scaling:
        return Scaling(preprocessing.target_scaling).apply(decoded.numbers[:, None])
    names = [str(label) for label in preprocessing.labels]
    numbers = {name: number for number, name in enumerate(names)}
    for name, file in zip(decoded.classes, decoded.files, strict=True):
        if name in numbers:
            continue
        # "a" and "A" may be two classes, so letter case is ignored only as a second try.
        alike = [known for known in names if known.casefold() == name.casefold()]
        if len(alike) != 1:
            raise DataError(
                f"{file} is of the class {name!r}, which is not among those trained on: "
                f"{reprlib.repr(names)}. Rename or remove its folder, or train on that class too."
            )
        numbers[name] = numbers[alike[0]]
    return np.array([numbers[name] for name in decoded.classes], np.int32)


def _examples(
    decoded: _Decoded, preprocessing: ImagePreprocessing, *, flip: bool = False, shift: bool = False
) -> Pictures:
    labels = _targets(decoded, preprocessing)
    pixels = np.ascontiguousarray(decoded.pixels[..., : preprocessing.shape[2]])
    return Pictures(pixels, labels, list(decoded.files), preprocessing, flip=flip, shift=shift)


def _describe_answers(train: Pictures) -> str:
    if not (labels := train.preprocessing.labels):
        numbers = train.preprocessing.answers(train.labels)
        return f"A number for each picture, from {numbers.min():.5g} to {numbers.max():.5g}."
    counts = np.bincount(train.labels, minlength=len(labels))
    classes = [f"{label} ({count:,})" for label, count in zip(labels, counts, strict=True)]
    if len(classes) > _CLASSES_SHOWN:
        classes[_CLASSES_SHOWN:] = ["..."]
    return f"{len(labels):,} classes: {', '.join(classes)}"


def _describe(train: Pictures) -> list[str]:
    height, width, channels = train.preprocessing.shape
    return [
        _describe_answers(train),
        f"{len(train):,} pictures to train on, {width} wide and {height} high, in "
        f"{'grey' if channels == 1 else 'colour'}.",
    ]


def _note_left_over(files: list[Path], parts: dict[str, ClassFolders]) -> list[str]:
    placed = {file for part in parts.values() for file in part.files}
    loose = [file for file in files if file not in placed]
    return [f"Left out, as in no class: {len(loose):,}, such as {loose[0]}."] if loose else []
