"""The report's tables, with the paper's figures where it has any."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from statistics import mean, stdev

from app.method.method import ADAPTERS
from app.report.compare import (
    Group,
    Matrix,
    backward_transfer,
    by_order,
    caveats,
    forgetting,
    has_voted,
    headline,
    machines_of,
    other_metric,
    routed_curve,
    routed_forgetting,
    routed_matrix,
    score_matrix,
)
from app.report.markup import Code, Emphasised
from app.report.runs import Results
from app.run.card import Size
from app.tasks.builtin import CORPORA

PAPER_TASKS = ["sst", "srl", "woz"]
PAPER_SIZES = {"sst": (6920, 1821), "srl": (6414, 2201), "woz": (2536, 1646)}  # Table 1
PAPER_TIMES = {"adapters": (2650, 12), "lamol": (2919, 5)}  # Table 2: seconds, and epochs
PAPER_ORDERS = {"srl, sst, woz": (90.6, 67.3, 88.3), "srl, woz, sst": (90.8, 67.7, 88.1)}  # Table 4
PAPER_PARAMETERS = [(8_072_320, 7_087_104), (96_867_840, 85_045_248), (136_254_720, 124_432_128)]  # Table 5
GPT2_SMALL = Size(n_layer=12, in_blocks=85_054_464, in_all=124_442_880)


def spread(values: Sequence[float | None], digits: int = 2) -> str:
    """One value, or the mean and standard deviation of several. Nothing if one is unknown."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return ""
    return f"{mean(known):,.{digits}f}" + (f" ± {stdev(known):,.{digits}f}" if len(known) > 1 else "")


def columns_of(run: Results) -> dict[str, str]:
    """Column -> task. A score by another metric than the paper's never stands in the paper's column."""
    return {f"{task} ({metric})" if (metric := other_metric(run, task)) else task: task for task in run.tasks}


def score_columns(groups: Iterable[Group]) -> list[str]:
    pairs = [pair for group in groups for pair in columns_of(group[0]).items()]
    in_paper = [task for task in PAPER_TASKS if any(task == other for _, other in pairs)]
    return list(dict.fromkeys([*in_paper, *(column for column, _ in pairs)]))


def has_papers_stream(groups: dict[str, Group]) -> bool:
    return any(sorted(group[0].tasks) == sorted(PAPER_TASKS) for group in groups.values())


def score_cell(group: Group, column: str) -> str:
    if not (task := columns_of(group[0]).get(column)):
        return ""
    scores = [run.named.scores[task] for run in group]
    interval = " ({:.1f} to {:.1f})".format(*scores[0].intervals[scores[0].metric]) if len(group) == 1 else ""
    return spread([score.main for score in scores]) + interval


def stage_table(groups: dict[str, Group], matrix_of: Callable[[Results], Matrix] = score_matrix) -> Iterator[list[str]]:
    tasks = list(dict.fromkeys(task for group in groups.values() for task in group[0].tasks))
    yield ["Run", "After", *tasks]
    for name, group in by_order(groups).items():
        matrices = [{len(stage): stage for stage in matrix_of(run)} for run in group]
        for n_learnt in matrices[0]:
            cells = [spread([matrix.get(n_learnt, {}).get(task) for matrix in matrices]) for task in tasks]
            yield [name, group[0].tasks[n_learnt - 1], *cells]


def data_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    yield ["Task", "Data", "Train", "Scored", "Metric", "The paper's train / test"]
    rows = []
    for run, *_ in groups.values():
        for task, entry in run.entries.items():
            score = run.named.scores[task]
            paper = " / ".join(f"{size:,}" for size in PAPER_SIZES.get(task, ()))
            counts = [f"{stamp.examples:,}" for stamp in (entry.trained_on, score.data)]
            rows.append((task, ", ".join(caveats(run, task)) or "full", *counts, score.metric, paper))
    yield from map(list, dict.fromkeys(rows))


def seconds(run: Results) -> float | None:
    """All of learning the stream, and no scoring."""
    times = [entry.times.learning for entry in run.entries.values()]
    return None if None in times else sum(filter(None, times))


