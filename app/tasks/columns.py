"""Which of a file's columns are the context, the question and the answer, and their values as text.

Every column is accounted for: it is used, or if it holds text it is named in the notes.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.tasks.chats import as_columns, check_no_tool_calls, history_of
from app.tasks.formats import read_records
from app.tasks.json_rows import chats_in, object_lists, texts_in
from app.tasks.records import NoAnswers, Record, counted, fold
from plumbing.console import listed
from plumbing.errors import BadFile

USUAL_NAMES = {
    "context": ("context", "text", "sentence", "input"),
    "question": ("question", "instruction"),
    "answer": ("answer", "answers", "label", "category", "output"),
}
SECOND_NAMES = {"context": ("prompt",), "question": (), "answer": ("response", "completion", "labels")}
Columns = dict[str, str]  # role -> a column's name, dotted path or number. Empty, if the file has no such column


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


def candidates(names: Collection[str], given: Columns, roles: Iterable[str]) -> dict[str, list[str]]:
    """For each role that some column could play, those columns: the given one, or by a usual name, or a second one."""
    taken = {fold(name) for name in given.values()}

    def called(wanted: Iterable[str]) -> list[str]:
        return [name for name in names if fold(name) in wanted]

    found = {r: called({fold(given[r])} - {""} if r in given else set(USUAL_NAMES[r]) - taken) for r in roles}
    if "context" not in given and not found["context"] and not found["question"]:
        found["context"] = called(set(SECOND_NAMES["context"]) - taken)
    if "answer" in found and "answer" not in given:
        second = called(set(SECOND_NAMES["answer"]) - taken)
        usual = list(map(fold, found["answer"]))
        # Beside an instruction and its response, "category" more often names the kind of instruction than the answer.
        if not usual or (usual == ["category"] and called(["instruction", "question", "prompt"])):
            found["answer"] += second
    return {role: columns for role, columns in found.items() if columns}


def missing_roles(found: Mapping[str, object], given: Columns, roles: Iterable[str]) -> list[str]:
    needed = {"context": "question" not in found, "question": False, "answer": True}
    return [role for role in roles if role not in found and (needed[role] or given.get(role))]


def advice_on_layout(record: Record) -> str:
    """For one object that holds all the rows. Empty for any other."""
    values = list(record.fields.values())
    lists = object_lists(record.fields)
    are_columns = all(isinstance(v, list) or (isinstance(v, dict) and all(map(str.isdecimal, v))) for v in values)
    if are_columns and len(set(map(len, values))) == 1 and (len(lists) < len(values) or len(lists) == 1):
        return 'The file is laid out by column. Save an object for each example, as pandas does with orient="records"'
    if len(lists) > 1:
        sizes = ", ".join(f"{name[:40]!r} has {len(items):,}" for name, items in list(lists.items())[:12])
        return (
            f"The file has several lists of objects ({sizes}), and does not say which holds the examples. "
            "Save that list as a file of its own"
        )
    if are_columns and values:
        return "The file has lists of different lengths, and no rows. Save an object for each example"
    return ""


def advice_on_nesting(records: list[Record]) -> str:
    """Empty for flat records. A field may be empty in the first, so the paths come from many."""
    if len(records) == 1 and (layout := advice_on_layout(records[0])):
        return layout
    paths = {path: r for r in records[:200] for path, _ in texts_in(r.fields) if path not in r.fields}
    lists = dict.fromkeys(name for path, record in paths.items() for name in lists_along(record, path))
    single = [path for path, record in paths.items() if not lists_along(record, path)]
    advice = [f"{listed(lists)} holds several items. If each is an example, give each an object of its own"] * bool(
        lists
    )
    if single:
        advice += [
            "Name nested fields by their paths, as in --columns context=PATH,answer=PATH. "
            f"It has {listed(single, 12, 80)}"
        ]
    return ". ".join(advice)


def lists_along(record: Record, path: str) -> dict[str, int]:
    """The lists of several items from which a dotted path takes one, with their lengths."""
    starts = [path[: dot.start()] for dot in re.finditer(r"\.(?=\d+(\.|$))", path)]
    return {start: len(value) for start in starts if isinstance(value := cell(record, start), list) and len(value) > 1}


def other_items(records: list[Record], columns: Columns) -> list[str]:
    """A note where paths leave some of a list's items unused."""
    places: dict[str, list[str]] = {}  # by list
    for record in records:
        along = [lists_along(record, path) for path in columns.values() if "." in path]
        for name, length in {name: length for lists in along for name, length in lists.items()}.items():
            if length > sum(name in lists for lists in along):
                places.setdefault(name, []).append(record.place)
    return [
        note for name in places for note in counted(places[name], f"with more items in {name!r}, which are not used")
    ]


