"""The report's pictures. They need matplotlib, which is optional."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from app.report.methods import Methods
from plumbing.console import say, warn
from plumbing.errors import UserError
from plumbing.files import atomic

Losses = Mapping[str, dict[str, dict[str, dict[int, float]]]]  # run -> task -> column -> step -> value
MARKERS = "osD^vPX*"  # so that lines which lie on each other, or are printed in grey, can be told apart


def colour(index: int) -> str:
    return f"C{index}" if index % 11 < 10 else "black"  # matplotlib has ten


def style(index: int, name: str) -> dict[str, Any]:
    marker = MARKERS[index % len(MARKERS)]
    label = name and " " + name.replace("$", r"\$")  # matplotlib hides one that starts with _, and reads $ as a formula
    return {"label": label, "color": colour(index), "marker": marker, "fillstyle": "none"}


def draw_means(panel: Any, points: Mapping[Any, list[float]], index: int, name: str = "") -> None:
    """At each x the mean of the runs, with a bar for their standard deviation."""
    xs = sorted(points)
    means = [mean(points[x]) for x in xs]
    panel.plot(xs, means, **style(index, name))
    panel.errorbar(xs, means, [stdev(points[x]) if points[x][1:] else 0 for x in xs], fmt="none", color=colour(index))


def panels(figure: Any, tasks: Iterable[str], n_runs: int) -> dict[str, Any]:
    """One for each task, four to a row."""
    names = list(dict.fromkeys(tasks))
    rows = math.ceil(len(names) / 4)
    columns = min(len(names), 4)
    figure.set_size_inches(max(6, 3 * columns), 3 * rows + 0.25 * n_runs)
    return {task: figure.add_subplot(rows, columns, place, title=task) for place, task in enumerate(names, start=1)}


def draw_losses(figure: Any, losses: Losses) -> None:
    by_task = panels(figure, (task for curves in losses.values() for task in curves), len(losses))
    for index, (name, curves) in enumerate(losses.items()):
        for task, curve in curves.items():
            by_task[task].plot(list(curve["loss"]), list(curve["loss"].values()), colour(index), alpha=0.4, lw=0.7)
            by_task[task].plot(list(curve["dev_loss"]), list(curve["dev_loss"].values()), **style(index, name))
            by_task[task].set(xlabel="step", yscale="log")
    figure.axes[0].set_ylabel("loss: each step's, and on dev (marked)")


def draw_scores(figure: Any, matrices: dict[str, list[list[dict[str, float]]]]) -> None:
    """A panel for each task, with the mean of its score over the seeds after each stage."""
    tasks = [task for seeds in matrices.values() for task in seeds[0][-1]]
    n_stages = max(len(seeds[0][-1]) for seeds in matrices.values())
    for task, panel in panels(figure, tasks, len(matrices)).items():
        for index, (name, seeds) in enumerate(matrices.items()):
            points: dict[int, list[float]] = {}  # tasks learnt -> the seeds' scores
            for stage in (stage for matrix in seeds for stage in matrix if task in stage):
                points.setdefault(len(stage), []).append(stage[task])
            draw_means(panel, points, index, name)
        panel.set(xlabel="tasks learnt", xticks=range(1, n_stages + 1, math.ceil(n_stages / 10)))
        panel.set(xlim=(0.8, n_stages + 0.2), ylim=(-4, 104))
    figure.axes[0].set_ylabel("score")


def draw_growth(figure: Any, totals: dict[str, list[int]]) -> None:
    figure.set_size_inches(6, 3 + 0.25 * len(totals))
    panel = figure.subplots()
    for index, (name, counts) in enumerate(totals.items()):
        panel.plot(range(1, len(counts) + 1), [count / 1e6 for count in counts], **style(index, name))
    panel.set(xlabel="tasks learnt", xticks=range(1, max(map(len, totals.values())) + 1))
    panel.set(ylabel="millions of parameters", ylim=(0, 1.1 * panel.get_ylim()[1]))


def name_points(panel: Any, points: Sequence[tuple[str, int, float, float]], sides: Sequence[int]) -> None:
    """Each name goes to the nearest free place beside its point. A thin line joins the two."""
    from matplotlib.transforms import Bbox

    taken = [Bbox([panel.transData.transform(point[2:])] * 2).padded(4) for point in points]
    frame = panel.bbox.frozen()
    places = [(side, rise) for rise in sorted(range(-240, 241, 3), key=abs) for side in sides]
    for name, index, *point in points:
        line = {"arrowstyle": "-", "color": colour(index), "lw": 0.5, "relpos": (0, 0.5), "shrinkA": 0}
        text = panel.annotate(name, point, (0, 0), textcoords="offset points", va="center", size=8, parse_math=False)
        box, scale = text.get_window_extent(), panel.figure.dpi / 72
        moved = {
            (side, rise): box.translated(8 * side * scale - box.width * (side < 0), rise * scale)
            for side, rise in places
        }
        free = (
            at for at, to in moved.items() if not to.count_overlaps(taken) and frame.count_contains(to.corners()) == 4
        )
        side, rise = next(free, places[0])
        taken.append(moved[side, rise])
        text.set(position=(8 * side, rise), ha="left" if side > 0 else "right", in_layout=False)
        panel.annotate("", point, (7 * side, rise), textcoords="offset points", arrowprops=line).set_in_layout(False)


def draw_methods(figure: Any, methods: Methods) -> None:
    """The score along the stream, and the final one against all that a method keeps."""
    figure.set_size_inches(11, max(4, 0.3 * len(methods)))
    along, against = figure.subplots(1, 2, sharey=True)
    ends, sizes = [], []
    for index, (name, runs) in enumerate(methods.items()):
        if stages := sorted(set.intersection(*(set(run.curve) for run in runs))):
            means = [mean(run.curve[stage] for run in runs) for stage in stages]
            along.plot(stages, means, ".-", color=colour(index), lw=1)
            ends.append((name, index, stages[-1], means[-1]))
            if all(run.kept_bytes is not None for run in runs):
                kept = mean(run.kept_bytes or 0 for run in runs)
                draw_means(against, {kept: [run.curve[stages[-1]] for run in runs]}, index)
                sizes.append((name, index, kept, means[-1]))
    n_stages = max(len(runs[0].rows) for runs in methods.values())
    along.set(xlabel="tasks learnt", xticks=range(1, n_stages + 1, math.ceil(n_stages / 10)))
    for_names = min(0.7, 0.06 + max(map(len, methods)) / 75)  # of the panel, across which about 75 letters fit
    along.set(xlim=(0.8, 0.8 + (n_stages - 0.8) / (1 - for_names)), ylabel="mean score, with no task named")
    against.set_xscale("symlog", linthresh=1e4, linscale=0.5)  # which has a place for 0
    against.set(xlabel="bytes kept, with the router's", xlim=(-5e3, 30 * max([1e5, *(size[2] for size in sizes)])))
    figure.draw_without_rendering()  # so that the panels have their places
    figure.set_layout_engine("none")
    name_points(along, sorted(ends, key=lambda end: -end[3]), sides=[1])
    name_points(against, sizes, sides=[1, -1])


def save(path: Path, draw_it: Callable[[Any], None]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        warn(f"{path} was not drawn, since that needs matplotlib. Get it with: pip install matplotlib")
        return
    draw_it(figure := Figure(layout="constrained"))
    lines = {line.get_label(): line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]}
    if lines:
        figure.legend(lines.values(), [str(label) for label in lines], loc="outside lower center", frameon=False)
    if (kind := path.suffix[1:].lower() or "png") not in figure.canvas.get_supported_filetypes():
        raise UserError(f"No picture can be drawn as {path}. End its name in .png, .pdf or .svg.")
    with atomic(path) as file:
        figure.savefig(file, format=kind, dpi=110)
    say(f"Drew {path}")
