"""What the commands ask of a task's files, whether it is built in or a user's own."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from app.tasks.splits import input_key, subset
from data import Example
from plumbing.errors import CannotScore
from plumbing.files import text_digest


@dataclass(frozen=True)
class DataStamp:
    """Enough to tell later whether some examples have changed."""

    origin: str  # sample, published, custom or own
    examples: int
    sha256: str


@dataclass(frozen=True)
class Grading:
    metrics: tuple[str, ...]  # the main one first
    labels: tuple[str, ...] = ()  # the commonest first, if the answers are a closed set
    fingerprint: str | None = None  # of an own task's training rows, by which a run knows a file that has moved


class Source(Protocol):
    def read(self, task: str, split: str) -> list[Example]: ...

    def origin(self, task: str, split: str) -> str: ...

    def grading(self, task: str) -> Grading: ...

    def n_left_out(self, split: str) -> int:
        """The examples that are never scored, since they were taught."""

    def check(self, task: str, *splits: str) -> None: ...


def stamp(origin: str, examples: Sequence[Example]) -> DataStamp:
    rows = [(e.context, e.question, e.answers, e.dialogue, e.turn) for e in examples]  # stored digests are of these
    return DataStamp(origin, len(examples), text_digest(json.dumps(rows)))


def load(
    source: Source, task: str, split: str, limit: int | None = None, taught: Collection[str] = ()
) -> tuple[list[Example], DataStamp]:
    """`taught` has the input_key() of each example to leave out, since the weights know it from another task."""
    examples = source.read(task, split)
    if taught and not (examples := [example for example in examples if input_key(example) not in taught]):
        raise CannotScore(f"All {split} inputs of {task} are taught in another task. Give it {split} rows of its own.")
    examples = subset(examples, limit) if limit else examples
    return examples, stamp(source.origin(task, split), examples)
