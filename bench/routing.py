"""How many inputs route.py sends to their own task. Routing uses no adapter, so nothing has to be trained for this."""

import argparse
from collections.abc import Sequence
from statistics import mean

from app.bounds import count
from app.flags import DATA_DIR_HELP
from app.tasks.builtin import DataFolder
from app.tasks.names import parse_task
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from app.tasks.source import Source, load
from data import Task
from gpt2 import load_gpt2
from plumbing.datasets import find_data
from plumbing.probe import pick_device
from plumbing.process import command
from route import Router, route_statistics
from speed import tune


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.routing", description=__doc__)
    add = parser.add_argument
    add("tasks", nargs="+", metavar="TASK", help="as after train.py --tasks")
    add("--context-only", action="store_true", help="route without the question (default: with it)")
    add("--split", choices=("dev", "test"), default="test", help="the split to route (default: test)")
    add("--limit", type=count, metavar="N", help="route about N examples of each task (default: all)")
    add("--model", default="gpt2", help="the backbone (default: gpt2)")
    add("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    flags = parser.parse_args(argv)
    with command():
        model = tune(load_gpt2(flags.model, pick_device(None)))
        built_in = DataFolder(find_data(flags.data_dir))
        sources: dict[str, Source] = {
            task: OwnTask(OwnFiles(files, {}, wants_dev=flags.split == "dev")) if files else built_in
            for task, files in map(parse_task, flags.tasks)
        }
        tasks = [Task(t, load(s, t, "train")[0], s.grading(t).labels) for t, s in sources.items()]
        by_task = {task.name: route_statistics(model, task) for task in tasks}
        router = Router(model, by_task, flags.context_only)
        shares = []
        for task, source in sources.items():
            chosen = [nearest.task for nearest in router(load(source, task, flags.split, flags.limit)[0])]
            shares.append(100 * chosen.count(task) / len(chosen))
            counts = ", ".join(f"{chosen.count(other):,} to {other}" for other in sources if other in chosen)
            print(f"{task}: {shares[-1]:.2f}% of {len(chosen):,} ({counts})")
        print(f"mean: {mean(shares):.2f}%")


if __name__ == "__main__":
    main()
