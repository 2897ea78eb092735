"""What the commands ask of a task's files, whether it is built in or a user's own."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from app.tasks.splits import subset
from data import Example
from plumbing.files import text_digest


@dataclass(frozen=True)
class DataStamp:
    """Enough to tell later whether some examples have changed."""

    origin: str  # sample, published, custom or own
    examples: int
    sha256: str

    @property
    def is_private(self) -> bool:
        return self.origin in ("own", "custom")


@dataclass(frozen=True)
class Grading:
    metrics: tuple[str, ...]  # the main one first
    labels: tuple[str, ...] = ()  # the commonest first, if the answers are a closed set
    fingerprint: str | None = None  # of an own task's training rows, by which a run knows their file again


class Source(Protocol):
    def read(self, task: str, split: str) -> list[Example]: ...

    def origin(self, task: str, split: str) -> str: ...

    def grading(self, task: str) -> Grading: ...

    def n_left_out(self, split: str) -> int:
        """The examples that are never scored, since they were taught."""

    def untaught_rows(self, split: str) -> list[Example]:
        """Those that count as wrong when no task is named, since no part has their label."""

    def check(self, task: str, *splits: str) -> None: ...


def stamp(origin: str, examples: Sequence[Example]) -> DataStamp:
    rows = [(e.context, e.question, e.answers, e.dialogue, e.turn) for e in examples]  # stored digests are of these
    return DataStamp(origin, len(examples), text_digest(json.dumps(rows)))


def load(source: Source, task: str, split: str, limit: int | None = None) -> tuple[list[Example], DataStamp]:
    examples = subset(source.read(task, split), limit)
    return examples, stamp(source.origin(task, split), examples)
