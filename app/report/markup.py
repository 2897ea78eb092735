"""A table as Markdown, CSV or LaTeX. A cell is text, whatever signs it holds."""

import csv
import io
import json
import re
from typing import Any

Rows = list[list[str]]  # the first is the header


class Emphasised(str):
    """A cell that the report sets in italics."""


class Code(str):
    """A cell of the report's own digests."""


MARKDOWN = {sign: f"\\{sign}" for sign in "\\`*[]|~$"} | {"<": "&lt;", ">": "&gt;", "&": "&amp;", "\n": " "}
LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # either would be read as part of the \\ that ends the row before
    "*": "{*}",
    "\n": " ",
}


def spreadsheet_cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[-+]\d+([.,]\d+)?", value)
    return "'" + value if is_formula else value


def as_markdown(title: str, rows: Rows, caption: str = "") -> str:
    def escaped(cell: str) -> str:
        text = cell.translate(str.maketrans(MARKDOWN))
        text = re.sub(r"(?<![^\W_])_|_(?![^\W_])", r"\\_", text)  # between two letters, _ means nothing
        return f"*{text}*" if isinstance(cell, Emphasised) else f"`{text}`" if isinstance(cell, Code) else text

    header, *body = (list(map(escaped, row)) for row in rows)
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)]
    return "\n".join([f"### {title}", "", *lines, "", *([escaped(caption), ""] if caption else [])])


def as_csv(title: str, rows: Rows, caption: str = "") -> str:
    text = io.StringIO()
    heading = [f"{title}. {caption}" if caption else title]
    csv.writer(text, lineterminator="\n").writerows([heading, *(map(spreadsheet_cell, row) for row in rows)])
    return text.getvalue()


def as_latex(title: str, rows: Rows, caption: str = "") -> str:
    def escaped(cell: str) -> str:
        text = re.sub("-(?=-)", "-{}", cell.translate(str.maketrans(LATEX)))  # or -- would become a dash
        style = {Emphasised: "emph", Code: "texttt"}.get(type(cell))
        return rf"\{style}{{{text}}}" if style else text

    header, *body = (" & ".join(map(escaped, row)) + r" \\" for row in rows)
    title = f"{title}. {caption}" if caption else title
    start = [r"\begin{table}", rf"\caption{{{escaped(title)}}}", rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"]
    return "\n".join([*start, header, r"\hline", *body, r"\end{tabular}", r"\end{table}", ""])


FORMATS = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