def epoch_seconds(run: Results) -> float | None:
    """Only the steps count here. Making examples to replay, for one, belongs to no epoch."""
    entries = run.entries.values()
    if any(entry.times.train_seconds is None or entry.steps is not None for entry in entries):
        return None
    return sum((entry.times.train_seconds or 0) / entry.settings.recipe.epochs for entry in entries)


def time_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    yield ["Run", "Epochs", "Seconds in all", "Seconds for an epoch of every task", "Hardware"]
    for name, group in groups.items():
        entries = group[0].entries.values()
        epochs = " / ".join(str(e.settings.recipe.epochs) if e.steps is None else f"{e.steps} steps" for e in entries)
        hardware = sorted({f"{m.name}, {m.workers} x {m.threads} threads, {m.precision}" for m in machines_of(group)})
        times = [spread(list(map(time, group)), digits=0) for time in (seconds, epoch_seconds)]
        yield [name, epochs, *times, "; ".join(hardware)]
    for method, (total, n_epochs) in PAPER_TIMES.items() if has_papers_stream(groups) else ():
        yield [Emphasised(f"the paper's {method}"), str(n_epochs), f"{total:,}", f"{total / n_epochs:.0f}", "V100"]


def without_router(run: Results) -> dict[str, float | None]:
    """Each task's score from its adapters alone. Where the router had a say, that is known only as em."""
    return {
        task: score.main if score.adapters_alone is None else score.adapters_alone if score.metric == "em" else None
        for task, score in run.named.scores.items()
    }


def mean_without_router(run: Results) -> float | None:
    return mean_if_known(list(without_router(run).values()))


def mean_if_known(values: list[float | None]) -> float | None:
    return None if None in values else mean(value or 0 for value in values)


def alone_row(name: str, group: Group, columns: list[str]) -> list[str]:
    def cell(task: str) -> str:
        em = spread([run.named.scores[task].adapters_alone for run in group])
        return spread([without_router(run)[task] for run in group]) or f"{em} by em"

    tasks = columns_of(group[0])
    cells = [cell(tasks[column]) if column in tasks else "" for column in columns]
    return [
        f"{name}, alone: without the router",
        str(len(group)),
        *cells,
        spread(list(map(mean_without_router, group))),
        "",
        "",
    ]


def score_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    tasks = score_columns(groups.values())
    yield ["Run", "Runs", *tasks, "Mean", "Forgetting", "Backward transfer"]
    for name, group in groups.items():
        matrices = [score_matrix(run) for run in group]
        final = spread([mean(headline(run.named.scores).values()) for run in group])
        measures = [spread([measure(matrix) for matrix in matrices]) for measure in (forgetting, backward_transfer)]
        yield [name, str(len(group)), *(score_cell(group, task) for task in tasks), final, *measures]
        if has_voted(group) and any(other[0].method != ADAPTERS for other in groups.values()):
            yield alone_row(name, group, tasks)
    for method in PAPER_TIMES if set(tasks) & set(PAPER_TASKS) else ():
        scores = {task: CORPORA[task].paper_scores[method] for task in PAPER_TASKS}
        cells = [spread([scores.get(task)]) for task in tasks]
        final = spread([mean(scores.values())]) if has_papers_stream(groups) else ""
        yield [Emphasised(f"the paper's {method}"), "", *cells, final, "", ""]


def routed_groups(groups: dict[str, Group]) -> dict[str, Group]:
    return {name: group for name, group in groups.items() if all(map(routed_curve, group))}


def routed_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    def figures(run: Results) -> list[float | None]:
        scores = run.routed.scores.values()
        return [
            mean(headline(run.named.scores).values()),
            mean_without_router(run) if has_voted([run]) else None,
            mean(headline(run.routed.scores).values()),
            mean_if_known([score.router_alone for score in scores]),
            mean_if_known([score.right_task for score in scores]),
            routed_forgetting(run),
        ]

    named = ["Mean, task named", "Adapters alone, task named"]
    unnamed = ["Mean, no task named", "Router alone", "Right task", "Forgetting, no task named"]
    yield ["Run", *named, *unnamed, "Rows of untaught labels"]
    for name, group in routed_groups(groups).items():
        untaught = sum(score.untaught or 0 for score in group[0].routed.scores.values())
        yield [name, *map(spread, zip(*map(figures, group), strict=True)), f"{untaught:,}"]


