"""A published model's tokenizer, whose parts are spread over several files."""

import json
from collections.abc import Iterator
from typing import Any

from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.errors import DataError
from gradloom.formats.huggingface.sources import Folder
from gradloom.formats.huggingface.tokenizer_classes import GPT2, Fields, class_of, rebuilt

# In the order in which transformers numbers those that the vocabulary lacks.
_SPECIAL_TOKENS = tuple(f"{x}_token" for x in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LISTS_OF_TOKENS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(folder: Folder, config: Fields) -> PretrainedTokenizer | None:
    """Where the files disagree, the one wins that wins in transformers 5."""
    settings = _settings(folder)
    if definition := folder.json("tokenizer.json"):
        kind = class_of(definition, settings, config)
    elif definition := _from_merges(folder, GPT2.defaults | settings):
        kind = GPT2
    else:
        return None
    numbered = list(_numbered_tokens(folder, settings, definition))
    if kind is not None:
        settings = kind.defaults | settings
        # A class forgets the added tokens that only tokenizer.json has, if the config lists any.
        texts = {token["content"] for token in numbered}
        kept = [token for token in _added_in(definition) if str(token.get("content")) in texts]
        definition = rebuilt(definition, kind, settings) | {"added_tokens": kept}
    named = _named_tokens(settings)
    special = {name: _text_of(token) for name, token in named.items()}
    stop_ids = folder.json("generation_config.json").get("eos_token_id")
    stop_ids = config.get("eos_token_id") if stop_ids is None else stop_ids
    stop_ids = [] if stop_ids is None else stop_ids if isinstance(stop_ids, list) else [stop_ids]
    tokenizer = PretrainedTokenizer(definition, special, stop_ids, _template(folder, settings))
    tokenizer.keep_whole(numbered)
    listed = [
        x for name in _LISTS_OF_TOKENS if type(settings.get(name)) is list for x in settings[name]
    ]
    tokenizer.keep_whole(_still_to_add(tokenizer, [*named.values(), *listed], config))
    # A chat model's config often keeps the base model's end token, which ends no turn.
    end = tokenizer.id_of(tokenizer.special_tokens.get("eos_token", ""))
    if end is not None and end not in tokenizer.stop_ids:
        tokenizer.stop_ids += (end,)
    return tokenizer


def _settings(folder: Folder) -> Fields:
    """A config that lists the added tokens stands alone. An older one yields to the token map."""
    settings = folder.json("tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    token_map = folder.json("special_tokens_map.json")
    return token_map | settings | {x: token_map[x] for x in _SPECIAL_TOKENS if x in token_map}


def _named_tokens(settings: Fields) -> Fields:
    """The special tokens that a chat template can use by name, such as "sep_token"."""
    extra = settings.get("extra_special_tokens")
    fields = dict.fromkeys(_SPECIAL_TOKENS) | settings | (extra if isinstance(extra, dict) else {})
    return {
        name: token
        for name, token in fields.items()
        if name.endswith("_token") and isinstance(_text_of(token), str) and _text_of(token)
    }


def _still_to_add(
    tokenizer: PretrainedTokenizer, tokens: list[Any], config: Fields
) -> list[Fields]:
    """A token that the vocabulary lacks gets a new id, if the model has an embedding for it."""
    embeddings = config.get("vocab_size")
    room = embeddings - tokenizer.vocab_size if isinstance(embeddings, int) else 0
    known = {token["content"] for token in _added_in(tokenizer.definition)}
    chosen = []
    for token in _as_added(tokens):
        is_new = tokenizer.id_of(token["content"]) is None
        if token["content"] not in known and (room > 0 or not is_new):
            known.add(token["content"])
            chosen.append(token)
            room -= is_new
    return chosen


def _text_of(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _as_added(tokens: list[Any]) -> Iterator[Fields]:
    """Each is given as its text, or as an object that also says how it is matched."""
    for token in tokens:
        if isinstance(text := _text_of(token), str) and text:
            given = token if isinstance(token, dict) else {}
            flags = {name: bool(given[name]) for name in _TOKEN_FLAGS if name in given}
            yield {"content": text, "special": True} | flags


def _added_in(definition: Fields) -> list[Fields]:
    tokens = definition.get("added_tokens")
    return [token for token in tokens if isinstance(token, dict)] if type(tokens) is list else []


def _numbered_tokens(folder: Folder, settings: Fields, definition: Fields) -> Iterator[Fields]:
    """In the order of their ids, since each new one gets the next."""
    by_id = settings.get("added_tokens_decoder")
    if not isinstance(by_id, dict):
        special = set(map(_text_of, _named_tokens(settings).values()))
        by_id = {
            str(at): {"content": text, "special": text in special}
            for text, at in folder.json("added_tokens.json").items()
        }
        by_id |= {str(token.get("id")): token for token in _added_in(definition)}
    return _as_added([by_id[at] for at in sorted(by_id, key=lambda at: (len(at), at))])


def _from_merges(folder: Folder, settings: Fields) -> Fields:
    """GPT-2's vocabulary, from the two files that were published before there was tokenizer.json.

    Only here do `add_bos_token` and `add_eos_token` count: a tokenizer.json has the last word.
    """
    from tokenizers import Tokenizer, models, processors

    vocabulary, merges = folder.find("vocab.json"), folder.find("merges.txt")
    if vocabulary is None or merges is None:
        return {}
    first, last = (
        [_text_of(settings[name])] if settings.get(f"add_{name}") and settings[name] else []
        for name in ("bos_token", "eos_token")
    )
    try:
        engine = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
        if marks := first + last:
            added = [token["content"] for token in _numbered_tokens(folder, settings, {})]
            numbering = Tokenizer.from_str(engine.to_str())
            numbering.add_tokens([*added, *marks])
            engine.post_processor = processors.TemplateProcessing(
                single=[*first, "$A", *last],
                special_tokens=[(mark, numbering.token_to_id(mark)) for mark in marks],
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
