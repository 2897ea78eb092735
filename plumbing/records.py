"""Reading a file of records, whatever it is called: CSV, TSV, JSON, JSON Lines or SQuAD JSON (docs/files.md)."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from plumbing.files import BadFile, read_text

MAX_FILE_BYTES, MAX_FIELD_CHARACTERS, MAX_DEPTH = 500_000_000, 1_000_000, 32
MAX_TITLE_LINES = 50  # above a header
DELIMITERS = ",\t;|"
# Even under a comment or a code fence, which JSON forbids, so that the error names that cause.
LOOKS_LIKE_JSON = re.compile(r"""(\s*(//|#|```).*\n){0,50}\s*(\{\s*["'}]|\[\s*[\[\]{"])""")
TOO_LONG = f"a field has more than {MAX_FIELD_CHARACTERS:,} characters. Shorten it, or close its quotes"
TOO_DEEP = f"lists and objects are nested more than {MAX_DEPTH} deep. Flatten them"
IsHeader = Callable[[list[str]], bool]
Cells = tuple[int, list[str]]  # the line that a row starts on, and its cells


class Record(NamedTuple):
    place: str  # such as "line 3"
    fields: dict[str, Any]  # by column. Columns without a name go by their number, from 1


def fold(name: str) -> str:
    """A column's name without what people do not see in it."""
    return name.replace("\ufeff", "").strip().casefold()


def read_records(path: Path, is_header: IsHeader, numbered: int = 0) -> list[Record]:
    """`is_header` tells the header from a title above it. With `numbered` columns or more, there need be none."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadFile(f"{path} is larger than {MAX_FILE_BYTES // 10**6} MB. Use a part of it")
    try:
        text = read_text(path)
    except BadFile as error:
        raise BadFile(f"{error}. Save it as CSV or JSON, in UTF-8") from None
    try:
        if not text.strip():
            raise BadFile("line 1: the file is empty. Name one that has examples")
        if LOOKS_LIKE_JSON.match(text):
            return list(json_records(text, is_header))
        lines = [line + "\n" for line in text.split("\n")]
        return numbered_records(lines, is_header, numbered) if numbered else headed_records(lines, is_header)
    except BadFile as error:
        raise BadFile(f"{path}, {error}") from None


def has_stray_quotes(lines: list[str]) -> bool:
    """Many tools write TSV without quoting. Then a line is a row, and a quote is a character like any other."""
    width = next((line.count("\t") for line in lines if line.strip()), 0)
    quoting = [line for line in lines if '"' in line]
    cells = (cell.strip() for line in quoting for cell in line.split("\t") if '"' in cell)
    well_quoted = (len(cell) > 1 and cell[0] == cell[-1] == '"' not in cell[1:-1].replace('""', "") for cell in cells)
    return width > 0 and all(line.count("\t") == width for line in quoting) and not all(well_quoted)


def split_rows(lines: list[str], delimiter: str, skipped: int = 0) -> Iterator[Cells]:
    """The rows that are not blank, from the line after the `skipped` ones."""
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    lines, start = lines[skipped:], skipped + 1
    quote = csv.QUOTE_NONE if delimiter == "\t" and has_stray_quotes(lines) else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, quoting=quote, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        unpaired = 'a quote is not closed. Put the whole cell in quotes, and write "" for each quote inside it'
        raise BadFile(f"line {start}: {TOO_LONG if 'limit' in str(error) else unpaired}") from None


def name_cells(names: list[str], rows: Iterable[Cells], header: list[str]) -> Iterator[Record]:
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise BadFile(
                f"line {line}: there are {len(cells)} cells for {len(names)} columns. "
                "Put double quotes around a text that holds the separator"
            )
        if [fold(cell) for cell in cells] != [fold(cell) for cell in header]:  # joined files repeat their header
            yield Record(f"line {line}", dict(zip(names, cells, strict=False)))


def records_under_header(rows: Iterator[Cells]) -> list[Record]:
    _, header = next(rows)
    width = max(number for number, cell in enumerate(header, start=1) if cell.strip())
    names: list[str] = []
    for number, cell in enumerate(header[:width], start=1):
        name = cell.strip() or str(number)
        while name in names:  # a padded name keeps its cells apart, and still counts as the same name
            name += " "
        names.append(name)
    return list(name_cells(names, rows, header))


def headed_records(lines: list[str], is_header: IsHeader) -> list[Record]:
    """Under the first line that is a header, with the delimiter that gives it the most columns."""
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        headers = {d: next(csv.reader([line[:100_000]], delimiter=d, skipinitialspace=True)) for d in DELIMITERS}
        if fitting := [delimiter for delimiter, header in headers.items() if is_header(header)]:
            delimiter = max(fitting, key=lambda delimiter: len(headers[delimiter]))
            if len(headers[delimiter]) == 1:  # one column has no separator, so its commas need no quotes
                delimiter = "\t"
            return records_under_header(split_rows(lines, delimiter, index))
    # No header has the wanted names. Hand back the likeliest one, so that the caller can say what it does have.
    starts = [(index, delimiter) for index in range(len(lines[:MAX_TITLE_LINES])) for delimiter in DELIMITERS]
    index, delimiter = next(((i, d) for i, d in starts if d in lines[i].strip(f"\n{d}")), (0, "\t"))
    index += next(i for i, line in enumerate(lines[index:]) if line.strip())
    names = next(csv.reader([lines[index][:100_000]], delimiter=delimiter))
    return [Record(f"line {index + 1}", {name.strip(): "" for name in names})]


def number_cells(rows: list[Cells], is_header: IsHeader) -> list[Record]:
    first = rows[0][1] if rows else []
    return list(name_cells([str(n + 1) for n in range(len(first))], rows, first if is_header(first) else []))


def numbered_records(lines: list[str], is_header: IsHeader, needed: int) -> list[Record]:
    """With no header to tell the delimiter, it is the one that cuts most rows into as many cells as the first."""
    readings: dict[str, list[Record]] = {}
    faults = {}
    for delimiter in DELIMITERS:
        try:
            rows = list(split_rows(lines, delimiter))
            width = len(rows[0][1]) if rows else 0
            if width >= max(2, needed) and 2 * sum(len(cells) >= width for _, cells in rows) > len(rows):
                readings[delimiter] = number_cells(rows, is_header)
        except BadFile as error:
            faults[delimiter] = error
    if "\t" in readings or len(readings) == 1:  # texts are full of commas, but hardly hold tabs
        return readings.get("\t") or next(iter(readings.values()))
    if readings:
        either = " or ".join(map(repr, readings))
        raise BadFile(f"line 1: the separator could be {either}. Add a header that names the columns")
    likeliest = max(DELIMITERS, key=lambda delimiter: sum(delimiter in line for line in lines))
    if needed == 1 and likeliest not in faults:
        return number_cells(list(split_rows(lines, "\t")), is_header)
    raise faults.get(likeliest) or BadFile(f"line 1: expected {needed} columns or more from here on. Check --columns")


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
    visible, line, start, end = re.compile(r"[^\s\ufeff]"), 1, 0, 0
    while match := visible.search(text, end):
        line, start = line + text.count("\n", start, match.start()), match.start()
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


def json_records(text: str, is_header: IsHeader) -> Iterator[Record]:
    values = list(json_values(text))
    items = [(f"line {line}", value) for line, value in values]
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, dict) and "qas" not in whole and not is_header(list(whole)):  # as in {"data": [...]}
            lists = [part for part in whole.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
            whole = lists[0] if len(lists) == 1 else whole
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
