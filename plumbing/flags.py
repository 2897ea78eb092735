"""The commands' flags."""

import argparse
import math
import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from plumbing.corpora import CORPORA
from plumbing.stored import METHOD


def positive(kind: type, what: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if 0 < kind(text) < math.inf:
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {what} above 0, not {text!r}")

    return parse


count, number = positive(int, "a whole number"), positive(float, "a number")


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--top-k", type=count, metavar="K", help="draw each token of an answer from the K likeliest; "
        "1 is greedy (default: 1 for the fast recipe, 20 for the paper's)")  # fmt: skip
    add("--model", metavar="NAME_OR_FOLDER", help="the backbone: a name on Hugging Face, such as distilgpt2, "
        "or a folder (default: the run's, or gpt2)")  # fmt: skip
    add("--device", metavar="D", help="cpu, cuda, cuda:1, mps... (default: cuda if there is one, or cpu)")


DATA_DIR_HELP = "where the data sets are, or go (default: $LIFELONG_DATA, the run's, or the user's cache)"


def train_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("train.py", description="Learn a stream of tasks, each in its own adapters.")
    add, data = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--tasks", nargs="+", required=True, choices=CORPORA, help="the tasks, in the order to learn them")
    add(
        "--out",
        type=Path,
        metavar="RUN",
        help="the run folder (default: runs/adapters[-paper][-sample][-limitN][-seedS])",
    )
    data.add_argument("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    data.add_argument("--sample", action="store_true", help="use the small bundled data, not the real data sets")
    add("--recipe", choices=("fast", "paper"), default="fast", help="our settings or the paper's (default: fast)")
    add("--epochs", type=count, metavar="E", help="passes over each task's examples (default: the recipe's)")
    add("--lr", type=number, metavar="X", help="the peak learning rate (default: the recipe's)")
    add("--batch-size", type=count, metavar="B", help="examples in a step (default: the recipe's)")
    add("--widths", type=count, nargs=2, metavar=("A", "F"), help="the adapters' widths after attention and "
        "after the feed-forward network (default: 256 384)")  # fmt: skip
    add("--limit", type=count, metavar="N", help="use about N examples of each split (default: all)")
    add("--seed", type=int, default=0, metavar="S", help="with a task's name, fixes its random numbers (default: 0)")
    add("--split", choices=("dev", "test"), default="test", help="the split to score (default: test)")
    add(
        "--redo",
        nargs="+",
        action="extend",
        default=[],
        metavar="TASK",
        help="train a finished task again (default: skip it)",
    )
    add_shared_flags(parser)
    flags = parser.parse_args(argv)
    for task in flags.tasks:
        if flags.tasks.count(task) > 1:
            parser.error(f"--tasks names {task} twice; name each task once")
    for task in flags.redo:
        if task not in flags.tasks:
            parser.error(f"--redo {task} needs {task} among --tasks")
    marks = {
        "paper": flags.recipe == "paper",
        "sample": flags.sample,
        f"limit{flags.limit}": flags.limit,
        f"seed{flags.seed}": flags.seed,
    }
    flags.out = flags.out or Path("runs", "-".join([METHOD, *(mark for mark, used in marks.items() if used)]))
    return flags


def evaluate_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("evaluate.py", description="Score a run's tasks afresh.")
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("--tasks", nargs="+", default=[], metavar="TASK", help="the tasks to score (default: all that the run knows)")
    add("--split", choices=("dev", "test"), help="the split to score (default: that of the stored score, or test)")
    add("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    add_shared_flags(parser)
    return parser.parse_args(argv)


def command_line(*words: object) -> str:
    """A command that can be pasted into this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["python", *map(str, words)])
