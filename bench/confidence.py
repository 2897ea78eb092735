"""How well ask.py's confidence tells inputs of no task, and mistakes, from the rest. For a run of closed labels."""

import argparse
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import mean

import numpy as np

from app.answer import LoadedRun, find_routes, respond
from app.bounds import count
from app.flags import DATA_DIR_HELP
from app.run.facts import Way
from app.run.sources import Sources
from app.tasks.builtin import DataFolder
from app.tasks.names import parse_task
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from app.tasks.source import load
from app.unseen import Unseen
from bench.harness import read_run
from data import Example
from plumbing.datasets import find_data
from plumbing.probe import pick_device
from plumbing.process import command

BANDS = (0.0, 0.1, 0.5, 0.9, 1.0)


def auroc(high: Sequence[float], low: Sequence[float]) -> float:
    """The percent of pairs in which the value that should be higher is. A tie counts half."""
    return float(50 + 50 * np.sign(np.subtract.outer(high, low)).mean())


def ask(loaded: LoadedRun, examples: Sequence[Example]) -> list[tuple[float, bool]]:
    """Each example's confidence, and whether its answer is right. A question would give another task away."""
    inputs = [Example(example.context, "", ()) for example in examples]
    replies = respond(loaded, inputs, find_routes(loaded, inputs), 1, confidence=True)
    return [(r.confidence or 0.0, r.prediction in e.answers) for r, e in zip(replies, examples, strict=True)]


def values(loaded: LoadedRun, examples: Sequence[Example]) -> list[float]:
    return [value for value, _ in ask(loaded, examples)]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.confidence", description=__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run of train.py")
    add("others", nargs="*", metavar="TASK", help="tasks that the run has not learnt, as after train.py --tasks")
    add("--split", choices=("dev", "test"), default="test", help="the split to ask (default: test)")
    add("--limit", type=count, default=100, metavar="N", help="inputs of each task (default: about 100)")
    add("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    flags = parser.parse_args(argv)
    with command():
        loaded = read_run(flags.run, pick_device(None))
        built_in = DataFolder(find_data(flags.data_dir))
        unseen = Unseen(Sources(loaded.run, flags.data_dir))
        by_task = {task: unseen.of(task, Way(flags.split, rows=flags.limit)).examples for task in loaded.tasks}
        answered = ask(loaded, [example for some in by_task.values() for example in some])
        known, right, wrong = ([v for v, ok in answered if ok in kind] for kind in ({True, False}, {True}, {False}))
        for low, high in pairwise(BANDS):
            if marks := [ok for value, ok in answered if low < value <= high or value == low == 0]:
                print(f"confidence {low} to {high}: {len(marks):,} inputs, {100 * mean(marks):.1f}% right")
        if right and wrong:
            print(f"AUROC, {len(wrong):,} mistakes: {auroc(right, wrong):.1f}")
        for task, files in map(parse_task, flags.others):
            outside = load(
                OwnTask(OwnFiles(files, {}, wants_dev=flags.split == "dev")) if files else built_in,
                task,
                flags.split,
                flags.limit,
            )[0]
            print(f"AUROC, texts of {task}: {auroc(known, values(loaded, outside)):.1f}")
        if len(by_task) < 2:
            print("No task can be left out in turn, since the run has only one.")
            return
        # Tasks are learnt apart, so a router that lacks one gives exactly the run that never saw it.
        areas = []
        for left_out, outside in by_task.items():
            loaded.router = loaded.make_router([task for task in by_task if task != left_out])
            inside = [example for task in loaded.router.by_task for example in by_task[task]]
            areas.append(auroc(values(loaded, inside), values(loaded, outside)))
        print(f"AUROC, each task's labels left out in turn: {mean(areas):.1f} ({min(areas):.1f} to {max(areas):.1f})")


if __name__ == "__main__":
    main()
