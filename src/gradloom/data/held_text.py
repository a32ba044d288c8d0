"""Says which of the user's own text a saved or exported model holds, before it is passed on."""

from gradloom.data.tables.columns import CategoryColumn, TextColumn
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.wording import counted, listed, shown
from gradloom.data.text.characters import CharacterTokenizer
from gradloom.data.text.subwords import SubwordTokenizer
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.data.text.words import WordTokenizer

_TOKENS = {CharacterTokenizer: "character", WordTokenizer: "word", SubwordTokenizer: "word piece"}


def held_text(preprocessing: object, *, writes_text: bool) -> str:
    """One line. `writes_text` says whether the model is a language model."""
    parts = []
    if isinstance(preprocessing, TablePreprocessing):
        parts += _of_table(preprocessing)
    if isinstance(preprocessing, Tokenizer) and type(preprocessing) in _TOKENS:
        size = counted(preprocessing.vocab_size, _TOKENS[type(preprocessing)])
        parts.append(f"a vocabulary of {size}")
    targets = getattr(preprocessing, "targets", [preprocessing])
    labels = [label for target in targets for label in getattr(target, "labels", None) or ()]
    if any(isinstance(label, str) for label in labels):
        parts.append(f"{len(labels):,} class names")
    line = f"Of your own text it holds {'; '.join(parts) or 'none as such'}."
    return (
        f"{line} Its weights can repeat passages that it was trained on." if writes_text else line
    )


def _of_table(preprocessing: TablePreprocessing) -> list[str]:
    columns = preprocessing.columns
    values = {x.name: sum(map(bool, x.values)) for x in columns if isinstance(x, CategoryColumn)}
    terms = {x.name: len(x.terms) for x in columns if isinstance(x, TextColumn)}
    parts = [f"{len(columns) + len(preprocessing.targets):,} column names"]
    for what, counts in ("the categories", values), ("the words and word pieces", terms):
        # The largest come first, since they are the likeliest to tell something about a person.
        names = sorted(counts, key=counts.__getitem__, reverse=True)
        if names:
            parts.append(f"{what} of {listed([f'{shown(x)} ({counts[x]:,})' for x in names])}")
    return parts
