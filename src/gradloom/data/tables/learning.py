"""Makes the data set for a new model: infers the columns, divides the rows and fits the scales."""

import copy
import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.data.tables.assembly import (
    Encoding,
    OtherUse,
    TableDataset,
    assemble,
    giveaway_warning,
)
from gradloom.data.tables.columns import Column, TextColumn, texts_in
from gradloom.data.tables.folds import Fold, divide_for
from gradloom.data.tables.giveaways import find_giveaways
from gradloom.data.tables.inference import Decision, decide
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import Quantities, typical_size
from gradloom.data.tables.personal import People
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.row_keys import RowKeys
from gradloom.data.tables.sentences import Sentences
from gradloom.data.tables.several_targets import SeveralTargets, Target, joined
from gradloom.data.tables.spelling import Spelling
from gradloom.data.tables.splits import (
    RANDOM,
    Division,
    Rule,
    at_random,
    divide,
    inferred_rules,
    requested_rule,
)
from gradloom.data.tables.stored import to_json
from gradloom.data.tables.survey import Input, Survey
from gradloom.data.tables.targets import Answers, NumberTarget, OneTarget
from gradloom.data.tables.task import Classes, read_target
from gradloom.data.tables.text_pruning import pruned
from gradloom.data.tables.time_order import in_time_order
from gradloom.data.tables.trends import treat_clocks
from gradloom.data.tables.wording import counted, listed, option, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError

# The split with which a checkpoint from before tables were examined resumes. Its run drew rows at
# random and took every column as it came, and it can go on only with the same features.
AS_OLDER_RUN = "as in 0.1.0"


@dataclass(frozen=True)
class SplitOptions:
    """What the user said about validation."""

    split: str | Rule | None
    fraction: float | None
    seed: int
    validation_data: Any
    folds: int = 0
    fold: Fold | None = None  # the one that is being made

    @property
    def as_older_run(self) -> bool:
        return self.split == AS_OLDER_RUN

    def rule(self, survey: Survey) -> Rule | None:
        if self.split is None or isinstance(self.split, Rule):
            return self.split
        return requested_rule(self.split, survey)


def learn(
    found: Table,
    target_columns: list[int],
    chosen: dict[int, str],
    spelling: Spelling,
    task: str | None,
    options: SplitOptions,
    sentences: Sentences,
) -> TableDataset:
    """`chosen` has the types that the user gave to columns, "ignored" among them."""
    reads = {found.names[at]: read_target(found, at, spelling, task) for at in target_columns}
    answers = _fitted_target(found, reads, slice(None))[1]
    types = {at: chosen.get(at) for at in range(len(found.names)) if at not in target_columns}
    people = None if options.as_older_run else People.of(found, types, spelling)

    def decide_on(rows: Array) -> tuple[dict[int, Decision], list[str]]:
        own = copy.copy(found)
        own.notes = list(found.notes)
        return decide(own, types, answers.positions[rows], spelling, people), own.notes

    # The split depends on what the columns are, so they are first fitted to a random one.
    first = at_random(answers.strata, options.fraction, options.seed)
    decisions, notes = decide_on(first.train)
    inputs = {at: Input(d.type, d.values) for at, d in _used(found, decisions).items()}
    survey = Survey(found, target_columns, answers.positions, answers.strata, inputs, spelling)
    keys = RowKeys([one.values for one in inputs.values()], answers)
    rule, other, division = _divide(survey, keys, options, first)
    # Every fold is divided now, so that too many folds are refused before any training.
    for number in range(options.folds):
        divide_for(Fold(number, options.folds), survey, rule, options.seed, keys.originals())

    sorted_by = rule.columns
    order = in_time_order(survey, sorted_by) if rule.kind == "time" else None
    if options.validation_data is not None:
        rule, other, division = Rule("file"), None, Division.of_everything(len(survey))
    # After a split by time the model learns the latest rows too, so it keeps their categories.
    if rule.kind != "time" and not np.array_equal(division.train, first.train):
        decisions, notes = decide_on(division.train)
    at_the_end: dict[int, Column] = {}
    if order is not None and len(division.train) > 2:
        decisions, at_the_end = treat_clocks(
            survey, decisions, sorted_by, order, len(division.train), set(chosen)
        )
    if rule.kind == "group" and len(rule.columns) == 1 and len(_used(found, decisions)) > 1:
        for column in set(rule.columns) & set(inputs) - set(chosen):
            decisions[column] = Decision("identifier", "not used: new rows will have new values")
    found.notes = notes

    target, answers = _fitted_target(found, reads, answers.positions[division.train])
    decisions = _with_settled_texts(survey, decisions, chosen, answers, division.train, sentences)
    used = _used(found, decisions)
    columns, read_values = tuple(d.column for d in used.values()), [d.values for d in used.values()]
    stored = to_json((columns, target, spelling.missing, spelling.keep_case, None))
    has_vectors = any(isinstance(x, TextColumn) and x.centre for x in columns)
    encoder = sentences.encoder if has_vectors else None
    of_encoder: dict[str, Any] = (
        {"encoder": encoder.config, "arrays": encoder.arrays} if encoder else {}
    )
    if list(map(id, read_values)) != [id(one.values) for one in inputs.values()]:
        keys = RowKeys(read_values, answers)
    giveaways = find_giveaways(survey, set(used) - set(rule.columns), order)
    dataset = assemble(
        Encoding(found, read_values, answers, keys),
        TablePreprocessing(*stored, **of_encoder),
        {found.names[column]: decision for column, decision in decisions.items()},
        rule,
        division,
        options.seed,
        validation_data=options.validation_data,
        refit_columns=at_the_end.values(),
        warnings=[*sentences.notes, *(giveaway_warning(found.names[x]) for x in giveaways[:3])],
    )

    def learn_again(split: Rule, fold: Fold | None = None) -> TableDataset:
        own = SplitOptions(split, None, options.seed, None, fold=fold)
        return learn(copy.copy(found), target_columns, chosen, spelling, task, own, sentences)

    if rule.kind != "file":
        line = f"\n{options.folds} more models will cross-validate it." if options.folds else ""
        dataset = dataclasses.replace(
            dataset,
            for_fold=functools.partial(learn_again, rule),
            fold_count=options.folds,
            description=dataset.description + line,
        )
    if other is None:
        return dataset
    again = functools.partial(learn_again, other)
    name, groups = ("known", rule.columns) if other == RANDOM else ("unseen", other.columns)
    use = OtherUse(name, tuple(found.names[column] for column in groups), again)
    groups_of = listed([shown(column) for column in use.columns])
    line = f"A second model will give the score for {name} values of {groups_of}."
    return dataclasses.replace(dataset, other_use=use, description=f"{dataset.description}\n{line}")


