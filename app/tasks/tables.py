"""Records from CSV, TSV or plain lines. Every row is a record, or the header, or is counted in the notes."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from app.tasks.records import TOO_LONG, NoAnswers, Record, RolesIn, counted, fold
from plumbing.errors import BadFile

MAX_TITLE_LINES = 50  # above a header
DELIMITERS = ",\t;|"
FASTTEXT = "this is fastText's format. Save it as CSV instead, under the header text,label"


class Cells(NamedTuple):
    line: int  # that the row starts on
    cells: list[str]
    lines: list[str]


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
    doubtful = []
    for row in suspects:
        whole_rows = [cells for cells in rowlike[row.line] if cells[0].strip('" ') and is_filled(cells[1:] or cells)]
        are_rows = len(whole_rows) == len(split[row.line])
        is_prose = any(cell.startswith(" ") for cells in whole_rows for cell in cells[1:])  # which spaces its commas
        has_inch_mark = re.search(rf'\d"[{delimiter}]', row.lines[-1])
        n_known = max(sum((n, cells[n].strip()) in known for cells in rowlike[row.line]) for n in range(width))
        # A rare label may stand nowhere but here.
        has_labels = n_known == len(rowlike[row.line]) or (are_rows and not is_prose and 2 * n_known > len(whole_rows))
        if has_labels or (are_rows and ((is_unusual and len(whole_rows) > 2) or (has_inch_mark and not is_prose))):
            raise BadFile(
                f"line {row.line}: a quote opens here and closes on line {row.line + len(row.lines) - 1}, which would "
                f'make one row of {len(row.lines)}. Put each of those two texts in quotes, and write "" for the quote '
                "inside it. Or if it is one text, save the file as JSON Lines"
            )
        is_labelled = (width - 1, row.cells[-1].strip()) in known and len(whole_rows) == 2  # and the first line is not
        if are_rows and width > 1 and (has_inch_mark or not (is_prose or is_labelled)):  # too little to be sure
            doubtful.append(f"line {row.line}")
    notes += counted(doubtful, "with a quoted line break that may hide another row")


def table_records(rows: list[Cells], header: list[str], names: list[str], notes: list[str]) -> list[Record]:
    """`header` is empty if there is none. Blank rows are records too."""
    named = max((n for n, cell in enumerate(header, start=1) if cell.strip()), default=len(names))
    last_column = {row.cells[named - 1].strip() for row in rows if len(row.cells) >= named} - {""}
    folded_header = list(map(fold, header))
    records, repeats = [], []
    for line, cells, _ in rows:
        # A note may stand under an empty heading, but not the rest of a row that a separator has pushed there.
        if is_filled(cells[named:]) and (len(cells) > len(names) or cells[named].strip() in last_column):
            raise BadFile(
                f"line {line}: there are {len(cells)} cells for {named} columns. "
                "Put double quotes around a text that holds the separator"
            )
        if named > 1 and header and list(map(fold, cells)) == folded_header:  # as in files that were joined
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
    width = sum(map(bool, map(str.strip, header)))
    known = known_cells(rows) if above else set()
    adjoining = list(takewhile(lambda cells: sum(map(bool, map(str.strip, cells))) == width, reversed(above)))
    has_label = any(len(cells) == len(header) and known & set(enumerate(cells)) for cells in above)
    if has_label or len(adjoining) >= (3 if n_roles > 1 else 1):  # one usual name may well be a word of the data
        raise BadFile(
            f"line {index + 1} looks like the header, but the lines above it look like rows. Move the header to the "
            "top and remove any title, or if another line is the header, name its columns with --columns"
        )
    titles = [f"line {number}" for number, cells in enumerate(above, start=1) if is_filled(cells)]
    notes += counted(titles, "above the header, left out")
    names = []
    seen = Counter[str]()
    for number, cell in enumerate(header, start=1):
        name = cell.strip() or str(number)
        names.append(name + " " * seen[name])  # a padded name keeps its cells apart, and still counts as the same name
        seen[name] += 1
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
