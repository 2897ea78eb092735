"""A user's files: their rows, their splits, and what kind of answers they have.

A task's files are read together, so that its labels are spelt alike, and what does not fit between them is told.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from app.tasks.columns import Columns, Entry, account, read_entries
from app.tasks.names import Files
from app.tasks.records import NoAnswers, Record, counted, fold
from app.tasks.spelling import merged_spellings, respell
from app.tasks.splits import folded, hold_out, merge_answers
from data import Example
from plumbing.console import listed
from plumbing.errors import BadFile, CannotScore

MOST_LABELS = 1000
MOST_SEEN_ONCE = 0.05  # the share of answers that occur once is about the chance that the next is new (Good 1953)
LABEL_COLUMNS = ("label", "labels", "category")
# As Python, numpy and JSON write a list, alone or as SQuAD's {"text": [...]}.
PRINTED_LIST = re.compile(r"""(?s)\[(\s*["'{].*|[-\d.,\s]*)\]|array\(\[.*\)|\{.*["']text["']: (array\()?\[.*\}""")
ROWS_FOR_DEV = 1000  # a smaller file gives up no dev split unless one is asked for
# A stored task keeps the rules that its files were read by. Those before today's differ in this:
# 1 drops a chat's tool calls, respells all numbers, and takes too many labels for free text. 0 also splits otherwise.
READING = 2
ParsedFiles = dict[str, tuple[Columns, list[Entry], list[str]]]  # with the notes on each, by how it was parsed


def count_labels(rows: Iterable[Example]) -> Counter[str]:
    return Counter(answer for *_, answer in {(row.context, row.question, row.answers[0]) for row in rows})


def look_swapped(rows: list[Example]) -> bool:
    """Whether the inputs look like labels, and the answers like their texts."""
    inputs = {(row.context, row.question) for row in rows}
    answers = {row.answers[0] for row in rows}
    return (
        2 * len(inputs) <= len(answers)
        and sum(2 * len(row.context + row.question) - len(row.answers[0]) for row in rows) < 0
    )


@dataclass
class OwnFiles:
    """They are read once, however many parts they are cut into."""

    files: Files
    columns: Columns
    labels: str | None = None  # "closed" or "open", where the data is not to decide
    held_out: tuple[str, ...] | None = None  # the splits that come out of the training file, if that is settled
    wants_dev: bool = False
    reading: int = READING
    parsed: ParsedFiles = field(default_factory=dict, repr=False)
    notes: list[str] = field(default_factory=list)  # on how the files were read
    warnings: list[str] = field(default_factory=list)
    answer_columns: dict[Path, str] = field(default_factory=dict)

    @property
    def is_older(self) -> bool:
        return self.reading == 0

    def would_be_closed(self, rows: list[Example], column: str = "") -> bool:
        counts = count_labels(rows)
        repeat = sum(count == 1 for count in counts.values()) <= MOST_SEEN_ONCE * counts.total()
        fit = len(counts) <= MOST_LABELS
        by_the_data = (fit and repeat) or (column in LABEL_COLUMNS and (fit or self.reading >= 2))
        return by_the_data if self.labels is None else self.labels == "closed"

    @cached_property
    def is_closed(self) -> bool:
        if self.labels:
            return self.labels == "closed"
        if self.is_older:
            return self.would_be_closed(self.splits["train"])
        return self.would_be_closed(self.as_written, self.answer_columns[Path(self.files["train"])])

    def parse(self, path: Path) -> tuple[Columns, list[Entry], list[str]]:
        if (key := repr((path, self.columns, self.reading))) not in self.parsed:
            notes: list[str] = []
            columns, entries = read_entries(path, self.columns, notes=notes, drop_tool_calls=self.reading < 2)
            self.parsed[key] = columns, [replace(e, record=Record(e.record.place, {})) for e in entries], notes
        columns, entries, notes = self.parsed[key]
        return columns, list(entries), list(notes)

    def spelling(self, entries: list[Entry], column: str, taught: Collection[str]) -> dict[str, str]:
        """Only labels are respelt. An open answer is taught as it is written."""
        answers = {answer for entry in entries for answer in entry.answers}
        rows = [Example(entry.context, entry.question, entry.answers) for entry in entries if entry.answers]
        if self.reading < 2 or (self.is_closed if taught else self.would_be_closed(rows, fold(column))):
            return respell(answers, taught, is_older=self.reading < 2)
        return {answer: answer for answer in answers}

    def read_file(self, path: Path, taught: Collection[str] = ()) -> list[Example]:
        """`taught` holds the answers of the training file, if this is another."""
        if not path.is_file():
            raise CannotScore(f"{path} is missing. If it has moved, give --tasks NAME=NEW_PATH.")
        no_answers = (
            f"{path} has no answers, so it cannot be scored. Leave it out, with --tasks NAME={self.files['train']}, "
            "and answer it later with ask.py --file."
        )
        try:
            columns, entries, notes = self.parse(path)
        except BadFile as error:
            is_unlabelled = taught and isinstance(error, NoAnswers)
            raise CannotScore(f"{error}. Or {no_answers}" if is_unlabelled else f"{error}.") from None
        spelling = self.spelling(entries, columns["answer"], taught)
        notes += merged_spellings(spelling)
        if any(answer != spelt for answer, spelt in spelling.items()):
            entries = [replace(e, answers=tuple(dict.fromkeys(map(spelling.__getitem__, e.answers)))) for e in entries]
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
        first = entries[0]
        is_numbered = all(name.isdecimal() for name in columns.values())
        if is_numbered and first.answers == rows[0].answers and self.starts_with_header(rows, taught):
            notes.append(f"{first.record.place} is taken for the header: no other row has {listed(first.answers)}")
            del entries[0], rows[0]
            spelling = respell({answer for row in rows for answer in row.answers}, taught, self.reading < 2)
            rows = [replace(row, answers=tuple(spelling[answer] for answer in row.answers)) for row in rows]
        if not taught:
            self.check_answers(path, columns["answer"], answered)
            if "context" in columns and look_swapped(rows):
                swapped = f"--columns context={columns['answer']},answer={columns['context']}"
                notes.append(f"a few short inputs have many long answers. If the columns are swapped, give {swapped}")
        self.answer_columns[path] = fold(columns["answer"])
        self.notes.append(account(path, columns, entries))
        self.warnings += [f"{path.name}: {note}" for note in notes]
        return rows

    def check_answers(self, path: Path, column: str, entries: list[Entry]) -> None:
        """Those of the training file, where they cannot be what the user means to teach."""
        printed = [entry for entry in entries if PRINTED_LIST.fullmatch(entry.answers[0])]
        if 2 * len(printed) > len(entries) and self.labels != "open":
            raise CannotScore(
                f"{path}, {printed[0].record.place}: the answer {listed(printed[0].answers[:1])} is a printed list. "
                "Put the answer itself in that cell, or save the file as JSON Lines. "
                "To teach it as it stands, add --labels open."
            )
        if len(entries) > 1 and len({entry.answers for entry in entries}) == 1:
            raise CannotScore(
                f"{path}: every row has {listed(entries[0].answers)} in the column {column!r}, so there is nothing "
                "to learn. Name the column that holds the answers, with --columns answer=NAME."
            )

    def starts_with_header(self, rows: list[Example], taught: Collection[str]) -> bool:
        """Numbered columns need no header, but may have one. Among closed labels, it shows by a label of its own."""
        first, *rest = rows
        others = {*taught, *(answer for row in rest for answer in row.answers)}
        is_alone = bool(rest) and first.answers[0] not in others
        return is_alone and self.would_be_closed(self.as_written if taught else rest)

    @cached_property
    def as_written(self) -> list[Example]:
        """The training file's rows."""
        return self.read_file(Path(self.files["train"]))

    @cached_property
    def training_file(self) -> list[Example]:
        """A label that is outvoted by other rows with the same input is not taught."""
        has_labels = not self.is_older and self.is_closed
        return merge_answers(self.as_written, by_vote=True) if has_labels else self.as_written

    @cached_property
    def splits_held_out(self) -> tuple[str, ...]:
        has_dev = self.is_older or self.wants_dev or len(self.training_file) >= ROWS_FOR_DEV
        usual = tuple(split for split in ("test", "dev")[: 1 + has_dev] if split not in self.files)
        return usual if self.held_out is None else self.held_out

    @cached_property
    def splits(self) -> dict[str, list[Example]]:
        taught = {answer for row in self.as_written for answer in row.answers}
        named = {split: self.read_file(Path(path), taught) for split, path in self.files.items() if split != "train"}
        key, has_labels = (str, False) if self.is_older else (folded, self.is_closed)
        rows: dict[str, list[Example]] = {"dev": [], "test": []}
        rows |= hold_out(self.training_file, self.splits_held_out, key, has_labels) | named
        return {split: rows[split] if split == "train" else merge_answers(rows[split], has_labels) for split in rows}

    def misfits(self, scored: str) -> Iterable[str]:
        """What does not fit between the training rows and the `scored` ones, or among the labels."""
        train = self.splits["train"]
        rows = self.splits[scored]
        if rows and any(row.question for row in train) != any(row.question for row in rows):
            yield f"of the train and {scored} rows, only one kind has questions"
        if not self.is_closed:
            return
        labels = count_labels(train)
        if unseen := [row.answers[0] for row in rows if not labels.keys() & row.answers]:
            some = listed(dict.fromkeys(unseen))
            yield f"{len(unseen):,} of {len(rows):,} {scored} examples have a label that training never saw: {some}"
        if untaught := dict.fromkeys(a for row in self.as_written for a in row.answers if a not in labels):
            yield f"{listed(untaught)} can never be taught: it is outvoted, or never a row's first answer"
        spellings: dict[str, str] = {}
        for label in sorted(labels):
            if (other := spellings.setdefault(folded(label), label)) != label:
                yield f"{listed([other])} and {listed([label])} count as two labels. If they are one, respell it"


@dataclass
class ScoredFile(OwnFiles):
    """A file that is not for training, but all of whose rows are to be scored by a task that is learnt."""

    split: str = "test"
    known: tuple[str, ...] = ()  # the task's labels, whose spelling the file's get

    @cached_property
    def as_written(self) -> list[Example]:
        return []

    @cached_property
    def splits(self) -> dict[str, list[Example]]:
        rows = self.read_file(Path(self.files["train"]), self.known or [""])  # with none, it would be for training
        return {"train": [], "dev": [], "test": [], self.split: merge_answers(rows, self.is_closed)}
