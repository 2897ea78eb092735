"""The comparison of methods: one table, with a row for each method and setting, and a caption for what they share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import mean

import numpy as np

from app.report.compare import (
    Group,
    bracketed,
    draws_of,
    forgetting,
    headline,
    marks_of,
    routed_curve,
    routed_forgetting,
    score_matrix,
    seeds_of,
)
from app.report.markup import Rows
from app.report.paired import Marked, Marks, difference
from app.report.runs import Results, ScoreHistory
from app.report.tables import seconds, spread
from app.run.older import OlderRow
from lamol import LamolRecipe


@dataclass(frozen=True)
class Figures:
    """Of one run. What it cannot tell is None, or empty."""

    rows: dict[str, int]  # by task, how many were scored
    named: dict[str, float]
    unnamed: dict[str, float]
    curve: dict[int, float]  # tasks learnt -> their mean with no task named
    forgetting_unnamed: float | None
    parameters: int | None
    forgetting_named: float | None = None
    marked_named: Marked = field(default_factory=dict)
    marked_unnamed: Marked = field(default_factory=dict)
    seconds: float | None = None
    kept_bytes: int | None = None
    router_bytes: int | None = None  # a part of those
    has_model: bool = False
    trains: bool = True
    marks: Sequence[str] = ()  # of its name
    given_away: Sequence[str] = ()
    seed: object = None
    draw: object = None
    scored: frozenset[str] = frozenset()  # the digests of the rows


Methods = dict[str, list[Figures]]  # by the name of their row


def total(run: Results, name: str) -> int | None:
    """Of one of its tasks' sizes, which older results may lack."""
    counts: list[int | None] = [getattr(entry.size, name, None) for entry in run.entries.values()]
    return None if None in counts else sum(filter(None, counts))


def marked(history: ScoreHistory) -> Marked:
    """Empty, unless every task has marks."""
    stamps = {task: score.data for task, score in history.scores.items()}
    if history.marks.keys() != stamps.keys():
        return {}
    return {
        t: Marks(stamps[t].sha256, 100 * np.array(x) * len(x) / stamps[t].examples) for t, x in history.marks.items()
    }


def figures_of(run: Results) -> Figures:
    curve, entries = routed_curve(run), run.entries.values()
    return Figures(
        rows={task: (run.routed if curve else run.named).scores[task].data.examples for task in run.tasks},
        named=headline(run.named.scores),
        unnamed=headline(run.routed.scores) if curve else {},
        curve=curve,
        forgetting_unnamed=routed_forgetting(run),
        parameters=total(run, "added"),
        forgetting_named=forgetting(score_matrix(run)),
        marked_named=marked(run.named),
        marked_unnamed=marked(run.routed) if curve else {},
        seconds=seconds(run),
        kept_bytes=total(run, "kept_bytes"),
        router_bytes=total(run, "router_bytes"),
        has_model=any((e.size and e.size.has_model) or isinstance(e.settings.recipe, LamolRecipe) for e in entries),
        trains=total(run, "steps") != 0,
        marks=marks_of(run),
        given_away=run.given_away if curve else (),
        seed=seeds_of(run),
        draw=draws_of(run),
        scored=frozenset(run.named.examples.values()),
    )


def methods_in(groups: dict[str, Group], older: Sequence[OlderRow]) -> Methods:
    methods: Methods = {}
    for row in older:
        curve = {len(stage): mean(stage.values()) for stage in row.stages}
        figures = Figures(row.rows, row.named, row.stages[-1], curve, forgetting(row.stages), row.parameters)
        n_namesakes = sum(name.startswith(row.name) for name in methods)
        methods[row.name + f" {n_namesakes + 1}" * bool(n_namesakes)] = [figures]
    return methods | {name: list(map(figures_of, group)) for name, group in groups.items()}


def are_scored_alike(methods: Methods) -> bool:
    """Older rows can be compared by their counts alone."""
    counts = {frozenset(pair for run in runs for pair in run.rows.items()) for runs in methods.values()}
    digests = {frozenset[str]().union(*(run.scored for run in runs)) for runs in methods.values()}
    return len(counts) == 1 and len(digests - {frozenset()}) <= 1


def shared_marks(methods: Methods) -> list[str]:
    """A method that trains nothing has no steps, and that does not set it apart."""
    runs = [run for runs in methods.values() for run in runs]
    marks = dict.fromkeys(mark for run in runs for mark in run.marks)
    return [m for m in marks if all(m in run.marks or (m.endswith(" steps") and not run.trains) for run in runs)]


def shortened(methods: Methods) -> Methods:
    """The names lose the marks that all share, unless two would then be the same."""
    shared = shared_marks(methods)
    short = {
        name.replace(bracketed(runs[0].marks), bracketed([m for m in runs[0].marks if m not in shared]), 1): runs
        for name, runs in methods.items()
    }
    return short if len(short) == len(methods) else methods


def what_varies(runs: Sequence[Figures]) -> str:
    seeds, draws, orders = map(set, zip(*((run.seed, run.draw, tuple(run.rows)) for run in runs), strict=True))
    counts = {"seeds": len(seeds), "draws": len(draws), "orders": len(orders)}
    return f"{len(runs)} run{'s' * (len(runs) > 1)}" + bracketed([f"{n} {kind}" for kind, n in counts.items() if n > 1])


