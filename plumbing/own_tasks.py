"""A user's own task: its splits, what kind of answers it has, and the account of both that is printed."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from plumbing.columns import Columns, account, read_entries
from plumbing.corpora import CannotScore
from plumbing.files import BadFile
from plumbing.formats import Row
from plumbing.process import say, warn
from plumbing.splits import describe, hold_out, merge_answers
from plumbing.task_names import Files

MOST_LABELS = 1000
MOST_SEEN_ONCE = 0.05  # the share of answers that occur once is about the chance that the next is new (Good 1953)


def short(text: str, width: int = 70) -> str:
    return repr(text if len(text) <= width else text[: width - 3] + "...")


@dataclass
class OwnSource:
    """Serves one task as corpora.Source serves the built-in ones. The files are read once."""

    files: Files
    columns: Columns
    labels: str | None = None  # "closed" or "open", where the data is not to decide
    metric: str | None = None
    notes: list[str] = field(default_factory=list)  # on how the files were read

    def read_file(self, path: Path) -> list[Row]:
        if not path.is_file():
            raise CannotScore(f"{path} is missing. If it has moved, give train.py or lamol.py --tasks NAME=NEW_PATH.")
        try:
            columns, entries = read_entries(path, self.columns)
        except BadFile as error:
            raise CannotScore(f"{error}.") from None
        self.notes.append(account(path, columns, entries))
        answered = [entry for entry in entries if entry.answers]
        oddities = {
            "without an answer, left out": [entry for entry in entries if not entry.answers],
            "without an input, left out": [entry for entry in answered if not entry.context and not entry.question],
            "with a question alone": [e for e in answered if "context" in columns and e.question and not e.context],
        }
        for what, some in oddities.items():
            if some:
                self.notes.append(f"{path.name}: {len(some):,} {what} (first: {some[0].record.place})")
        rows = [  # a lone question is the context
            {"context": e.context or e.question, "question": e.question if e.context else "", "answers": e.answers}
            for e in answered
            if e.context or e.question
        ]
        if not rows:
            raise CannotScore(
                f"{account(path, columns, entries)}, but no row has both an input and an answer. "
                "Fill them in, or choose other columns with --columns."
            )
        return rows

    @cached_property
    def splits(self) -> dict[str, list[Row]]:
        self.notes.clear()
        rows = {split: self.read_file(Path(path)) for split, path in self.files.items()}
        rows |= hold_out(rows["train"], [split for split in ("test", "dev") if split not in rows])
        return {split: rows[split] if split == "train" else merge_answers(rows[split]) for split in rows}

    def read(self, task: str, split: str) -> list[Row]:
        if not self.splits[split]:
            raise CannotScore(
                f"{self.files['train']} has too few different contexts to hold out a {split} split. "
                f"Add rows, or name more files, as in --tasks {task}=TRAIN,DEV,TEST."
            )
        return self.splits[split]

    def describe(self, task: str, split: str, examples: list[Any]) -> dict[str, Any]:
        return describe("own", examples)

    def grading(self, task: str) -> dict[str, Any]:
        """The metrics, best first, and the labels, commonest first, if the answers are a closed set."""
        taught = {(row["context"], row["question"], row["answers"][0]) for row in self.splits["train"]}
        counts = Counter(answer for *_, answer in taught)
        seen_once = sum(count == 1 for count in counts.values())
        closed = len(counts) <= MOST_LABELS and seen_once <= MOST_SEEN_ONCE * len(taught)
        closed = closed if self.labels is None else self.labels == "closed"
        if closed and len(counts) > MOST_LABELS:
            raise CannotScore(f"{task} has more than {MOST_LABELS:,} different answers. Leave out --labels closed.")
        metrics = dict.fromkeys([*filter(None, [self.metric]), *(["em"] if closed else ["nf1", "em"])])
        labels = sorted(counts, key=lambda answer: (-counts[answer], answer)) if closed else None
        return {"metrics": list(metrics), "labels": labels, "fingerprint": self.fingerprint()}

    def fingerprint(self) -> str:
        """Of the training rows, whatever --limit takes of them. By it a run knows a file that has moved."""
        return self.describe("", "train", self.splits["train"])["sha256"]

    def check(self, task: str, *splits: str) -> None:
        """Read the files now, and say what was understood, so that a fault shows before any work is done."""
        for split in splits:
            self.read(task, split)
        first = self.splits["train"][0]
        grading, held_out = self.grading(task), {True: "", False: " (held out)"}
        counts = [f"{len(self.splits[s]):,} {s}{held_out[s in self.files]}" for s in ("train", "dev", "test")]
        inputs = {split: {(row["context"], row["question"]) for row in self.splits[split]} for split in self.splits}
        seen = len(inputs["train"] & inputs[splits[-1]])
        labels = grading["labels"] or []
        listed = ", ".join(short(label, 30) for label in labels[:5]) + (", ..." if len(labels) > 5 else "")
        kind = f"{len(labels)} labels ({listed})" if labels else "free text"
        example = " ".join(short(first[part]) for part in ("context", "question") if first[part])
        lines = [
            *self.notes,
            f"examples: {', '.join(counts)}" + (f"; {seen:,} {splits[-1]} inputs are also in train" if seen else ""),
            f"the first: {example} -> {short(first['answers'][0])}",
            f"answers: {kind}; metric: {grading['metrics'][0]}",
        ]
        say("\n  ".join([f"{task}:", *lines]))
        spellings: dict[str, str] = {}
        for label in labels:
            if (other := spellings.setdefault(" ".join(label.casefold().split()), label)) != label:
                warn(f"{task}: {short(other)} and {short(label)} count as two labels. If they are one, respell it")
