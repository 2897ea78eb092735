"""A user's own task: its splits, what kind of answers it has, and the account of both that is printed.

A task's files are read together, so that its labels are spelt alike, and what does not fit between them is told.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from app.tasks.columns import Columns, account, read_entries, respell
from app.tasks.names import Files
from app.tasks.records import NoAnswers, counted
from app.tasks.source import Grading
from app.tasks.splits import hold_out, merge_answers
from data import Example
from plumbing.console import listed, say, warn
from plumbing.errors import BadFile, CannotScore
from plumbing.files import text_digest

MOST_LABELS = 1000
MOST_SEEN_ONCE = 0.05  # the share of answers that occur once is about the chance that the next is new (Good 1953)


def count_labels(rows: Iterable[Example]) -> Counter[str]:
    return Counter(answer for *_, answer in {(row.context, row.question, row.answers[0]) for row in rows})


@dataclass
class OwnSource:
    """Serves one task as DataFolder serves the built-in ones. The files are read once."""

    files: Files
    columns: Columns
    labels: str | None = None  # "closed" or "open", where the data is not to decide
    metric: str | None = None
    part: list[int] | None = None  # [2, 7] is the second of seven parts
    notes: list[str] = field(default_factory=list)  # on how the files were read
    warnings: list[str] = field(default_factory=list)

    def is_closed(self, rows: list[Example]) -> bool:
        counts = count_labels(rows)
        seen_once = sum(count == 1 for count in counts.values())
        by_the_data = len(counts) <= MOST_LABELS and seen_once <= MOST_SEEN_ONCE * counts.total()
        return by_the_data if self.labels is None else self.labels == "closed"

    def read_file(self, path: Path, taught: Collection[str] = ()) -> list[Example]:
        """`taught` holds the answers of the training file, if this is another."""
        if not path.is_file():
            raise CannotScore(f"{path} is missing. If it has moved, give train.py or lamol.py --tasks NAME=NEW_PATH.")
        notes: list[str] = []
        no_answers = (
            f"{path} has no answers, so it cannot be scored. Leave it out, with --tasks NAME={self.files['train']}, "
            "and answer it later with ask.py --file."
        )
        try:
            columns, entries = read_entries(path, self.columns, notes=notes, taught=taught)
        except BadFile as error:
            is_unlabelled = taught and isinstance(error, NoAnswers)
            raise CannotScore(f"{error}. Or {no_answers}" if is_unlabelled else f"{error}.") from None
        answered = [entry for entry in entries if entry.answers]
        oddities = {
            "without an answer, left out": [entry for entry in entries if not entry.answers],
            "without an input, left out": [entry for entry in answered if not entry.context and not entry.question],
            "with a question alone": [e for e in answered if "context" in columns and e.question and not e.context],
        }
        for what, some in oddities.items():
            notes += counted([entry.record.place for entry in some], what)
        rows = [  # a lone question is the context
            Example(e.context or e.question, e.question if e.context else "", e.answers)
            for e in answered
            if e.context or e.question
        ]
        if taught and not answered:
            raise CannotScore(no_answers)
        if not rows:
            raise CannotScore(
                f"{account(path, columns, entries)}, but no row has both an input and an answer. "
                "Fill them in, or choose other columns with --columns."
            )
        first, is_numbered = entries[0], all(name.isdecimal() for name in columns.values())
        if is_numbered and first.answers == rows[0].answers and self.starts_with_header(rows, taught):
            notes.append(f"{first.record.place} is taken for the header: no other row has {listed(first.answers)}")
            del entries[0], rows[0]
            spelling = respell({answer for row in rows for answer in row.answers}, taught)
            rows = [replace(row, answers=tuple(spelling[answer] for answer in row.answers)) for row in rows]
        self.notes.append(account(path, columns, entries))
        self.warnings += [f"{path.name}: {note}" for note in notes]
        return rows

    def starts_with_header(self, rows: list[Example], taught: Collection[str]) -> bool:
        """Numbered columns need no header, but may have one. Among closed labels, it shows by a label of its own."""
        first, *rest = rows
        others = {*taught, *(answer for row in rest for answer in row.answers)}
        is_alone = bool(rest) and first.answers[0] not in others
        return is_alone and self.is_closed(self.training_file if taught else rest)

    @cached_property
    def training_file(self) -> list[Example]:
        return self.read_file(Path(self.files["train"]))

    @cached_property
    def whole(self) -> dict[str, list[Example]]:
        """The splits of all the parts."""
        taught = {answer for row in self.training_file for answer in row.answers}
        rows = {split: self.read_file(Path(path), taught) for split, path in self.files.items() if split != "train"}
        rows |= hold_out(self.training_file, [split for split in ("test", "dev") if split not in rows])
        return {split: rows[split] if split == "train" else merge_answers(rows[split]) for split in rows}

    @cached_property
    def splits(self) -> dict[str, list[Example]]:
        if not self.part:
            return self.whole
        labels, (number, n_parts) = list(dict.fromkeys(row.answers[0] for row in self.training_file)), self.part
        if not self.is_closed(self.whole["train"]):
            advice = "Leave out --parts, or if they are labels, add --labels closed."
            raise CannotScore(f"{self.files['train']} has open answers, so it cannot be cut into parts. {advice}")
        if n_parts > len(labels):
            raise CannotScore(f"{self.files['train']} has {len(labels)} labels. Give --parts no more than that.")
        size, left_over = divmod(len(labels), n_parts)
        start, end = (n * size + min(n, left_over) for n in (number - 1, number))
        own = set(labels[start:end])
        return {split: [row for row in rows if row.answers[0] in own] for split, rows in self.whole.items()}

    def read(self, task: str, split: str) -> list[Example]:
        if not self.splits[split] and self.whole[split]:
            raise CannotScore(f"{task} has no {split} example of any of its labels. Add some, or give fewer --parts.")
        if not self.splits[split]:
            raise CannotScore(
                f"{self.files['train']} has too few different contexts to hold out a {split} split. "
                f"Add rows, or name more files, as in --tasks {task}=TRAIN,DEV,TEST."
            )
        return self.splits[split]

    def origin(self, task: str, split: str) -> str:
        return "own"

    def grading(self, task: str) -> Grading:
        counts, closed = count_labels(self.splits["train"]), self.is_closed(self.whole["train"])
        if closed and len(counts) > MOST_LABELS:
            raise CannotScore(f"{task} has more than {MOST_LABELS:,} different answers. Leave out --labels closed.")
        usual = ["em", "macro_f1"] if closed else ["token_f1", "nf1", "em"]
        metrics = dict.fromkeys([*filter(None, [self.metric]), *usual])
        labels = sorted(counts, key=lambda answer: (-counts[answer], answer)) if closed else []
        return Grading(tuple(metrics), tuple(labels), self.fingerprint())

    def fingerprint(self) -> str:
        """Of the training rows, whatever --limit takes of them."""
        rows = [{"context": e.context, "question": e.question, "answers": e.answers} for e in self.splits["train"]]
        return text_digest(json.dumps(rows))

    def check(self, task: str, *splits: str) -> None:
        """Read the files now, and say what was understood, so that a fault shows before any work is done."""
        for split in splits:
            self.read(task, split)
        first, grading = self.splits["train"][0], self.grading(task)
        counts = [
            f"{len(self.splits[s]):,} {s}{' (held out)' * (s not in self.files)}" for s in ("train", "dev", "test")
        ]
        kind = f"{len(labels)} labels ({listed(labels)})" if (labels := grading.labels) else "free text"
        example = listed(filter(None, [first.context, first.question]), width=70)
        lines = [
            *self.notes,
            f"examples: {', '.join(counts)}",
            f"the first: {example} -> {listed(first.answers[:1], width=70)}",
            f"answers: {kind}; metric: {grading.metrics[0]}",
        ]
        say("\n  ".join([f"{task}:", *lines]))
        if not self.part or self.part[0] == 1:  # the other parts have the same files
            for warning in [*self.warnings, *self.misfits(splits[-1])]:
                warn(f"{task}: {warning}")

    def misfits(self, scored: str) -> Iterable[str]:
        """What does not fit between the training rows and the `scored` ones, or among the labels."""
        train, rows = self.whole["train"], self.whole[scored]
        inputs = {(row.context, row.question) for row in train}
        if seen := sum((row.context, row.question) in inputs for row in rows):
            yield f"{seen:,} {scored} inputs are also in train, which flatters the score"
        if rows and any(row.question for row in train) != any(row.question for row in rows):
            yield f"of the train and {scored} rows, only one kind has questions"
        if not self.is_closed(train):
            return
        labels = count_labels(train)
        if unseen := [row.answers[0] for row in rows if not labels.keys() & row.answers]:
            some = listed(dict.fromkeys(unseen))
            yield f"{len(unseen):,} of {len(rows):,} {scored} examples have a label that training never saw: {some}"
        if untaught := dict.fromkeys(a for row in self.training_file for a in row.answers if a not in labels):
            yield f"{listed(untaught)} can never be taught: no training row has it as its first or only answer"
        spellings: dict[str, str] = {}
        for label in sorted(labels):
            if (other := spellings.setdefault(" ".join(label.casefold().split()), label)) != label:
                yield f"{listed([other])} and {listed([label])} count as two labels. If they are one, respell it"
