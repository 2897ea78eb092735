"""report.py's command."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from app.flags import ReportOptions, report_flags
from app.report import plots
from app.report.compare import Group, by_order, group_runs, machines_of, score_matrix
from app.report.markup import FORMATS
from app.report.methods import Methods, are_scored_alike, comparison, methods_in, shortened, task_table
from app.report.runs import Results, read_runs
from app.report.scores import save_scores
from app.report.tables import TABLES, growth
from app.run.curves import curve_path, read_curve
from app.run.older import OlderRow
from plumbing.console import printable, warn
from plumbing.errors import UserError
from plumbing.process import command


def learning_curves(run: Results) -> dict[str, dict[str, dict[int, float]]]:
    """Those that lie beside a run's own results.json."""
    paths = {task: curve_path(run.path.parent, task) for task in run.tasks if run.path.name == "results.json"}
    return {task: read_curve(path) for task, path in paths.items() if path.is_file()}


def read_all(options: ReportOptions) -> tuple[dict[str, Group], list[OlderRow]]:
    pools, older = [], []
    for name, paths in options.runs:
        found = [run for path in paths for run in read_runs(path)]
        pools.append((name, [run for run in found if isinstance(run, Results)]))
        older += [row for row in found if isinstance(row, OlderRow)]
        if name and len(pools[-1][1]) < len(found):
            raise UserError(f"{name}= has rows that do not say how they were made. Name their file by itself.")
    return group_runs(pools), older


def draw_all(folder: Path, groups: dict[str, Group], methods: Methods) -> None:
    if groups:
        ordered = by_order(groups)
        matrices = {name: [score_matrix(run) for run in group] for name, group in ordered.items()}
        totals = {name: growth(group[0]) for name, group in groups.items()}
        losses = {name: learning_curves(group[0]) for name, group in ordered.items()}
        plots.save(folder / "forgetting.png", partial(plots.draw_scores, matrices=matrices))
        plots.save(folder / "parameters.png", partial(plots.draw_growth, totals=totals))
        if any(losses.values()):
            plots.save(folder / "curves.png", partial(plots.draw_losses, losses=losses))
    if methods:
        plots.save(folder / "routed.png", partial(plots.draw_methods, methods=methods))


def report(argv: Sequence[str] | None) -> None:
    options = report_flags(argv)
    groups, older = read_all(options)
    methods = methods_in(groups, older)
    if options.scores:
        save_scores(options.scores, groups, older)
    if not options.brief:
        tables = {title: list(table(groups)) for title, table in TABLES.items()} if groups else {}
        tables["Each task's final score, with no task named"] = list(task_table(methods))
        for title, rows in tables.items():
            if len(rows) > 1:
                print(printable(FORMATS[options.format](title, rows)))
    print(printable(FORMATS[options.format]("The methods side by side", *comparison(methods))))
    if not are_scored_alike(methods):
        warn("the rows were not all scored on the same examples, so their scores do not all measure the same thing")
    machines = sorted({str(machine) for group in groups.values() for machine in machines_of(group)})
    if len(machines) > 1:
        warn(f"the times cannot all be compared, since they are from {' and from '.join(machines)}")
    unnamed = {name: runs for name, runs in shortened(methods).items() if all(run.curve for run in runs)}
    if options.plots:
        draw_all(options.plots, groups, unnamed)
    if options.plot and not unnamed:
        raise UserError("--plot draws scores with no task named, and no run has any. Run evaluate.py with --route.")
    if options.plot:
        plots.save(options.plot, partial(plots.draw_methods, methods=unnamed))


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        report(argv)
