"""A published model's tokenizer, whose parts are spread over several files."""

import json
from collections.abc import Iterator
from typing import Any

from gradloom.data.pretrained_tokenizer import PretrainedTokenizer
from gradloom.errors import DataError
from gradloom.formats.huggingface.sources import Folder

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_LISTS_OF_TOKENS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# What transformers' class for GPT-2 supplies where the files say nothing.
_GPT2_MARK = "<|endoftext|>"

Fields = dict[str, Any]


def read_tokenizer(folder: Folder, config: Fields) -> PretrainedTokenizer | None:
    settings = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
    definition = folder.json("tokenizer.json") or _from_merges(folder, settings)
    if not definition:
        return None
    special = {name: text for name in _SPECIAL_TOKENS if (text := _text_of(settings.get(name)))}
    stop_ids = folder.json("generation_config.json").get("eos_token_id")
    stop_ids = config.get("eos_token_id") if stop_ids is None else stop_ids
    stop_ids = [] if stop_ids is None else stop_ids if isinstance(stop_ids, list) else [stop_ids]
    tokenizer = PretrainedTokenizer(definition, special, stop_ids, _template(folder, settings))
    if tokenizer.id_of(_GPT2_MARK) is not None and config["model_type"] == "gpt2":
        tokenizer.special_tokens = dict.fromkeys(_SPECIAL_TOKENS[:3], _GPT2_MARK) | special
    tokenizer.keep_whole(_numbered_tokens(folder, settings))
    # One that has no id is left out: the model would have no embedding for it.
    named = _named_tokens(settings)
    tokenizer.keep_whole(x for x in named if tokenizer.id_of(x["content"]) is not None)
    # A chat model's config often keeps the base model's end token, which ends no turn.
    end = tokenizer.id_of(tokenizer.special_tokens.get("eos_token", ""))
    if end is not None and end not in tokenizer.stop_ids:
        tokenizer.stop_ids += (end,)
    return tokenizer


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _as_added(tokens: list[Any]) -> Iterator[Fields]:
    """Each is given as its text, or as an object that also says how it is matched."""
    for token in tokens:
        if isinstance(text := _text_of(token), str) and text:
            given = token if isinstance(token, dict) else {}
            flags = {name: bool(given[name]) for name in _TOKEN_FLAGS if name in given}
            yield {"content": text, "special": True} | flags


def _named_tokens(settings: Fields) -> Iterator[Fields]:
    yield from _as_added([_GPT2_MARK, *map(settings.get, _SPECIAL_TOKENS)])
    for tokens in map(settings.get, _LISTS_OF_TOKENS):
        if isinstance(tokens, list | dict):
            yield from _as_added([*tokens.values()] if isinstance(tokens, dict) else tokens)


def _numbered_tokens(folder: Folder, settings: Fields) -> Iterator[Fields]:
    """In the order of their ids, since each new one gets the next."""
    by_id = settings.get("added_tokens_decoder")
    if not isinstance(by_id, dict):
        by_id = {str(at): text for text, at in folder.json("added_tokens.json").items()}
    return _as_added([by_id[at] for at in sorted(by_id, key=lambda at: (len(at), at))])


def _from_merges(folder: Folder, settings: Fields) -> Fields:
    """GPT-2's tokenizer, from the two files that were published before there was tokenizer.json."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    vocabulary, merges = folder.find("vocab.json"), folder.find("merges.txt")
    if vocabulary is None or merges is None:
        return {}
    try:
        engine = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
        adds_space = bool(settings.get("add_prefix_space"))
        engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
        engine.decoder = decoders.ByteLevel()
        if settings.get("add_bos_token"):
            first = _text_of(settings.get("bos_token")) or _GPT2_MARK
            engine.post_processor = processors.TemplateProcessing(
                single=[first, "$A"], special_tokens=[(first, engine.token_to_id(first))]
            )
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"its vocab.json and merges.txt cannot be read ({error})") from None
    definition: Fields = json.loads(engine.to_str())
    return definition


def _template(folder: Folder, settings: Fields) -> Any:
    if (own_file := folder.read("chat_template.jinja")) is not None:
        return own_file.decode("utf-8-sig", "replace")
    template = settings.get("chat_template")
    if not isinstance(template, list):
        return template
    named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
    return next(named, {}).get("template")
