"""Draw each task's score against the parameters that it adds, from runs with adapters of several widths."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from app.report.plots import panels, save
from app.report.runs import Results, Score, finished_results
from app.report.tables import size_of
from plumbing.process import command

Points = dict[str, dict[int, Score]]  # task -> parameters -> score


def all_but_the_width(run: Results, task: str) -> object:
    entry, score = run.entries[task], run.named.scores[task]
    recipe = vars(entry.settings.recipe) | {"widths": None, "lr": None}  # each width has the rate that suits it
    return recipe, run.backbone_digest, entry.trained_on.sha256, score.data.sha256, score.way


def points_of(runs: Sequence[Results]) -> Points:
    """For each task of the first run, the runs that differ from it in nothing else."""
    points: Points = {}
    for task in runs[0].tasks:
        for run in runs:
            if task in run.tasks and all_but_the_width(run, task) == all_but_the_width(runs[0], task):
                points.setdefault(task, {})[size_of(run, task)[1].added] = run.named.scores[task]
    return {task: dict(sorted(scores.items())) for task, scores in points.items()}


def draw(points: Points, figure: Any) -> None:
    for task, panel in panels(figure, points, 0).items():
        panel.plot(list(points[task]), [score.main for score in points[task].values()], "o-")
        for parameters, score in points[task].items():
            panel.vlines(parameters, *score.intervals[score.metric])
        panel.set(xscale="log", xlabel="parameters added")
    figure.axes[0].set_ylabel("score, with its 95% interval")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.widths", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders, or their results.json")
    parser.add_argument("--plot", type=Path, default="widths.png", metavar="FILE", help="(default: widths.png)")
    flags = parser.parse_args(argv)
    with command():
        points = points_of([finished_results(place) for place in flags.runs])
        for task, scores in points.items():
            print(f"{task}:", ", ".join(f"{score.main:.2f} with {added:,}" for added, score in scores.items()))
        save(flags.plot, partial(draw, points))


if __name__ == "__main__":
    main()