def mean_of(scores: dict[str, float]) -> float | None:
    return mean(scores.values()) if scores else None


def over_all_rows(run: Figures, scores: dict[str, float]) -> float | None:
    return sum(scores[task] * n for task, n in run.rows.items()) / sum(run.rows.values()) if scores else None


def counted(values: Sequence[float | None]) -> str:
    """A count that is the same in every run needs no spread."""
    return spread(values[:1] if len(set(values)) == 1 else values, digits=0)


def task_table(methods: Methods) -> Iterator[list[str]]:
    tasks = list(dict.fromkeys(task for runs in methods.values() for task in runs[0].rows))
    yield ["Method", *tasks, "All rows", "All rows, task named", "Parameters added"]
    for name, runs in methods.items():
        if all(run.unnamed for run in runs):
            cells = [[run.unnamed.get(task) for run in runs] for task in tasks]
            cells += [
                [over_all_rows(run, run.unnamed) for run in runs],
                [over_all_rows(run, run.named) for run in runs],
            ]
            yield [name, *(spread(cell, 1) for cell in cells), counted([run.parameters for run in runs])]


def distances(methods: Methods, marked_of: Callable[[Figures], Marked]) -> list[str]:
    """A run's partner has the same examples, and if it can, the same order and seed."""
    ordered = (sorted(runs, key=lambda run: repr((run.draw, list(run.rows), run.seed))) for runs in methods.values())
    first, *others = (list(map(marked_of, runs)) for runs in ordered)
    found = [difference(runs, first) for runs in others]
    return ["", *(f"{x[0]:+.1f} ({x[0] - x[1]:+.1f} to {x[0] + x[1]:+.1f})" if x else "" for x in found)]


def columns_of(methods: Methods) -> dict[str, list[str]]:
    def scores(score: Callable[[Figures], float | None], digits: int = 1) -> list[str]:
        return [spread(list(map(score, runs)), digits) for runs in methods.values()]

    def sizes(size: Callable[[Figures], int | None]) -> list[str]:
        return [cell.partition(" ± ")[0] for cell in scores(size, 0)]

    unnamed = scores(lambda run: mean_of(run.unnamed))
    counts = list(map(what_varies, methods.values()))
    return {
        "Method": list(methods),
        "Runs": counts if len(set(counts)) > 1 else [],
        "No task named": unnamed,
        "Distance, no task named": distances(methods, lambda run: run.marked_unnamed),
        "Task named": scores(lambda run: mean_of(run.named)),
        "Distance, task named": distances(methods, lambda run: run.marked_named),
        "Forgetting, no task named": scores(lambda run: run.forgetting_unnamed),
        "Forgetting, task named": [] if all(unnamed) else scores(lambda run: run.forgetting_named),
        "Training seconds": scores(lambda run: run.seconds, 0),
        "Bytes kept": sizes(lambda run: run.kept_bytes and run.kept_bytes - (run.router_bytes or 0)),
        "Router's bytes": sizes(lambda run: run.router_bytes),
    }


def caption(methods: Methods, columns: dict[str, list[str]], shared: Sequence[str]) -> Iterator[str]:
    def rows_where(holds: Callable[[Figures], object]) -> str:
        return ", ".join(name for name, runs in methods.items() if any(map(holds, runs)))

    first, runs = next(iter(methods.items()))
    has_several = any(len(each) > 1 for each in methods.values())
    yield f"All methods share this: {', '.join(shared)}." if shared else ""
    yield "" if "Runs" in columns else f"Each has {what_varies(runs)}."
    yield "A score is the mean over the tasks" + (", ± the runs' standard deviation." if has_several else ".")
    if paired := [cells for heading, cells in columns.items() if heading.startswith("Distance")]:
        over = "and the runs" if len(runs) > 1 else "alone, since one run cannot show what another seed would do"
        yield f"A distance is from {first}, with a 95% interval that is paired over the examples {over}."
    if (not paired and len(methods) > 1) or any("" in cells[1:] for cells in paired):
        yield "A row has no distance if its runs were scored on other examples than the first row's, or kept no marks."
    if "Bytes kept" in columns:
        whole = rows_where(lambda run: run.has_model)
        on_top = f"The bytes of {whole} replace the backbone, and any others come" if whole else "The bytes come"
        yield f"{on_top} on top of {'it' if whole else 'the backbone'}."
    if rows_where(lambda run: run.kept_bytes and run.router_bytes is None):
        yield "Where the router's bytes are not given, any that there are count among the method's."
    if told := list(dict.fromkeys(task for each in methods.values() for run in each for task in run.given_away)):
        yield f"The question gives the task away for {', '.join(told)}, so it matters little whether that is named."


def comparison(methods: Methods) -> tuple[Rows, str]:
    """The table, without the columns that no row can fill, and its caption."""
    short = shortened(methods)
    columns = {heading: cells for heading, cells in columns_of(short).items() if any(cells)}
    rows = [list(columns), *map(list, zip(*columns.values(), strict=True))]
    return rows, " ".join(filter(None, caption(short, columns, shared_marks(methods))))