def unused_texts(records: list[Record], columns: Columns) -> dict[str, str]:
    """Each unused column with text, and the path of each unused text in a column that is used, with its first place."""
    used = [fold(column) for column in columns.values()]
    names = {name for record in records for name in record.fields}
    in_use = {name for name in names if any(f"{column}.".startswith(f"{fold(name)}.") for column in used)}
    # As as_answers() reads them, from a list or from under "text".
    read = re.compile(rf"({'|'.join(map(re.escape, used))})(\.\d+|\.text)*")
    places = {}
    for record in reversed(records):
        for name, value in record.fields.items():
            if name == "history" and history_of(record):
                continue
            if name not in in_use and any(texts_in(value)):
                places[name] = record.place
            elif name in in_use and isinstance(value, list | dict):
                places |= {path: record.place for path, _ in texts_in(value, name) if not read.fullmatch(fold(path))}
    return places


def column_names(records: list[Record], given: Columns) -> list[str]:
    # JSON's objects may spell a key differently from one to the next.
    names = {fold(name): name.strip() for record in records for name in record.fields}
    paths = [name for name in given.values() if "." in name and fold(name) not in names]
    return [*names.values(), *(path for path in paths if any(cell(r, path) is not None for r in records))]


def choose_columns(records: list[Record], given: Columns, roles: list[str], advice: str) -> Columns:
    found = candidates(names := column_names(records, given), given, roles)
    if missing := missing_roles(found, given, roles):
        raise (NoAnswers if missing == ["answer"] else BadFile)(
            f"{records[0].place}: found no column for the {' or the '.join(missing)} among {listed(names, 12, 30)}. "
            + (advice_on_nesting(records) or advice)
        )
    for role, columns in found.items():
        if len(columns) > 1:
            either = " or ".join(map(repr, columns))
            raise BadFile(f"{records[0].place}: the {role} could be {either}. Use --columns {role}=NAME")
    return {role: columns[0] for role, columns in found.items()}


def cell(record: Record, column: str | None, absent: Any = None) -> Any:
    """By its name, or else by a dotted path of keys and of places in lists, which count from 0."""
    values = [value for name, value in record.fields.items() if column and fold(name) == fold(column)]
    if len(values) > 1:
        raise BadFile(f"{record.place}: {len(values)} columns are called {column!r}. Rename all but one")
    if values or not column or "." not in column:
        return values[0] if values else absent
    key, _, rest = column.partition(".")
    inner = cell(record, key)
    inner = {str(place): part for place, part in enumerate(inner)} if isinstance(inner, list) else inner
    return cell(Record(record.place, inner), rest, absent) if isinstance(inner, dict) else absent


def as_text(value: Any, record: Record, role: str) -> str:
    if isinstance(value, list | dict):
        advice = advice_on_nesting([record]) or "Give each example an object of its own, with plain values"
        raise BadFile(f"{record.place}: the {role} is {json.dumps(value)[:40]}, not a text. {advice}")
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def as_answers(value: Any, record: Record) -> tuple[str, ...]:
    """A list is several right answers. SQuAD keeps each under "text", and Hugging Face's copy keeps the list there."""

    def unwrap(value: Any) -> Any:
        return value.get("text", value) if isinstance(value, dict) else value

    values = unwrap(value) if isinstance(unwrap(value), list) else [value]
    if len(values) > 1 and all(isinstance(part, int | float) for part in values):
        raise BadFile(
            f"{record.place}: the answer is a list of numbers, {json.dumps(values)[:40]}, such as one-hot labels are. "
            "Give each row one label, as its name or its number"
        )
    return tuple(text for value in values if (text := as_text(unwrap(value), record, "answer")))


def is_unanswerable(record: Record, column: str) -> bool:
    """As SQuAD 2.0 says it, and as Hugging Face's copy does."""
    answers = cell(record, column)
    return record.fields.get("is_impossible") is True or (isinstance(answers, dict) and answers.get("text") == [])


