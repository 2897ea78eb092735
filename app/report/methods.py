"""The tables that set methods side by side: a row for each method and setting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import mean

from app.report.compare import Group, draws_of, forgetting, has_voted, headline, routed_curve, score_matrix, seeds_of
from app.report.runs import Results
from app.report.tables import mean_without_router, seconds, spread
from app.run.older import OlderRow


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
    when_learnt: dict[str, float] = field(default_factory=dict)
    without_router: float | None = None
    steps: float | None = None
    seconds: float | None = None
    kept_bytes: int | None = None
    seed: object = None
    draw: object = None
    scored: frozenset[str] = frozenset()  # the digests of the rows


Methods = dict[str, list[Figures]]  # by the name of their row


def total(run: Results, name: str) -> int | None:
    """Of one of its tasks' sizes, which older results may lack."""
    counts: list[int | None] = [getattr(entry.size, name, None) for entry in run.entries.values()]
    return None if None in counts else sum(filter(None, counts))


def figures_of(run: Results) -> Figures:
    matrix, curve = score_matrix(run), routed_curve(run)
    steps, training = total(run, "steps"), seconds(run, per_epoch=False)
    when_learnt = {task: stage[task] for task, stage in zip(run.tasks, matrix, strict=False)}
    is_whole = len(curve) == len(run.tasks)
    return Figures(
        rows={task: (run.routed if curve else run.named).scores[task].data.examples for task in run.tasks},
        named=headline(run.named.scores),
        unnamed=headline(run.routed.scores) if curve else {},
        curve=curve,
        forgetting_unnamed=forgetting([headline(stage) for stage in run.routed.stages]) if is_whole else None,
        parameters=total(run, "added"),
        forgetting_named=forgetting(matrix),
        when_learnt=when_learnt if len(matrix) == len(run.tasks) else {},
        without_router=mean_without_router(run) if has_voted([run]) else None,
        steps=None if steps is None else steps / len(run.tasks),
        seconds=None if training is None else training + sum(e.times.other_seconds or 0 for e in run.entries.values()),
        kept_bytes=total(run, "kept_bytes"),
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


def what_varies(runs: Sequence[Figures]) -> str:
    seeds, draws, orders = map(set, zip(*((run.seed, run.draw, tuple(run.rows)) for run in runs), strict=True))
    counts = {"seeds": len(seeds), "draws": len(draws), "orders": len(orders)}
    return ", ".join(f"{n} {kind}" for kind, n in counts.items() if n > 1)


def mean_of(scores: dict[str, float]) -> float | None:
    return mean(scores.values()) if scores else None


def over_all_rows(run: Figures, scores: dict[str, float]) -> float | None:
    return sum(scores[task] * n for task, n in run.rows.items()) / sum(run.rows.values()) if scores else None


def counted(values: Sequence[float | None]) -> str:
    """A count that is the same in every run needs no spread."""
    return spread(values[:1] if len(set(values)) == 1 else values, digits=0)


def tasks_in(methods: Methods) -> list[str]:
    return list(dict.fromkeys(task for runs in methods.values() for task in runs[0].rows))


def task_table(methods: Methods) -> Iterator[list[str]]:
    tasks = tasks_in(methods)
    yield ["Method", *tasks, "All rows", "All rows, task named", "Parameters added"]
    for name, runs in methods.items():
        if all(run.unnamed for run in runs):
            cells = [[run.unnamed.get(task) for run in runs] for task in tasks]
            cells += [
                [over_all_rows(run, run.unnamed) for run in runs],
                [over_all_rows(run, run.named) for run in runs],
            ]
            yield [name, *(spread(cell, 1) for cell in cells), counted([run.parameters for run in runs])]


def method_table(methods: Methods) -> Iterator[list[str]]:
    def scores(run: Figures) -> dict[str, float | None]:
        return {
            "No task named": mean_of(run.unnamed),
            "Task named": mean_of(run.named),
            "Adapters alone, task named": run.without_router,
            **{f"{task} when learnt": run.when_learnt.get(task) for task in tasks_in(methods)},
            "Forgetting, no task named": run.forgetting_unnamed,
            "Forgetting, task named": run.forgetting_named,
        }

    headings = list(scores(next(iter(methods.values()))[0]))
    yield ["Method", "Runs", "Over", *headings, "Steps a task", "Training seconds", "Bytes kept"]
    for name, runs in methods.items():
        cells = [spread([scores(run)[heading] for run in runs], 1) for heading in headings]
        costs = [counted([run.steps for run in runs]), spread([run.seconds for run in runs], 0)]
        yield [name, str(len(runs)), what_varies(runs), *cells, *costs, counted([run.kept_bytes for run in runs])]


METHOD_TABLES = {
    "Each task's final score, with no task named": task_table,
    "The methods side by side: the mean over tasks, ± the runs' standard deviation": method_table,
}
