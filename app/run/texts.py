"""A run's files of text: the rows that it keeps, its predictions, and LAMOL's replay."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path

from app.run.envelope import build, entries_of, without_none
from app.run.facts import Kept, Way
from app.tasks.metrics import all_marks
from app.tasks.source import DataStamp, Source, stamp
from data import Example
from lamol import Replayed
from plumbing.errors import BadFile, with_advice
from plumbing.files import read_json_lines, text_digest, write_json_lines

REMAKE = "Delete it, and it will be made anew."


@dataclass(frozen=True)
class Rows:
    """A whole split of a task's, without the inputs that the task itself was taught."""

    examples: list[Example]
    origin: str
    untaught: list[Example] = field(default_factory=list)  # a part's share of those whose label is in no part
    left_out: int = 0
    most: int | None = None  # if these are only some: as many as can be drawn from them as from the whole

    @staticmethod
    def of(source: Source, task: str, split: str) -> "Rows":
        examples = source.read(task, split)
        return Rows(examples, source.origin(task, split), source.untaught_rows(split), source.n_left_out(split))

    @cached_property
    def stamp(self) -> DataStamp:
        return stamp(self.origin, self.examples + self.untaught)

    def as_kept(self, task: str, weights: str, split: str) -> Kept:
        return Kept(task, weights, split, self.stamp.sha256, self.origin, len(self.untaught), self.left_out, self.most)


def rows_path(run_folder: Path, kept: Kept) -> Path:
    """Named after its content, so that it is written once."""
    return run_folder / "rows" / Path(f"{kept.task}+{kept.split}+{kept.sha256[:8]}.jsonl").name


def save_rows(path: Path, rows: Rows) -> None:
    write_json_lines(path, (without_none(vars(row)) for row in rows.examples + rows.untaught), rows.stamp.is_private)


def read_rows(path: Path, kept: Kept) -> Rows:
    with with_advice("Restore it from a copy. Or delete it, and the task's own file is read again."), entries_of(path):
        examples = [build(Example, row) for row in read_json_lines(path)]
        end = len(examples) - kept.n_untaught
        rows = Rows(examples[:end], kept.origin, examples[end:], kept.left_out, kept.most)
        if rows.stamp.sha256 != kept.sha256:
            raise BadFile(f"{path} no longer has the rows that were kept")
    return rows


@dataclass(frozen=True)
class Answers:
    examples: Sequence[Example]
    predictions: Sequence[str]
    sent_to: Sequence[str | None]  # with no task named, where each example went

    @cached_property
    def digest(self) -> str:
        return text_digest(json.dumps([stamp("", self.examples).sha256, self.predictions, self.sent_to]))[:16]


def predictions_name(task: str, way: Way, aside: str = "") -> str:
    """Answers that results.json does not show stand `aside`, where they would take the place of those that it does."""
    marks = [way.split * (way.split != "test"), f"top{way.top_k}" * (way.top_k > 1)] * ("probe" not in way.asking)
    return "+".join(filter(None, [task, *marks, way.asking, aside])) + ".jsonl"


def save_answers(path: Path, private: bool, metrics: Sequence[str], answers: Answers) -> None:
    lines = []
    graded = all_marks(answers.examples, answers.predictions)
    for example, task, text, marks in zip(answers.examples, answers.sent_to, answers.predictions, graded, strict=True):
        own = {name: round(float(marks[name]), 4) for name in ("em", *metrics) if name in marks}  # macro_f1 has none
        lines.append(without_none(vars(example) | {"task": task, "prediction": text, "marks": own}))
    write_json_lines(path, lines, private)


def read_answers(path: Path) -> Answers:
    """Empty if there are none, or if the file has been spoilt. A score whose answers are gone is measured again."""
    try:
        with entries_of(path):
            rows = read_json_lines(path)
            examples = [build(Example, row) for row in rows]
            return Answers(examples, [row["prediction"] for row in rows], [row.get("task") for row in rows])
    except (BadFile, FileNotFoundError, PermissionError):
        return Answers([], [], [])


def replay_path(run_folder: Path, task: str) -> Path:
    return run_folder / "replay" / f"{task}.jsonl"


def is_replayed(item: object) -> bool:
    """Not by its class, since --method runs lamol.py anew."""
    return list(getattr(item, "__dataclass_fields__", ())) == [each.name for each in fields(Replayed)]


def save_replay(path: Path, private: bool, replay: Iterable[Replayed]) -> None:
    write_json_lines(path, map(vars, replay), private)


def read_replay(path: Path) -> list[Replayed]:
    keys = [each.name for each in fields(Replayed) if each.type is str]
    with with_advice(REMAKE):
        rows = read_json_lines(path)
        for number, row in enumerate(rows, start=1):
            if not isinstance(row, dict) or not all(isinstance(row.get(key), str) for key in keys):
                raise BadFile(f"{path}, example {number}: expected text under {', '.join(keys)}")
    return [build(Replayed, row) for row in rows]
