"""Reading a file of records, whatever it is called: CSV, TSV, plain lines, JSON, JSON Lines or SQuAD (docs/files.md).

Every row is accounted for: it is a record, it is the header, or it is counted in the notes.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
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
BACKSLASH = 'The file has a backslash before a quote, which CSV does not know: write "" for each \\"'
FASTTEXT = "this is fastText's format. Save it as CSV instead, under the header text,label"
CHATS = ("messages", "conversations")
RolesIn = Callable[[list[str]], int]  # for how many roles a header names a column. 0 if the cells are no header


class NoAnswers(BadFile):
    """A file that lacks just the column which its answers would be in."""


class Record(NamedTuple):
    place: str  # such as "line 3"
    fields: dict[str, Any]  # by column. Columns without a name go by their number, from 1


class Cells(NamedTuple):
    line: int  # that the row starts on
    cells: list[str]
    lines: list[str]


def fold(name: str) -> str:
    """A column's name without what people do not see in it."""
    return name.replace("\ufeff", "").strip().casefold()


def counted(places: Sequence[str], what: str) -> list[str]:
    """A note on some rows, if there are any."""
    return [f"{len(places):,} {what} (first: {places[0]})"] if places else []


def read_records(path: Path, roles_in: RolesIn, numbered: int, or_lines: bool, notes: list[str]) -> list[Record]:
    """With `numbered` columns there need be no header. With `or_lines`, a file that is no table has a text a line."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadFile(f"{path} is larger than {MAX_FILE_BYTES // 10**6} MB. Use a part of it")
    try:
        text = read_text(path)
    except BadFile as error:
        raise BadFile(f"{error}. Save it as CSV or JSON, in UTF-8") from None
    lines, is_json = [line + "\n" for line in text.rstrip("\n").split("\n")], LOOKS_LIKE_JSON.match(text)
    csv.field_size_limit(MAX_FIELD_CHARACTERS)
    try:
        if not text.strip():
            raise BadFile("line 1: the file is empty. Name one that has examples")
        if is_json:
            return list(json_records(text, roles_in))
        if numbered:
            return numbered_records(lines, roles_in, numbered, notes)
        return headed_records(lines, roles_in, or_lines, notes)
    except BadFile as error:
        raise type(error)(f"{path}, {error}" + f". {BACKSLASH}" * ('\\"' in text and not is_json)) from None


def has_stray_quotes(lines: list[str]) -> bool:
    """Many tools write TSV without quoting. Then a line is a row, and a quote is a character like any other."""
    width = next((line.count("\t") for line in lines if line.strip()), 0)
    quoting = [line for line in lines if '"' in line]
    cells = (cell.strip() for line in quoting for cell in line.split("\t") if '"' in cell)
    well_quoted = (len(cell) > 1 and cell[0] == cell[-1] == '"' not in cell[1:-1].replace('""', "") for cell in cells)
    return width > 0 and all(line.count("\t") == width for line in quoting) and not all(well_quoted)


def split_rows(lines: list[str], delimiter: str, skipped: int = 0) -> Iterator[Cells]:
    """The rows from the line after the `skipped` ones."""
    start = skipped
    quote = csv.QUOTE_NONE if delimiter == "\t" and has_stray_quotes(lines[skipped:]) else csv.QUOTE_MINIMAL
    reader = csv.reader(lines[skipped:], delimiter=delimiter, quoting=quote, skipinitialspace=True, strict=True)  # type: ignore[arg-type]
    try:
        for cells in reader:
            yield Cells(start + 1, cells, lines[start : skipped + reader.line_num])
            start = skipped + reader.line_num
    except csv.Error as error:
        unpaired = 'a quote is not closed. Put the whole cell in quotes, and write "" for each quote inside it'
        raise BadFile(f"line {start + 1}: {TOO_LONG if 'limit' in str(error) else unpaired}") from None


def first_row(lines: list[str], delimiter: str) -> list[str]:
    """Leniently, since it may be a title."""
    return next(csv.reader((line[:10_000] for line in lines[:10]), delimiter=delimiter, skipinitialspace=True), [])


def is_filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def table_delimiters(lines: list[str], needed: int) -> list[str]:
    """Those that cut most rows into as many cells as the first, and `needed` or more. Tabs go before all others."""
    fitting = []
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            rows = [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if is_filled(row)]
            width = len(rows[0]) if rows else 0
            # Where a line may be one text, a comma with a space after it is no separator.
            is_prose = needed == 1 and not re.search(rf"\t|[{delimiter}](?! )", next(filter(str.strip, lines)))
            if width >= max(2, needed) and 2 * sum(len(row) >= width for row in rows) > len(rows) and not is_prose:
                fitting.append(delimiter)
    return ["\t"] if "\t" in fitting else fitting


def known_cells(rows: list[Cells]) -> set[tuple[int, str]]:
    """Each column's values. A line that has one of them in that column, such as a label, is a row of the table."""
    return {(column, cell.strip()) for row in rows for column, cell in enumerate(row.cells) if cell.strip()}