def routed_stage_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    groups = by_order(routed_groups(groups))
    stages = range(1, max((len(group[0].tasks) for group in groups.values()), default=0) + 1)
    yield ["Run", *map(str, stages)]
    for name, group in groups.items():
        yield [name, *(spread([routed_curve(run).get(stage) for run in group]) for stage in stages)]


def order_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    groups = {name: group for name, group in groups.items() if group[0].method == ADAPTERS}
    groups = {name: group for name, group in groups.items() if sorted(group[0].tasks) == sorted(PAPER_TASKS)}
    columns = score_columns(groups.values())
    yield ["Run", "Order", *columns, "Digests of the adapters"]
    for name, pooled in groups.items():
        for group in by_order({name: pooled}).values():
            digests = "; ".join(" ".join(run.entries[task].sha256[:6] for task in PAPER_TASKS) for run in group)
            yield [name, ", ".join(group[0].tasks), *(score_cell(group, column) for column in columns), Code(digests)]
    for order, scores in PAPER_ORDERS.items() if groups else ():
        yield [Emphasised("the paper's adapters"), order, *map(str, scores), *[""] * (len(columns) - len(scores)), ""]


def size_of(run: Results, task: str) -> tuple[str, Size]:
    """What was counted when the weights were stored. Older results are taken for GPT-2 small with bottlenecks."""
    entry = run.entries[task]
    widths = entry.settings.shape[0] if entry.settings.shape else ()
    name = "widths {} and {}".format(*widths) if widths else ""
    if entry.size:
        return name + f", on {run.backbone}" * (run.backbone != "gpt2"), entry.size
    return name, replace(GPT2_SMALL, added=12 * sum(2 * 768 * width + width + 768 for width in widths))


def parameter_table(groups: dict[str, Group]) -> Iterator[list[str]]:
    yield ["Part", "Adapters", "LAMOL", "Increase", "Increase %"]
    runs = [group[0] for group in groups.values() if group[0].method == ADAPTERS]
    found = (size_of(run, task) for run in runs for task in run.tasks)
    sizes = dict.fromkeys((name, Size(size.n_layer, size.in_blocks, size.in_all, size.added)) for name, size in found)
    sources = [(name, size.n_layer, parts_of(size)) for name, size in sizes if size.added]
    sources += [(Emphasised("the paper's"), 12, PAPER_PARAMETERS)] if sources else []
    for source, n_layer, rows in sources:
        for part, (more, plain) in zip(("1 layer", f"{n_layer} layers", "Total"), rows, strict=True):
            counts = [f"{number:,}" for number in (more, plain, more - plain)]
            yield [type(source)(f"{part}, {source}"), *counts, f"{100 * (more - plain) / plain:.2f}"]


def parts_of(size: Size) -> list[tuple[int, int]]:
    """With and without one task's adapters: in one block, in all blocks, and in all."""
    in_blocks = size.in_blocks + size.added, size.in_blocks
    in_one = in_blocks[0] // size.n_layer, in_blocks[1] // size.n_layer
    return [in_one, in_blocks, (size.in_all + size.added, size.in_all)]


def growth(run: Results) -> list[int]:
    """The parameters that the model has after each of a run's tasks."""
    sizes = [size_of(run, task)[1] for task in run.tasks]
    return list(accumulate((size.added for size in sizes), initial=sizes[0].in_all))[1:]


TABLES: dict[str, Callable[[dict[str, Group]], Iterator[list[str]]]] = {
    "Each task's score after each stage, task named": stage_table,
    "Each task's score after each stage, no task named": partial(stage_table, matrix_of=routed_matrix),
    "Table 1: data": data_table,
    "Table 2: training time": time_table,
    "Table 3: scores after the stream, task named, with 95% intervals or ± the runs' standard deviation": score_table,
    "Table 4: adapters in other orders": order_table,
    "Table 5: parameters": parameter_table,
    "Scores with the task named, and with no task named": routed_table,
    "The mean with no task named, by the number of tasks learnt": routed_stage_table,
}
