"""Which of a file's columns are the context, the question and the answer, and their values as text."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plumbing.files import BadFile
from plumbing.records import Record, fold, read_records

USUAL_NAMES = {
    "context": ("context", "text", "sentence", "input"),
    "question": ("question", "instruction"),
    "answer": ("answer", "answers", "label", "category", "output"),
}
Columns = dict[str, str]  # role -> a column's name or number. An empty name says that the file has no such column


@dataclass(frozen=True)
class Entry:
    record: Record
    context: str
    question: str
    answers: tuple[str, ...]


def parse_columns(text: str) -> Columns:
    """`context=mr,answer=ref` -> {"context": "mr", "answer": "ref"}. A name may hold a comma."""
    pairs = [part.partition("=") for part in re.split(r",(?=[^,]*=)", text)]
    columns = {fold(role): name.strip() for role, _, name in pairs}
    names = [fold(name) for name in columns.values() if name]
    if len(columns) < len(pairs) or columns.keys() - USUAL_NAMES or not all(equals for _, equals, _ in pairs):
        raise ValueError(f"expected context=NAME,question=NAME,answer=NAME, or some of those, not {text!r}")
    if len(set(names)) < len(names) or "0" in names:
        raise ValueError(f"{text!r} has to name a different column for each role. Numbers count from 1")
    return columns


def candidates(names: Iterable[str], given: Columns, roles: Iterable[str]) -> dict[str, list[str]]:
    """For each role that some column could play, those columns."""
    taken = {fold(name) for name in given.values()}
    wanted = {role: {fold(given[role])} - {""} if role in given else set(USUAL_NAMES[role]) - taken for role in roles}
    found = {role: [name for name in names if fold(name) in wanted[role]] for role in wanted}
    return {role: columns for role, columns in found.items() if columns}


def missing_roles(found: Mapping[str, object], given: Columns, roles: Iterable[str]) -> list[str]:
    needed = {"context": "question" not in found, "question": False, "answer": True}
    return [role for role in roles if role not in found and (needed[role] or given.get(role))]


def choose_columns(records: list[Record], given: Columns, roles: list[str], advice: str) -> Columns:
    # JSON's objects may spell a key differently from one to the next.
    names = list({fold(name): name.strip() for record in records for name in record.fields}.values())
    found = candidates(names, given, roles)
    if missing := missing_roles(found, given, roles):
        shown = ", ".join(repr(name[:30]) for name in names[:12]) + (", ..." if len(names) > 12 else "")
        raise BadFile(f"{records[0].place}: found no column for the {' or the '.join(missing)} among {shown}. {advice}")
    for role, columns in found.items():
        if len(columns) > 1:
            either = " or ".join(map(repr, columns))
            raise BadFile(f"{records[0].place}: the {role} could be {either}. {advice}")
    return {role: columns[0] for role, columns in found.items()}


def cell(record: Record, column: str | None, absent: Any = None) -> Any:
    values = [value for name, value in record.fields.items() if column and fold(name) == fold(column)]
    if len(values) > 1:
        raise BadFile(f"{record.place}: {len(values)} columns are called {column!r}. Rename all but one")
    return values[0] if values else absent


def as_text(value: Any, record: Record, role: str) -> str:
    if isinstance(value, list | dict):
        raise BadFile(
            f"{record.place}: the {role} is {json.dumps(value)[:40]}, not a text. "
            "Give each example an object of its own, with plain values"
        )
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def as_answers(value: Any, record: Record) -> tuple[str, ...]:
    """A list is several right answers. SQuAD keeps each under "text", and Hugging Face's copy keeps the list there."""

    def unwrap(value: Any) -> Any:
        return value.get("text", value) if isinstance(value, dict) else value

    values = unwrap(value) if isinstance(unwrap(value), list) else [value]
    return tuple(text for value in values if (text := as_text(unwrap(value), record, "answer")))


def respell(answers: set[str]) -> dict[str, str]:
    """Spreadsheets turn true into TRUE, and 1 into 1.0. Undo that where a whole column is of one kind."""
    if all(answer.lower() in ("true", "false") for answer in answers):
        return {answer: answer.lower() for answer in answers}
    numeric = all(re.fullmatch(r"-?\d+([.,]\d+)?", answer) for answer in answers)
    return {answer: re.sub(r"(\.0+|,00?)$", "", answer) if numeric else answer for answer in answers}


def read_entries(
    path: Path, given: Columns, with_answers: bool = True, advice: str = ""
) -> tuple[Columns, list[Entry]]:
    """The columns that were used, and an entry for each record. `advice` is the cure for unclear columns."""
    form = "--columns context={}" + ",answer={}" * with_answers
    advice = advice or f"Use {form.format('NAME', 'NAME')}, or for a file without a header, {form.format(1, 2)}"
    roles = [role for role in USUAL_NAMES if with_answers or role != "answer"]
    names = [name for name in given.values() if name]
    numbered = max(map(int, names)) if names and all(re.fullmatch(r"[0-9]{1,3}", name) for name in names) else 0

    def is_header(cells: list[str]) -> bool:
        if numbered:  # a header that is there after all must not become an example
            by_number = {str(number): fold(cell) for number, cell in enumerate(cells, start=1)}
            return all(by_number.get(name) in USUAL_NAMES[role] for role, name in given.items() if name)
        return not missing_roles(candidates(cells, given, roles), given, roles)

    records = read_records(path, is_header, numbered)
    try:
        if not records:
            raise BadFile("line 1: no examples follow. Name a file that has some")
        columns, entries = choose_columns(records, given, roles, advice), []
        answers = [as_answers(cell(record, columns.get("answer")), record) for record in records]
        spelling = respell({answer for some in answers for answer in some})
        for record, some in zip(records, answers, strict=True):
            context, question = (as_text(cell(record, columns.get(role)), record, role) for role in roles[:2])
            if some and all(cell(record, columns.get(role), absent=...) is ... for role in roles[:2]):
                raise BadFile(f"{record.place}: the input is missing. Add it, or put quotes around a text of two lines")
            some = tuple(dict.fromkeys(spelling[answer] for answer in some))
            entries.append(Entry(record, context, question, some))
    except BadFile as error:
        raise BadFile(f"{path}, {error}") from None
    return columns, entries


def account(path: Path, columns: Columns, entries: list[Entry]) -> str:
    """How a file was read. The first row's place shows if more was taken for a title than the user meant."""
    used = ", ".join(f"{role} = {column!r}" for role, column in columns.items())
    return f"{path.name}: {len(entries):,} rows from {entries[0].record.place} on, with {used}"