def check_spans(rows: list[Cells], delimiter: str, width: int, notes: list[str]) -> None:
    """Two stray quotes make one cell of all the rows between them, and that is valid CSV."""
    spans = [row for row in rows if len(row.lines) > 1]
    split = {row.line: [line.split(delimiter) for line in row.lines if line.strip()] for row in spans}
    rowlike = {start: [cells for cells in lines if len(cells) == width] for start, lines in split.items()}
    suspects = [row for row in spans if 2 * len(rowlike[row.line]) > max(2, len(split[row.line]))]
    known = known_cells([row for row in rows if len(row.lines) == 1]) if suspects else set()
    is_unusual = len(suspects) == len(spans) and (width > 1 or len(spans) == 1)  # no sign that its texts have breaks
    for row in suspects:
        has_labels = any(all((n, cells[n].strip()) in known for cells in rowlike[row.line]) for n in range(width))
        whole_rows = [cells for cells in rowlike[row.line] if cells[0].strip('" ') and cells[-1].strip()]
        if has_labels or (is_unusual and len(whole_rows) == len(row.lines) > 2):
            raise BadFile(
                f"line {row.line}: a quote opens here and closes on line {row.line + len(row.lines) - 1}, which would "
                f'make one row of {len(row.lines)}. Put each of those two texts in quotes, and write "" for the quote '
                "inside it. Or if it is one text, save the file as JSON Lines"
            )
    notes += counted([f"line {row.line}" for row in suspects], "with a quoted line break that may hide another row")


def table_records(rows: list[Cells], header: list[str], names: list[str], notes: list[str]) -> list[Record]:
    """`header` is empty if there is none. Blank rows are records too."""
    named = max((n for n, cell in enumerate(header, start=1) if cell.strip()), default=len(names))
    last_column = {row.cells[named - 1].strip() for row in rows if len(row.cells) >= named} - {""}
    records, repeats = [], []
    for line, cells, _ in rows:
        # A note may stand under an empty heading, but not the rest of a row that a separator has pushed there.
        if is_filled(cells[named:]) and (len(cells) > len(names) or cells[named].strip() in last_column):
            raise BadFile(
                f"line {line}: there are {len(cells)} cells for {named} columns. "
                "Put double quotes around a text that holds the separator"
            )
        if named > 1 and header and list(map(fold, cells)) == list(map(fold, header)):  # as in files that were joined
            repeats.append(f"line {line}")
        else:
            filled = zip(names, cells if is_filled(cells) else [""] * len(names), strict=False)
            fields = {name: cell for n, (name, cell) in enumerate(filled) if n < named or cell.strip()}
            records.append(Record(f"line {line}", fields))
    notes += counted(repeats, "repeating the header, left out")
    return records


def records_under(lines: list[str], index: int, delimiter: str, n_roles: int, notes: list[str]) -> list[Record]:
    """The header is at `index`. What is above it has to be a title, not more of the table."""
    (_, header, _), *rows = every_row = list(split_rows(lines, delimiter, index))
    check_spans(every_row, delimiter, len(header), notes)
    above = [first_row([line], delimiter) for line in lines[:index]]
    width, known = sum(map(bool, map(str.strip, header))), known_cells(rows) if above else set()
    adjoining = list(takewhile(lambda cells: sum(map(bool, map(str.strip, cells))) == width, reversed(above)))
    has_label = any(len(cells) == len(header) and known & set(enumerate(cells)) for cells in above)
    if has_label or len(adjoining) >= (3 if n_roles > 1 else 1):  # one usual name may well be a word of the data
        raise BadFile(
            f"line {index + 1} looks like the header, but the lines above it look like rows. Move the header to the "
            "top and remove any title, or if another line is the header, name its columns with --columns"
        )
    titles = [f"line {number}" for number, cells in enumerate(above, start=1) if is_filled(cells)]
    notes += counted(titles, "above the header, left out")
    names: list[str] = []
    for number, cell in enumerate(header, start=1):
        name = cell.strip() or str(number)
        while name in names:  # a padded name keeps its cells apart, and still counts as the same name
            name += " "
        names.append(name)
    return table_records(rows, header, names, notes)


