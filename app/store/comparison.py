"""A saved comparison: a JSON list, each of whose items is a run's results, or in older files a row of percents."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.store.results import NAME_A_RUN, Results, check_finished, results_path
from plumbing.errors import BadFile, with_advice
from plumbing.files import read_json


@dataclass(frozen=True)
class OlderRow:
    """It does not say which model, steps or seed it had, so it is never pooled."""

    name: str
    rows: dict[str, int]  # by task, how many were scored
    stages: list[dict[str, float]]  # with no task named
    named: dict[str, float]
    parameters: int


def older_row(path: Path, number: int, item: Any) -> OlderRow:
    try:
        how, rows = item["scored on"], {task: int(n) for task, n in item["rows"].items()}
        marks = [f"saved in {path.name}", "sample" if how["sample"] else f"draw {how['draw']}"]
        marks += [how["split"]] * (how["split"] != "test")
        stages = [{task: float(stage[task]) for task in list(rows)[:n]} for n, stage in enumerate(item["stages"], 1)]
        named = {task: float(item["named"][task]) for task in rows}
        if not rows or len(stages) != len(rows):
            raise ValueError
        return OlderRow(f"{item['method']} ({', '.join(marks)})", rows, stages, named, int(item["parameters"]))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadFile(f"{path}, item {number}: this is not what a comparison has saved") from None


def read_runs(place: Path) -> list[Results | OlderRow]:
    """Of a run folder, a results.json or a saved comparison."""
    with with_advice(NAME_A_RUN):
        content = read_json(path := results_path(place))
        if not isinstance(content, list) or not content:
            return [check_finished(Results.parse(path, content))]
        return [
            check_finished(Results.parse(path.with_name(f"{path.name}#{number}"), item))
            if isinstance(item, dict) and "format" in item
            else older_row(path, number, item)
            for number, item in enumerate(content, start=1)
        ]
