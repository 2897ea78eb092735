"""report.py's command."""

from collections.abc import Sequence

from app.commands.flags import report_flags
from app.reporting.compare import by_order, group_runs, routed_curve, score_matrix
from app.reporting.markup import FORMATS
from app.reporting.plots import draw
from app.reporting.tables import TABLES, growth, routed_groups
from app.store.curves import curve_path, read_curve
from app.store.results import Results, finished_results
from plumbing.console import printable
from plumbing.process import command


def learning_curves(run: Results) -> dict[str, dict[str, dict[int, float]]]:
    """Those that lie beside a run's own results.json."""
    paths = {task: curve_path(run.path.parent, task) for task in run.tasks if run.path.name == "results.json"}
    return {task: read_curve(path) for task, path in paths.items() if path.is_file()}


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        options = report_flags(argv)
        groups = group_runs([(name, list(map(finished_results, paths))) for name, paths in options.runs])
        for title, table in TABLES.items():
            if len(rows := list(table(groups))) > 1:
                print(printable(FORMATS[options.format](title, rows)))
        if options.plots:
            groups = by_order(groups)
            routed = {name: list(map(routed_curve, group)) for name, group in routed_groups(groups).items()}
            matrices = {name: [score_matrix(run) for run in group] for name, group in groups.items()}
            losses = {name: learning_curves(group[0]) for name, group in groups.items()}
            draw(options.plots, matrices, {name: growth(group[0]) for name, group in groups.items()}, routed, losses)