def headed_records(lines: list[str], roles_in: RolesIn, or_lines: bool, notes: list[str]) -> list[Record]:
    """Under the first row that is a header, with the delimiter that gives it the most columns."""
    top = lines[: MAX_TITLE_LINES + 10]
    for index in range(len(lines[:MAX_TITLE_LINES])):
        headers = {delimiter: first_row(top[index:], delimiter) for delimiter in DELIMITERS}
        if fitting := [delimiter for delimiter, header in headers.items() if roles_in(header)]:
            delimiter = max(fitting, key=lambda delimiter: len(headers[delimiter]))
            header = headers[delimiter]
            # One column has no separator, so its commas need no quotes.
            return records_under(lines, index, delimiter if len(header) > 1 else "\t", roles_in(header), notes)
    if or_lines and not any(table_delimiters(lines[start:], 1) for start in table_starts(lines)):
        notes.append("there is no header that names the input, so each whole line is one")
        return [Record(f"line {n}", {"text": line.removesuffix("\n")}) for n, line in enumerate(lines, start=1)]
    starts = [(i, d) for i in range(len(lines[:MAX_TITLE_LINES])) for d in DELIMITERS if d in lines[i].strip(f"\n{d}")]
    index, delimiter = starts[0] if starts else (table_starts(lines)[0], "\t")
    if lines[0].startswith("__label__") or " __label__" in lines[0]:
        raise BadFile(f"line 1: {FASTTEXT}")
    # The likeliest header, so that the caller can say what it has and what it lacks.
    return [Record(f"line {index + 1}", {name.strip(): None for name in first_row(lines[index:], delimiter)})]


def table_starts(lines: list[str]) -> list[int]:
    """The first lines that are not blank: a table may have a title, but has two rows or more below it."""
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return filled[:1] + filled[1:-2][:3]


def numbered_records(lines: list[str], roles_in: RolesIn, needed: int, notes: list[str]) -> list[Record]:
    """With no header to tell the delimiter, the rows have to."""
    has_header = any(roles_in(first_row(lines, delimiter)) for delimiter in DELIMITERS)
    delimiters = table_delimiters(lines, max(needed, 1 + has_header))
    if len(delimiters) > 1:
        either = " or ".join(map(repr, delimiters))
        raise BadFile(f"line 1: the separator could be {either}. Add a header, and name its columns with --columns")
    if not delimiters and needed > 1:
        list(split_rows(lines, max(DELIMITERS, key=lambda d: sum(d in line for line in lines))))  # a quote's fault?
        raise NoAnswers(f"line 1: expected {needed} columns or more from here on. Remove any title, or check --columns")
    if not delimiters and any("," in line for line in lines):
        notes.append("its commas are taken for text, not for separators, so each whole line is one input")
    rows = list(split_rows(lines, delimiter := delimiters[0] if delimiters else "\t"))
    first = next((row for row in rows if is_filled(row.cells)), rows[0])
    check_spans(rows, delimiter, len(first.cells), notes)
    header = first.cells if roles_in(first.cells) else []  # one that is there after all must not become an example
    rows = rows[rows.index(first) + 1 :] if header else rows
    return table_records(rows, header, [str(n + 1) for n in range(len(first.cells))], notes)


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


def chat_in(fields: dict[str, Any]) -> str | None:
    """The key of a list of turns, each with its speaker, as OpenAI and ShareGPT write them."""
    for key in CHATS:
        turns = fields.get(key)
        speaks = isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)
        if speaks and any(fields[key][0].keys() >= keys for keys in ({"role", "content"}, {"from", "value"})):
            return key
    return None


def json_records(text: str, roles_in: RolesIn) -> Iterator[Record]:
    values = list(json_values(text))
    items = [(f"line {line}", value) for line, value in values]
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, dict) and "qas" not in whole and not chat_in(whole) and not roles_in(list(whole)):
            # As in {"data": [...]}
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
