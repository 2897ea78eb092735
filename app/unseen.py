"""Which of a task's rows a score is made from. An input that the weights in use were taught is never among them."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from app.run.card import Card
from app.run.facts import BY_CONTEXT, NAMED, PROBE_SIZE, Way
from app.run.sources import Sources
from app.run.texts import Rows
from app.tasks.builtin import CORPORA
from app.tasks.source import DataStamp, load, stamp
from app.tasks.splits import input_key, subset
from data import Example
from plumbing.errors import CannotScore


class Scored(NamedTuple):
    examples: list[Example]
    data: DataStamp
    left_out: int
    untaught: int = 0  # the last so many have a label that no part was taught


def may_overlap(one: str, other: str) -> bool:
    """Among the built-in tasks, no two share an input."""
    return one not in CORPORA or other not in CORPORA


def without(task: str, split: str, examples: Sequence[Example], taught: Collection[str]) -> list[Example]:
    if not (left := [example for example in examples if not taught or input_key(example) not in taught]):
        raise CannotScore(f"All {split} inputs of {task} are taught in another task. Give it {split} rows of its own.")
    return left


class Unseen:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.run = sources.run
        self.to_come: dict[
            str, Card
        ] = {}  # the tasks that this command will learn, so that all stages have the same rows
        self.found: dict[tuple[object, ...], Scored] = {}  # which therefore stay right through a command

    @property
    def cards(self) -> dict[str, Card]:
        return self.run.cards | self.to_come

    def taught_to(self, task: str, card: Card) -> Collection[str]:
        if card.taught is not None:
            return card.taught
        with suppress(CannotScore):
            return set(map(input_key, load(self.sources.last(task, False), task, "train", card.settings.limit)[0]))
        return ()

    def taught_in(self, task: str, others: Sequence[str], cards: Mapping[str, Card]) -> set[str]:
        """What some other tasks would pass on to this one with their weights."""
        own = (self.taught_to(other, cards[other]) for other in others if may_overlap(task, other))
        return set[str]().union(*own, *(cards[other].inherited or () for other in others))

    def inherited(self, card: Card, others: Sequence[str], cards: Mapping[str, Card]) -> tuple[str, ...] | None:
        """For its card, if it starts from those others or builds on them."""
        return tuple(sorted(self.taught_in(card.task, others, cards).union(card.inherited or ()))) or None

    def taught_elsewhere(self, task: str, card: Card) -> set[str]:
        others = [other for other in self.cards if other != task] * self.run.shares_weights
        return self.taught_in(task, others, self.cards).union(card.inherited or ())

    def rows(self, task: str, way: Way) -> Rows:
        """Those that the run keeps. Only a split that it has never had is read, and from then on it is kept."""
        rows = self.run.kept(task, way.split)
        if not rows or (rows.most and not (way.rows and way.rows <= rows.most)):
            rows = self.sources.rows(task, self.sources.last(task), way.split)
            self.run.keep(task, self.run.cards[task].sha256, way.split, rows)
        return rows

    def of(self, task: str, way: Way, rows: Rows | None = None) -> Scored:
        rows = rows or self.rows(task, way)
        if (key := (task, self.run.cards[task].sha256, self.run.shares_weights, way, rows.stamp)) not in self.found:
            self.found[key] = (self.named if way.asking == NAMED else self.unnamed)(task, way, rows)
        return self.found[key]

    def named(self, task: str, way: Way, rows: Rows) -> Scored:
        card = self.run.cards[task]
        left = without(task, way.split, rows.examples, self.taught_elsewhere(task, card))
        examples = subset(subset(left, card.settings.limit), way.rows)
        return Scored(examples, stamp(rows.origin, examples), rows.left_out + len(rows.examples) - len(left))

    def unnamed(self, task: str, way: Way, rows: Rows) -> Scored:
        """An input can then go to any task, and the router has seen what each was taught."""
        named = self.of(task, replace(way, asking=NAMED), rows)
        taught: dict[str, set[str]] = {}  # by the question that a task supplies where an input has none
        for other, card in self.cards.items():
            if other != task and may_overlap(task, other):
                taught.setdefault(card.form.question or "", set()).update(self.taught_to(other, card))
        examples = named.examples
        for question, keys in taught.items():
            forms = [
                (e, replace(e, question=question) if way.asking == BY_CONTEXT or not e.question else e)
                for e in examples
            ]
            examples = [example for example, put in forms if keys.isdisjoint(map(input_key, (example, put)))]
        if not examples:
            raise CannotScore(f"All scored inputs of {task} are taught in another task. Give it rows of its own.")
        untaught = subset(rows.untaught, math.ceil(len(rows.untaught) * len(named.examples) / len(rows.examples)))
        left_out = named.left_out + len(named.examples) - len(examples)
        return Scored(examples + untaught, stamp(rows.origin, examples + untaught), left_out, len(untaught))

    def probe(self, task: str, way: Way) -> Scored:
        """A few of those that are scored with the task named."""
        named = self.of(task, way)
        examples = subset(named.examples, PROBE_SIZE)
        return Scored(examples, stamp(named.data.origin, examples), 0)
