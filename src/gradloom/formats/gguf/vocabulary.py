"""A tokenizer as GGUF's settings, and back.

llama.cpp has two tokenizers for decoders. "gpt2" is byte-level BPE: the file has its merges, and
only a name for the way in which text is split into words. "llama" is SentencePiece's BPE: the file
has a score for each token, and the pair whose union scores highest is merged first.
"""

import json
import re
import reprlib
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.data.text.subwords import SubwordTokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.formats.gguf.container import Settings, setting
from gradloom.formats.huggingface.configs import UnsupportedError
from gradloom.formats.huggingface.families import Fields
from gradloom.formats.untrusted import require_within

LONGEST_TOKEN = 1024  # characters
MOST_CHARACTERS = 8_000_000  # of all tokens
MOST_ADDED_TOKENS = 50_000

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ID_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# llama.cpp also stops at these, so published files often do not list them.
_USUAL_STOPS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}
_USUAL_STOPS |= {"<|end|>", "<end_of_turn>"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for a space
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_UNUSED_BYTES = ("<0xFF>", "\xff")  # each tokenizer's token for a byte that no UTF-8 text has


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits further what the one before has split
    ignores_merges: bool = False  # for a word that is a token
    adds_first: bool = False  # unless the file says otherwise
    composes: bool = False  # the published tokenizer applies NFC first


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _words_by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


_LLAMA3 = _Splitting((_words("{1,3}"),), ignores_merges=True, adds_first=True)
_QWEN = _Splitting((_words(""),), composes=True)
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _LLAMA3,
    "dbrx": _Splitting(_LLAMA3.patterns),  # Phi-4
    "qwen2": _QWEN,
    "gpt-4o": _Splitting((_words_by_case(f"{_ENDINGS}?", "{1,3}"),)),  # Phi-4-mini
    "tekken": _Splitting((_words_by_case("", ""),), ignores_merges=True, adds_first=True),
    "default": _Splitting((r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    # Other names for those above.
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smaug-bpe": _Splitting(_LLAMA3.patterns),  # SmolLM3
    "deepseek-r1-qwen": _QWEN,
}
# A text that each of the splittings splits differently.
_PROBE = "It's 12345 o'Clock, WE'LL say:\n\n  camelCase/(x+y)...\t\n Über  中文 3.14!/\n ok  "


def read_tokenizer(settings: Settings) -> PretrainedTokenizer | None:
    kind = setting(settings, f"{_KEY}model", str, "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise UnsupportedError(f"its tokenizer is {reprlib.repr(kind)}")
    tokens, types = _read_tokens(settings)
    named = _read_named_ids(settings, len(tokens), kind)
    if kind == "gpt2":
        name = setting(settings, f"{_KEY}pre", str, "default")
        if name not in _SPLITTINGS:
            raise UnsupportedError(f"its tokenizer splits text as {reprlib.repr(name)} does")
        definition, adds_first = _byte_level(_SPLITTINGS[name]), _SPLITTINGS[name].adds_first
        definition["model"]["merges"] = setting(settings, f"{_KEY}merges", list, [])
    else:
        adds_space = setting(settings, f"{_KEY}add_space_prefix", bool, True)
        definition, adds_first = _sentencepiece(adds_space), True
        scores = _numbers(settings, "scores", len(tokens), 0)
        definition["model"]["merges"] = _merges_by_score(tokens, types, scores)
        definition["model"]["unk_token"] = next(
            (tokens[at] for at in np.flatnonzero(types == _UNKNOWN)), None
        )
    definition["model"]["vocab"] = {token: at for at, token in enumerate(tokens)}
    definition["added_tokens"] = _added_tokens(settings, tokens, types)
    first, last = (
        [named[f"{end}_token"]]
        if setting(settings, f"{_KEY}add_{end}_token", bool, usual) and f"{end}_token" in named
        else []
        for end, usual in (("bos", adds_first), ("eos", False))
    )
    definition["post_processor"] = _marks_around(tokens, first, last)
    return PretrainedTokenizer(
        definition,
        # A byte that stands in for a missing end token is no text that a template could write.
        {name: tokens[at] for name, at in named.items() if tokens[at] not in _UNUSED_BYTES},
        _read_stops(settings, tokens, types, named),
        setting(settings, _TEMPLATE, str, None),
    )


def _read_tokens(settings: Settings) -> tuple[list[str], Array]:
    """Without the unused ones that only pad the embedding, and with no text twice."""
    tokens = setting(settings, f"{_KEY}tokens", list)
    require_within("the length of a token", max(map(len, tokens), default=0), LONGEST_TOKEN)
    require_within("the length of all tokens", sum(map(len, tokens)), MOST_CHARACTERS)
    types = _numbers(settings, "token_type", len(tokens), _NORMAL).copy()
    count = int(np.flatnonzero(types != _UNUSED).max(initial=-1)) + 1
    if not count:
        raise DataError("its tokenizer has no tokens")
    tokens, seen = tokens[:count], {""}
    for at in reversed(range(count)):  # of equal tokens, llama.cpp encodes to the last
        if tokens[at] in seen:
            tokens[at], types[at] = f"[EMPTY_{at}]", _UNUSED
        seen.add(tokens[at])
    return tokens, types[:count]


def _numbers(settings: Settings, name: str, count: int, usual: int) -> Array:
    numbers: Array = setting(settings, _KEY + name, np.ndarray, np.full(count, usual))
    if len(numbers) < count:
        raise DataError(f"it has {count:,} tokens, but its {_KEY}{name} has {len(numbers):,}")
    return numbers


def _read_named_ids(settings: Settings, count: int, kind: str) -> dict[str, int]:
    usual = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    ids = {
        name: setting(settings, f"{_KEY}{key}_token_id", int, usual.get(key, -1))
        for name, key in _ID_KEYS.items()
    }
    return {name: at for name, at in ids.items() if 0 <= at < count}


def _read_stops(
    settings: Settings, tokens: list[str], types: Array, named: dict[str, int]
) -> list[int]:
    stops = [
        named.get("eos_token", -1),
        *(setting(settings, _KEY + x, int, -1) for x in _STOP_KEYS),
    ]
    listed = setting(settings, f"{_KEY}eos_token_ids", np.ndarray, None)
    if listed is not None and listed.dtype.kind in "iu":
        stops = listed[: len(tokens)].tolist() + stops
    else:
        added = np.flatnonzero(np.isin(types, (_CONTROL, _USER_DEFINED))).tolist()
        stops += [at for at in added if tokens[at] in _USUAL_STOPS]
    return [at for at in dict.fromkeys(stops) if 0 <= at < len(tokens)]


def _added_tokens(settings: Settings, tokens: list[str], types: Array) -> list[Fields]:
    """The tokens that are found in a text before it is split."""
    ids = np.flatnonzero(np.isin(types, (_UNKNOWN, _CONTROL, _USER_DEFINED))).tolist()
    require_within("its number of special tokens", len(ids), MOST_ADDED_TOKENS)
    # Phi-3's tokens swallow the blanks after them. The file says so only by the model's name.
    is_phi3 = re.search("phi-?3", setting(settings, "general.name", str, ""), re.I) is not None
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    return [
        {"id": at, "content": tokens[at], "special": bool(types[at] != _USER_DEFINED), **flags}
        | {"rstrip": is_phi3 and tokens[at] not in ("<unk>", "<s>", "<|endoftext|>")}
        for at in ids
    ]


def _byte_level(splitting: _Splitting) -> Fields:
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps: list[Fields] = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    splitter = {"type": "Sequence", "pretokenizers": [*steps, to_bytes | {"use_regex": False}]}
    return {
        "normalizer": {"type": "NFC"} if splitting.composes else None,
        "pre_tokenizer": to_bytes if splitting.patterns == (_GPT2,) else splitter,
        "decoder": to_bytes,
        "model": {"type": "BPE", "ignore_merges": splitting.ignores_merges},
    }


def _sentencepiece(adds_space: bool) -> Fields:
    before = [{"type": "Prepend", "prepend": _SPACE}] * adds_space
    marking = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    decoders = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space,
    ]
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*before, marking]},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "fuse_unk": True},
    }


