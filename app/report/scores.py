"""Every score of some runs in one plain CSV, for whoever wants to make tables of their own."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from app.report.compare import Group, place_of
from app.report.markup import spreadsheet_cell
from app.report.runs import Results
from app.run.older import OlderRow
from plumbing.console import say
from plumbing.errors import UserError
from plumbing.files import atomic

HEADER = "method,run,stage,after,task,asking,score,metric,seed,draw,split,top_k"


def scores_of(run: Results) -> Iterator[list[object]]:
    for asking, history in {"named": run.named, "unnamed": run.routed}.items():
        for stage in history.stages:
            after = max(stage, key=run.tasks.index)
            for task, score in stage.items():
                metric, percent = next(iter(score.percents.items()))
                settings = run.entries[task].settings
                how = [metric, settings.seed, settings.draw, score.way.split, score.way.top_k]
                yield [run.tasks.index(after) + 1, after, task, asking, percent, *how]


def older_scores(row: OlderRow) -> Iterator[list[object]]:
    for asking, stages in {"named": [row.named], "unnamed": row.stages}.items():
        for stage in stages:
            for task, percent in stage.items():
                yield [len(stage), list(stage)[-1], task, asking, percent, *[None] * 5]


def save_scores(path: Path, groups: dict[str, Group], older: list[OlderRow]) -> None:
    if path.is_file() and path.stat().st_size and not path.read_bytes().startswith(HEADER.encode()):
        raise UserError(f"--scores would replace {path}, which is no file of scores. Name another.")
    rows = [[row.name, number, *rest] for number, row in enumerate(older, start=1) for rest in older_scores(row)]
    for name, group in groups.items():
        rows += [[name, str(place_of(run)), *rest] for run in group for rest in scores_of(run)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([HEADER.split(","), *(map(spreadsheet_cell, row) for row in rows)])
    with atomic(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))
    say(f"Wrote {path}")
