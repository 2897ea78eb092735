"""Records from JSON, JSON Lines or SQuAD."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from app.tasks.records import MAX_FIELD_CHARACTERS, TOO_LONG, Record, RolesIn
from plumbing.console import listed
from plumbing.errors import BadFile

MAX_DEPTH = 32
TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep. Flatten them"


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return found


def check_limits(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str) and len(value) > MAX_FIELD_CHARACTERS:
        raise OverflowError
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            check_limits(part, depth + 1)


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each value with the line that it starts on. JSON is one value, and JSON Lines is many."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys, parse_constant=lambda _: None)  # NaN is a missing value
    visible = re.compile(r"[^\s\ufeff]")
    line = 1
    start = 0
    end = 0
    while match := visible.search(text, end):
        line = line + text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = decoder.raw_decode(text, start)
            check_limits(value)
        except json.JSONDecodeError as error:
            raise BadFile(f"line {error.lineno}: not valid JSON ({error.msg}). Mend it, or export it again") from None
        except ValueError as error:
            raise BadFile(f"from line {line} on: {str(error).partition(';')[0]}. Mend it") from None
        except (RecursionError, OverflowError) as error:
            raise BadFile(f"from line {line} on: {TOO_DEEP if type(error) is RecursionError else TOO_LONG}") from None
        yield line, value


def is_turns(value: Any) -> bool:
    """A list of turns, each with its speaker, as OpenAI and ShareGPT write them."""
    speaks = isinstance(value, list) and bool(value) and all(isinstance(turn, dict) for turn in value)
    return speaks and any(value[0].keys() >= keys for keys in ({"role", "content"}, {"from", "value"}))


def chats_in(fields: dict[str, Any]) -> list[str]:
    return [key for key, value in fields.items() if is_turns(value)]


def texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Every text that is no number, however deep, with its dotted path."""
    if isinstance(value, list | dict):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts_in(part, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, str) and not re.fullmatch(r"[-+\d.,\s]*", value):
        yield path, value


def object_lists(fields: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: part for key, part in fields.items() if isinstance(part, list) and part and isinstance(part[0], dict)}


def rows_inside(whole: dict[str, Any], notes: list[str]) -> Any:
    """As in {"data": [...]}. Any other object is one row."""
    if len(lists := object_lists(whole)) != 1:
        return whole
    [(key, rows)] = lists.items()
    if beside := [name for name, part in whole.items() if name not in (key, "version") and any(texts_in(part))]:
        notes.append(f"the rows are those in {key[:40]!r}, and the text beside them is not used: {listed(beside, 12)}")
    return rows


def json_records(text: str, roles_in: RolesIn, notes: list[str]) -> Iterator[Record]:
    values = list(json_values(text))
    items = [(f"line {line}", value) for line, value in values]
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, dict) and "qas" not in whole and not chats_in(whole) and not roles_in(list(whole)):
            whole = rows_inside(whole, notes)
        if isinstance(whole, list):
            items = [(f"item {number}", item) for number, item in enumerate(whole, start=1)]
    for place, item in items:
        yield from flatten(place, item, {})


def flatten(place: str, item: Any, outer: dict[str, Any]) -> Iterator[Record]:
    """SQuAD nests questions in paragraphs, and those in articles. Each question is a record, with all around it."""
    if not isinstance(item, dict):
        raise BadFile(f'{place}: expected an object, such as {{"text": "...", "label": "..."}}. Mend it, or remove it')
    fields = outer | item
    for key, word in (("paragraphs", "paragraph"), ("qas", "question")):
        if isinstance(item.get(key), list):
            for number, inner in enumerate(fields.pop(key), start=1):
                yield from flatten(f"{place}, {word} {number}", inner, fields)
            return
    yield Record(place, fields)