def _merges_by_score(tokens: list[str], types: Array, scores: Array) -> list[list[str]]:
    """Every way of joining two tokens into a third, with the highest score first."""
    known = set(tokens)
    order = np.argsort(-scores[: len(tokens)].astype(np.float64), kind="stable")
    joined = (tokens[at] for at in order[types[order] == _NORMAL])
    return [
        [token[:cut], token[cut:]]
        for token in joined
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def _marks_around(tokens: list[str], first: list[int], last: list[int]) -> Fields | None:
    if not first and not last:
        return None
    before, after = (
        [{"SpecialToken": {"id": tokens[at], "type_id": 0}} for at in ids] for ids in (first, last)
    )
    one, other = ([*before, {"Sequence": {"id": x, "type_id": 0}}, *after] for x in "AB")
    marks = {
        tokens[at]: {"id": tokens[at], "ids": [at], "tokens": [tokens[at]]} for at in first + last
    }
    return {
        "type": "TemplateProcessing",
        "single": one,
        "pair": one + other,
        "special_tokens": marks,
    }


def tokenizer_settings(tokenizer: SubwordTokenizer, rows: int) -> Settings:
    """`rows` are the embedding's. llama.cpp needs a token for each."""
    model = tokenizer.definition["model"]
    if not model.get("merges"):
        raise _misfit("has no merges of byte pairs")
    if tokenizer.vocab_size > rows:
        raise _misfit(f"has {tokenizer.vocab_size:,} tokens, for {rows:,} embeddings")
    tokens = [f"[PAD{at}]" for at in range(rows)]
    types = np.full(rows, _UNUSED, np.int32)
    has_scores = bool(model.get("byte_fallback"))
    for token, at in model["vocab"].items():
        is_byte = has_scores and _BYTE_TOKEN.fullmatch(token)
        tokens[at] = token
        types[at] = _BYTE if is_byte else _NORMAL
    for added in tokenizer.definition.get("added_tokens") or []:
        text, at = added["content"], added["id"]
        types[at] = _CONTROL if added["special"] else _USER_DEFINED
        # llama.cpp looks for such a token in the text as it is, before spaces become marks.
        tokens[at] = text.replace(_SPACE, " ") if has_scores and not added["special"] else text
    if model.get("unk_token") in model["vocab"] and has_scores:
        types[model["vocab"][model["unk_token"]]] = _UNKNOWN
    pairs = [x.split(" ") if isinstance(x, str) else x for x in model["merges"]]
    own = {"tokens": tokens, "token_type": types}
    own |= _scores(tokenizer, pairs, rows) if has_scores else _merges(tokenizer, pairs)
    own |= _special_ids(tokenizer)
    settings = {_KEY + key: value for key, value in own.items()}
    if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.chat_template is not None:
        settings[_TEMPLATE] = _standing_alone(tokenizer.chat_template, tokenizer.special_tokens)
    return settings


def _merges(tokenizer: SubwordTokenizer, pairs: list[list[str]]) -> Settings:
    """The splitting is named by what it does, since one splitting can be written in many ways."""
    from tokenizers import Tokenizer

    def words(definition: Fields) -> list[str]:
        parts = {x: definition.get(x) for x in ("normalizer", "pre_tokenizer")}
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        engine = Tokenizer.from_str(json.dumps(parts | {"model": empty}))
        text = engine.normalizer.normalize_str(_PROBE) if engine.normalizer else _PROBE
        splitter = engine.pre_tokenizer
        return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    ours, ignores = words(tokenizer.definition), tokenizer.definition["model"].get("ignore_merges")
    names = [name for name, x in _SPLITTINGS.items() if words(_byte_level(x)) == ours]
    if not names:
        raise _misfit("splits text into words in a way of its own")
    name = min(names, key=lambda name: _SPLITTINGS[name].ignores_merges != bool(ignores))
    return {"model": "gpt2", "pre": name, "merges": [*map(" ".join, pairs)]}


def _scores(tokenizer: SubwordTokenizer, pairs: list[list[str]], rows: int) -> Settings:
    """A token scores the higher, the earlier the first merge that makes it."""
    ids, scores = tokenizer.definition["model"]["vocab"], np.full(rows, -1e9, np.float32)
    for rank, token in enumerate(dict.fromkeys(map("".join, pairs))):
        scores[ids[token]] = -rank
    adds_space = int(tokenizer.encode("a")[0]) in (ids.get(_SPACE), ids.get(f"{_SPACE}a"))
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}