def _fitted_target(
    found: Table, reads: dict[str, Classes | Quantities], positions: Array | slice
) -> tuple[Target, Answers]:
    """A number is standardised over the table's rows at `positions`."""
    parts: list[OneTarget] = []
    each = []
    for name, read in reads.items():
        if isinstance(read, Classes):
            parts.append(read.target)
            each.append(read.answers)
            continue
        values = read.values[positions]
        values = values[~np.isnan(values)]
        mean, deviation = float(values.mean()), float(values.std()) or 1.0
        number = NumberTarget(name, mean, deviation, read.style, typical_size(values))
        parts.append(number)
        each.append(number.among(read.values))
    target = parts[0] if len(parts) == 1 else SeveralTargets(tuple(parts))
    return target, joined(target, each, found)


def _divide(
    survey: Survey, keys: RowKeys, options: SplitOptions, first: Division
) -> tuple[Rule, Rule | None, Division]:
    """The rule, the rule for another plausible use, and the rows. `first` is a random split."""
    originals = None if options.as_older_run else keys.originals()
    requested = RANDOM if options.as_older_run else options.rule(survey)
    rule, other = (requested, None) if requested else inferred_rules(survey, originals)
    if options.fold is not None:
        return rule, None, divide_for(options.fold, survey, rule, options.seed, originals)
    division = first
    if rule != RANDOM or originals is not None:
        nothing = np.zeros(len(survey), bool)
        division = divide(survey, rule, options.fraction, options.seed, originals, nothing)
    if len(division.held_out) and len(division.train):
        return rule, other, division
    if options.validation_data is not None:
        return RANDOM, None, first
    if rule == RANDOM:
        classes = " and no class twice" if survey.has_classes else ""
        cause, remedy = (
            f"only {counted(len(survey), 'row')} with a target{classes}",
            "Add more rows",
        )
    else:
        cause = f"too few different {'groups' if rule.kind == 'group' else 'rows'}"
        remedy = f"Add more, or pass {option('split', 'random')}"
    raise DataError(
        f"{survey.table.name} has {cause}, so none can be held out to validate on. {remedy}."
    )


def _with_settled_texts(
    survey: Survey,
    decisions: dict[int, Decision],
    chosen: dict[int, str],
    answers: Answers,
    train: Array,
    sentences: Sentences,
) -> dict[int, Decision]:
    """A text that adds little to the other columns is pruned. Any other may get the encoder."""
    others = [d for d in decisions.values() if d.column and d.type != "text"]
    rows, targets = answers.positions[train], answers.targets[train]
    settled = dict(decisions)
    for at, text in decisions.items():
        if text.type != "text":
            continue
        if others and at not in chosen:
            settled[at] = pruned(text, others, rows, targets)
        if settled[at] is text and sentences.is_on:
            texts = texts_in(survey.table, at, survey.spelling)
            settled[at] = sentences.decide(text, texts, others, rows, targets)
    return settled


def _used(found: Table, decisions: dict[int, Decision]) -> dict[int, Decision]:
    if used := {column: decision for column, decision in decisions.items() if decision.column}:
        return used
    if not decisions:
        raise DataError(
            f"{found.name} has only the one column {shown(found.names[0])}, and none to predict it "
            f"from. If it has more, say what separates them, as in {option('delimiter', ';')}."
        )
    reasons = [f"{shown(found.names[at])} ({d.details or d.type})" for at, d in decisions.items()]
    raise DataError(
        f"{found.name} has no column to learn from: {listed(reasons)}. Add one, or insist on a "
        f"type, as in {option('types', {found.names[next(iter(decisions))]: 'text'})}."
    )
