"""The report's pictures. They need matplotlib, which is optional."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import mean
from typing import Any

from plumbing.console import say, warn
from plumbing.files import atomic

Curves = Mapping[str, list[dict[int, float]]]  # run -> for each seed, tasks learnt -> score
Losses = Mapping[str, dict[str, dict[str, dict[int, float]]]]  # run -> task -> column -> step -> value
MARKERS = "osD^vPX*"  # so that lines which lie on each other, or are printed in grey, can be told apart


def style(index: int, name: str) -> dict[str, Any]:
    marker = MARKERS[index % len(MARKERS)]
    label = " " + name.replace("$", r"\$")  # matplotlib would hide one that starts with _, and read $ as a formula
    return {"label": label, "color": f"C{index}", "marker": marker, "fillstyle": "none"}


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
            by_task[task].plot(list(curve["loss"]), list(curve["loss"].values()), f"C{index}", alpha=0.4, lw=0.7)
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
            panel.plot(sorted(points), [mean(points[n]) for n in sorted(points)], **style(index, name))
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


def draw_routed(figure: Any, curves: Curves) -> None:
    figure.set_size_inches(6, 3 + 0.25 * len(curves))
    panel = figure.subplots()
    for index, (name, seeds) in enumerate(curves.items()):
        stages = [stage for stage in sorted(seeds[0]) if all(stage in curve for curve in seeds)]
        panel.plot(stages, [mean(curve[stage] for curve in seeds) for stage in stages], **style(index, name))
    panel.set(xlabel="tasks learnt", xticks=range(1, max(max(seeds[0]) for seeds in curves.values()) + 1))
    panel.set(ylabel="mean score", title="With no task named", ylim=(-4, 104))


def draw(
    folder: Path,
    matrices: dict[str, list[list[dict[str, float]]]],
    totals: dict[str, list[int]],
    curves: Curves,
    losses: Losses,
) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        warn("no plots were drawn, since they need matplotlib. Get it with: pip install matplotlib")
        return
    figures = {name: Figure(layout="constrained") for name in ("forgetting.png", "parameters.png")}
    draw_scores(figures["forgetting.png"], matrices)
    draw_growth(figures["parameters.png"], totals)
    if curves:
        draw_routed(figures.setdefault("routed.png", Figure(layout="constrained")), curves)
    if any(losses.values()):
        draw_losses(figures.setdefault("curves.png", Figure(layout="constrained")), losses)
    for name, figure in figures.items():
        lines = {line.get_label(): line for panel in figure.axes for line in panel.get_legend_handles_labels()[0]}
        figure.legend(lines.values(), [str(label) for label in lines], loc="outside lower center", frameon=False)
        with atomic(folder / name) as file:
            figure.savefig(file, format="png", dpi=110)
        say(f"Drew {folder / name}")