def _special_ids(tokenizer: SubwordTokenizer) -> Settings:
    """Without an id for the first and the last token, llama.cpp would take ordinary ones."""
    named: dict[str, Any] = {}
    stops: list[int] = []
    if isinstance(tokenizer, PretrainedTokenizer):
        named = {name: tokenizer.id_of(text) for name, text in tokenizer.special_tokens.items()}
        stops = [at for at in tokenizer.stop_ids if 0 <= at < tokenizer.vocab_size]
    if len(tokenizer.first_ids) > 1:
        raise _misfit("puts several tokens before a text")
    vocabulary = tokenizer.definition["model"]["vocab"]
    unused = next((vocabulary[x] for x in _UNUSED_BYTES if x in vocabulary), None)
    end = next((x for x in (named.get("eos_token"), *stops, unused) if x is not None), None)
    start = next((x for x in (*tokenizer.first_ids, named.get("bos_token")) if x is not None), end)
    named |= {"bos_token": start, "eos_token": end}
    own: Settings = {f"{key}_token_id": named.get(name) for name, key in _ID_KEYS.items()}
    own |= dict(zip(_STOP_KEYS[1:], (at for at in stops if at != end), strict=False))
    own |= {"add_bos_token": bool(tokenizer.first_ids), "add_eos_token": False}
    if stops:  # Ollama reads this list, and llama.cpp only the three ids
        own["eos_token_ids"] = np.array(stops, np.int32)
    return {key: value for key, value in own.items() if value is not None}


def _standing_alone(template: str, special_tokens: dict[str, str]) -> str:
    """llama.cpp tells a template only its first and its last token, so any others are set in it."""
    used = (x for x in special_tokens if x not in ("bos_token", "eos_token") and x in template)
    texts = {x: json.dumps(special_tokens[x], ensure_ascii=False) for x in used if x.isidentifier()}
    lines = (f"{{% set {name} = {text} %}}" for name, text in texts.items())
    settings = "".join(line for line in lines if line not in template)
    # A line end straight after a tag is dropped, so one is put there to spare the template's own.
    return f"{settings}\n{template}" if settings else template


def _misfit(problem: str) -> UsageError:
    return UsageError(
        f"The model's tokenizer {problem}, so llama.cpp would give the model other ids than it has "
        "learnt. Export it to a Hugging Face folder instead."
    )
