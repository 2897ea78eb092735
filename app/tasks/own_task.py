"""A user's own task: its rows in some files, and the account of it that is printed."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from app.tasks.own_files import MOST_LABELS, ROWS_FOR_DEV, OwnFiles, count_labels
from app.tasks.source import Grading
from app.tasks.splits import input_key
from data import Example
from plumbing.console import listed, say, warn
from plumbing.errors import CannotScore
from plumbing.files import text_digest


@dataclass
class OwnTask:
    """Serves one task as DataFolder serves the built-in ones."""

    data: OwnFiles
    metric: str | None = None
    part: tuple[int, int] | None = None  # (2, 7) is the second of seven parts
    learnt_labels: Collection[str] = ()  # those of a part that is learnt, wherever they stand in the file by now
    taught: Collection[str] = ()  # the input_key() of each example that its weights have seen
    other_parts: Mapping[int, Collection[str]] = field(default_factory=dict)  # the labels of those that are learnt

    def free_labels(self) -> list[str]:
        """Those that no learnt part has, in the order of the file."""
        taken = set(self.learnt_labels).union(*self.other_parts.values())
        return list(dict.fromkeys(row.answers[0] for row in self.data.training_file if row.answers[0] not in taken))

    def labels_of_part(self, number: int, n_parts: int) -> Collection[str]:
        """The free labels are cut evenly among the parts that are still to be learnt."""
        labels = self.free_labels()
        path = self.data.files["train"]
        to_learn = [n for n in range(1, n_parts + 1) if n not in self.other_parts]
        if not self.data.is_closed:
            advice = "Leave out --parts, or if they are labels, add --labels closed."
            raise CannotScore(f"{path} has open answers, so it cannot be cut into parts. {advice}")
        if len(to_learn) > len(labels):
            raise CannotScore(
                f"{path} has {len(labels)} labels for {len(to_learn)} parts to learn. Give fewer --parts."
            )
        size, left_over = divmod(len(labels), len(to_learn))
        start, end = (n * size + min(n, left_over) for n in (to_learn.index(number), to_learn.index(number) + 1))
        return labels[start:end]

    def labels_in_no_part(self) -> list[str]:
        """Those that the training file has gained since all the parts were learnt."""
        is_complete = self.part and self.learnt_labels and len(self.other_parts) == self.part[1] - 1
        return self.free_labels() if is_complete else []

    def untaught_rows(self, split: str) -> list[Example]:
        """Rows whose label no part has, or will have. They are dealt out among the parts, to count evenly in a mean."""
        if not self.part:
            return []
        labels = set(self.learnt_labels).union(*self.other_parts.values(), self.free_labels())
        labels -= set(self.labels_in_no_part())
        number, n_parts = self.part
        return [row for row in self.data.splits[split] if row.answers[0] not in labels][number - 1 :: n_parts]

    @cached_property
    def rows_of_part(self) -> dict[str, list[Example]]:
        if not self.part:
            return self.data.splits
        own = set(self.learnt_labels or self.labels_of_part(*self.part))
        return {split: [row for row in rows if row.answers[0] in own] for split, rows in self.data.splits.items()}

    @cached_property
    def splits(self) -> dict[str, list[Example]]:
        """An input that is taught, or was, is never scored."""
        if self.data.is_older:
            return self.rows_of_part
        taught = {*self.taught, *map(input_key, self.rows_of_part["train"])}
        unseen = {
            split: [row for row in self.rows_of_part[split] if input_key(row) not in taught]
            for split in ("dev", "test")
        }
        return self.rows_of_part | unseen

    def n_left_out(self, split: str) -> int:
        return len(self.rows_of_part[split]) - len(self.splits[split])

    def read(self, task: str, split: str) -> list[Example]:
        if rows := self.splits[split]:
            return rows
        path = self.data.files["train"]
        more_files = f"name more files, as in --tasks {task}=TRAIN,DEV,TEST."
        if self.rows_of_part[split]:
            raise CannotScore(f"All {split} inputs of {task} are also in train. Give it {split} rows of their own.")
        if self.data.splits[split]:
            raise CannotScore(f"{task} has no {split} example of any of its labels. Add some, or give fewer --parts.")
        if split not in self.data.splits_held_out:
            raise CannotScore(
                f"{path} gave up no {split} split, having under {ROWS_FOR_DEV:,} rows. "
                f"For one, train with --split {split} --redo {task}, or {more_files}"
            )
        if self.data.is_closed and max(count_labels(self.data.training_file).values()) == 1:
            raise CannotScore(
                f"{path} has each label only once, so no row can be held out for a {split} split. "
                f"If its answers are free text, add --labels open. Or add rows, or {more_files}"
            )
        raise CannotScore(
            f"{path} has too few different contexts to hold out a {split} split. Add rows, or {more_files}"
        )

    def origin(self, task: str, split: str) -> str:
        return "own"

    def grading(self, task: str) -> Grading:
        counts = count_labels(self.splits["train"])
        closed = self.data.is_closed
        if closed and len(counts) > MOST_LABELS:
            raise CannotScore(
                f"{self.data.files['train']} has {len(counts):,} labels, and a task can have {MOST_LABELS:,}. "
                "Merge some, or split the file, or to teach them as free text, add --labels open."
            )
        usual = ["em", "macro_f1"] if closed else ["token_f1", "nf1", "em"]
        metrics = dict.fromkeys([*filter(None, [self.metric]), *usual])
        labels = sorted(counts, key=lambda answer: (-counts[answer], answer)) if closed else []
        return Grading(tuple(metrics), tuple(labels), self.fingerprint)

    @cached_property
    def fingerprint(self) -> str:
        """Of the training rows, whatever --limit takes of them."""
        rows = [{"context": e.context, "question": e.question, "answers": e.answers} for e in self.splits["train"]]
        return text_digest(json.dumps(rows))

    def check(self, task: str, *splits: str) -> None:
        """Read the files now, and say what was understood, so that a fault shows before any work is done."""
        for split in splits:
            self.read(task, split)
        first = self.splits["train"][0]
        grading = self.grading(task)
        data = self.data
        scored = splits[-1]
        sizes = {split: len(self.splits[split]) for split in ("train", "dev", "test")}
        counts = [f"{n:,} {split}{' (held out)' * (split not in data.files)}" for split, n in sizes.items() if n]
        kind = f"{len(labels)} labels ({listed(labels)})" if (labels := grading.labels) else "free text"
        example = listed(filter(None, [first.context, first.question]), width=70)
        lines = [
            *data.notes,
            f"examples: {', '.join(counts)}",
            f"the first: {example} -> {listed(first.answers[:1], width=70)}",
            f"answers: {kind}; metric: {grading.metrics[0]}",
        ]
        say("\n  ".join([f"{task}:", *lines]))
        if left_out := self.n_left_out(scored):
            warn(f"{task}: {left_out:,} {scored} inputs are also in train, so they are left out of the score")
        if not self.part or self.part[0] == 1:  # the other parts have the same files
            for warning in [*data.warnings, *data.misfits(scored)]:
                warn(f"{task}: {warning}")