def check_repeats(columns: Columns, entries: list[Entry]) -> None:
    """A context that is a template around another column and the answer would give the answer away."""
    some = [entry for entry in entries[:200] if entry.answers]
    for name in some[0].record.fields if len(some) > 2 else ():
        rests = []
        for entry in some:
            other = entry.record.fields.get(name)
            is_input = isinstance(other, str) and (" " in other.strip() or name == columns.get("question"))
            if is_input and (other := str(other).strip()) and other in entry.context:
                rest = entry.context.replace(other, "", 1)
                rests += [rest.replace(entry.answers[0], "", 1)] * (entry.answers[0] in rest)
        if 2 * len(rests) > len(some) and len(set(rests)) <= max(1, len(rests) // 4):
            raise BadFile(
                f"{some[0].record.place}: the column {columns['context']!r} only repeats {name!r} and "
                f"{columns['answer']!r}, so it would give the answer away. Use --columns context={name}"
            )


def read_entries(
    path: Path,
    given: Columns,
    with_answers: bool = True,
    advice: str = "",
    notes: list[str] | None = None,
    drop_tool_calls: bool = False,
) -> tuple[Columns, list[Entry]]:
    """The columns that were used, and an entry for each record. `advice` is for columns that cannot be found."""
    form = "--columns context={0}" + ",answer={0}" * with_answers
    notes = [] if notes is None else notes
    advice = advice or f"Use {form.format('NAME')}, or without a header, {form.format('NUMBER')}, counted from 1"
    roles = [role for role in USUAL_NAMES if with_answers or role != "answer"]
    names = [name for name in given.values() if name]
    numbered = max(map(int, names)) if names and all(re.fullmatch(r"[0-9]{1,3}", name) for name in names) else 0

    def roles_in(cells: list[str]) -> int:
        if numbered:
            by_number = {str(number): fold(cell) for number, cell in enumerate(cells, start=1)}
            return all(by_number.get(name) in USUAL_NAMES[r] + SECOND_NAMES[r] for r, name in given.items() if name)
        found = candidates(cells, given, USUAL_NAMES)
        return 0 if missing_roles(found, given, roles) else len(found)

    records = read_records(path, roles_in, numbered, not with_answers and not names, notes)
    if with_answers:
        blank = {r.place for r in records if r.fields and all(value == "" for value in r.fields.values())}
        notes += counted([record.place for record in records if record.place in blank], "blank, left out")
        records = [record for record in records if record.place not in blank]
    try:
        if not records:
            raise BadFile("line 1: no examples follow. Name a file that has some")
        if with_answers and not drop_tool_calls:
            for record in records:
                check_no_tool_calls(record)
        return entries_of(records, given, roles, advice, notes)
    except BadFile as error:
        raise type(error)(f"{path}, {error}") from None


def entries_of(
    records: list[Record], given: Columns, roles: list[str], advice: str, notes: list[str]
) -> tuple[Columns, list[Entry]]:
    flat = records
    second = {name for names in SECOND_NAMES.values() for name in names} - set(given.values())
    chats = {key for record in records for key in chats_in(record.fields)}
    plain = [name for name in column_names(records, given) if fold(name) not in second and name not in chats]
    if chats and missing_roles(candidates(plain, given, roles), given, roles):
        flat = [as_columns(record, given) for record in records]
        given = {role: name for role, name in given.items() if name not in chats}
        has_reply = any(record.fields.get("assistant") for record in flat)  # or else it may be in a column of its own
        given = {"context": "user", "question": "system"} | ({"answer": "assistant"} if has_reply else {}) | given
        long = [record.place for record in flat if record.fields.get("turns", 0) > 1]
        notes += counted(long, "with several turns, which are all joined as the context of the last reply")
    columns = choose_columns(flat, given, roles, advice)
    entries = []
    answers = [as_answers(cell(record, columns.get("answer")), record) for record in flat]
    if any(answers):
        answers = [
            ("unanswerable",) if is_unanswerable(r, columns["answer"]) else a
            for r, a in zip(flat, answers, strict=True)
        ]
    notes += other_items(flat, columns)
    for as_written, record, some in zip(records, flat, answers, strict=True):
        context, question = (as_text(cell(record, columns.get(role)), record, role) for role in roles[:2])
        if some and all(cell(record, columns.get(role), absent=...) is ... for role in roles[:2]):
            raise BadFile(f"{record.place}: the input is missing. Add it, or put quotes around a text of two lines")
        if history := history_of(record):
            context = "\n".join(filter(None, [*history, question, context]))
            question = ""
        entries.append(Entry(as_written, context, question, tuple(dict.fromkeys(some))))
    if "context" in columns and "context" not in given:
        check_repeats(columns, entries)
    if unused := unused_texts(flat, columns):
        shown = ", ".join(f"{name[:40]!r} ({place})" for name, place in list(unused.items())[:30])
        notes.append(f"{len(unused)} column(s) hold text and are not used: {shown}")
    return columns, entries


def account(path: Path, columns: Columns, entries: list[Entry]) -> str:
    """How a file was read."""
    used = ", ".join(f"{role} = {column!r}" for role, column in columns.items())
    return f"{path.name}: {len(entries):,} rows from {entries[0].record.place} on, with {used}"
