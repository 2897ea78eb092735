"""A table as Markdown, CSV or LaTeX. A cell is text, but for the report's own *emphasis* and `digests`."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

Rows = list[list[str]]  # the first is the header
LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
}


def spreadsheet_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]\d+([.,]\d+)?", value)
    return "'" + value if is_formula else value


def markdown(rows: Iterable[list[str]]) -> str:
    special = r"\||(?<![^\W_])_|_(?![^\W_])"  # between two letters, _ means nothing
    header, *body = ([re.sub(special, r"\\\g<0>", cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def as_markdown(title: str, rows: Rows) -> str:
    return f"### {title}\n\n{markdown(rows)}\n"


def as_csv(title: str, rows: Rows) -> str:
    def plain(cell: str) -> str:
        return spreadsheet_cell(re.sub("[*`]", "", cell))

    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([[title], *(map(plain, row) for row in rows)])
    return text.getvalue()


def as_latex(title: str, rows: Rows) -> str:
    def escaped(cell: str) -> str:
        text = re.sub("-(?=-)", "-{}", cell.translate(str.maketrans(LATEX)))  # or -- would become a dash
        return re.sub("`(.*?)`", r"\\texttt{\1}", re.sub(r"\*(.*?)\*", r"\\emph{\1}", text))

    header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
    start = [r"\begin{table}", rf"\caption{{{escaped(title)}}}", rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"]
    return "\n".join([*start, header, r"\hline", *body, r"\end{tabular}", r"\end{table}", ""])


FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
