"""What transformers' tokenizer classes make of a tokenizer.json.

Since transformers 5, the class that a folder names takes only the vocabulary, the merges and the
post-processor from that file. How text is split comes from the class, and from the settings
`legacy` and `add_prefix_space`. A folder that names a generic class gets the file as it is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Fields: TypeAlias = dict[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for a space
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerClass(NamedTuple):
    defaults: Fields  # the settings where the files say nothing
    splitting: Callable[[Fields], Fields]  # from the settings to parts of a tokenizer.json


def _bpe(**options: Any) -> Fields:
    plain = dict.fromkeys(
        ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix")
    )
    return plain | dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False) | options


def _gpt2(settings: Fields) -> Fields:
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": True}
    step["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    return {"model": _bpe(), "pre_tokenizer": step, "decoder": step}


def _llama(settings: Fields) -> Fields:
    adds_space = settings.get("add_prefix_space") is not False
    # The legacy scheme also puts a space after each special token.
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    decoders = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space,
    ]
    splitter = {
        "type": "Metaspace",
        "replacement": _SPACE,
        "prepend_scheme": scheme,
        "split": False,
    }
    return {
        "model": _bpe(fuse_unk=True, byte_fallback=True),
        "pre_tokenizer": splitter,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _qwen2(settings: Fields) -> Fields:
    words = {"type": "Split", "pattern": {"Regex": _QWEN_WORDS}, "behavior": "Isolated"}
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": False}
    step["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    steps = {"type": "Sequence", "pretokenizers": [words | {"invert": False}, step]}
    return {"model": _bpe(), "normalizer": {"type": "NFC"}, "pre_tokenizer": steps, "decoder": step}


def _gemma(settings: Fields) -> Fields:
    return {
        "model": _bpe(fuse_unk=True, byte_fallback=True, unk_token="<unk>"),
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
        "pre_tokenizer": None,
        "decoder": _llama({"add_prefix_space": False})["decoder"],
    }


_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
GPT2 = TokenizerClass(dict.fromkeys(_LLAMA_TOKENS, "<|endoftext|>"), _gpt2)
_CLASSES = {
    "GPT2Tokenizer": GPT2,
    "LlamaTokenizer": TokenizerClass(_LLAMA_TOKENS, _llama),
    "CodeLlamaTokenizer": TokenizerClass(_LLAMA_TOKENS, lambda x: _llama(x | {"legacy": False})),
    "Qwen2Tokenizer": TokenizerClass(
        dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"), _qwen2
    ),
    "GemmaTokenizer": TokenizerClass(
        {f"{x}_token": f"<{x}>" for x in ("bos", "eos", "unk", "pad", "mask")}, _gemma
    ),
}
# For a folder that names no class.
_CLASS_OF_FAMILY = {
    "gpt2": "GPT2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "gemma3_text": "GemmaTokenizer",
}
# For these families transformers does not ask the folder.
_FORCED_CLASS = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(
    ("mistral", "phi3"), "TokenizersBackend"
)


def class_of(definition: Fields, settings: Fields, config: Fields) -> TokenizerClass | None:
    """None if `definition`, the content of tokenizer.json, holds as it is."""
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = _FORCED_CLASS.get(config["model_type"], name)
    found = _CLASSES.get(
        str(name or _CLASS_OF_FAMILY.get(config["model_type"])).removesuffix("Fast")
    )
    match definition:
        case {"model": {"merges": list()}}:
            # Some folders name Llama 2's class for the byte-level tokenizer of Llama 3.
            steps = str([definition.get("pre_tokenizer"), definition.get("decoder")])
            is_byte_level = found is not None and found.splitting in (_gpt2, _qwen2)
            return found if is_byte_level or "'ByteLevel'" not in steps else None
    return None


def rebuilt(definition: Fields, kind: TokenizerClass, settings: Fields) -> Fields:
    parts = kind.splitting(settings)
    return (
        definition | {"normalizer": None} | parts | {"model": definition["model"] | parts["model"]}
    )
