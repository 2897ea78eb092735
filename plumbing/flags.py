"""The commands' flags."""

import argparse
import math
import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from plumbing.corpora import CORPORA


def bounded(kind: type, what: str, or_zero: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if 0 < kind(text) < math.inf or (or_zero and kind(text) == 0):
                return kind(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {what}, not {text!r}")

    return parse


count, number = bounded(int, "a whole number above 0"), bounded(float, "a number above 0")
number_or_zero = bounded(float, "a number of 0 or more", or_zero=True)


def add_shared_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--top-k", type=count, metavar="K", help="draw each token of an answer from the K likeliest; "
        "1 is greedy (default: 1 for the fast recipe, 20 for the paper's)")  # fmt: skip
    add("--model", metavar="NAME_OR_FOLDER", help="the backbone: a name on Hugging Face, such as distilgpt2, "
        "or a folder (default: the run's, or gpt2)")  # fmt: skip
    add("--device", metavar="D", help="cpu, cuda, cuda:1, mps... (default: cuda if there is one, or cpu)")


DATA_DIR_HELP = "where the data sets are, or go (default: $LIFELONG_DATA, the run's, or the user's cache)"


def stream_parser(script: str, description: str, folder: str, redo_help: str) -> argparse.ArgumentParser:
    """The flags that train.py and lamol.py have in common."""
    parser = argparse.ArgumentParser(script, description=description)
    add, data = parser.add_argument, parser.add_mutually_exclusive_group()
    add("--tasks", nargs="+", required=True, choices=CORPORA, help="the tasks, in the order to learn them")
    add("--out", type=Path, metavar="RUN", help="the run folder "
        f"(default: runs/{folder}[-paper][-sample][-limitN][-seedS])")  # fmt: skip
    data.add_argument("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    data.add_argument("--sample", action="store_true", help="use the small bundled data, not the real data sets")
    add("--recipe", choices=("fast", "paper"), default="fast", help="our settings or the paper's (default: fast)")
    add("--epochs", type=count, metavar="E", help="passes over each task's examples (default: the recipe's)")
    add("--lr", type=number, metavar="X", help="the peak learning rate (default: the recipe's)")
    add("--batch-size", type=count, metavar="B", help="examples in a step (default: the recipe's)")
    add("--limit", type=count, metavar="N", help="use about N examples of each split (default: all)")
    add("--seed", type=int, default=0, metavar="S", help="with a task's name, fixes its random numbers (default: 0)")
    add("--split", choices=("dev", "test"), default="test", help="the split to score (default: test)")
    add("--redo", nargs="+", action="extend", default=[], metavar="TASK", help=redo_help)
    add_shared_flags(parser)
    return parser


def check_stream(parser: argparse.ArgumentParser, flags: argparse.Namespace, name: str) -> argparse.Namespace:
    """Refuse flags that make no sense together, and name the run folder if the user has not."""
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
    flags.out = flags.out or Path("runs", "-".join([name, *(mark for mark, used in marks.items() if used)]))
    return flags


def train_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    about, redo = "Learn a stream of tasks, each in its own adapters.", "train a finished task again (default: skip it)"
    parser = stream_parser("train.py", about, "adapters", redo)
    parser.add_argument("--widths", type=count, nargs=2, metavar=("A", "F"), help="the adapters' widths after "
        "attention and after the feed-forward network (default: 256 384)")  # fmt: skip
    return check_stream(parser, parser.parse_args(argv), "adapters")


def lamol_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    about, redo = "Learn a stream of tasks in one model.", "start a half-trained task again (default: resume it)"
    parser = stream_parser("lamol.py", about, "METHOD[-real]", redo)
    add = parser.add_argument
    add("--method", choices=("lamol", "finetune", "multitask"), default="lamol", help="LAMOL, or one of its bounds: "
        "one task after another without replay, or all tasks at once (default: lamol)")  # fmt: skip
    add("--gamma", type=number_or_zero, metavar="G", help="examples to replay for each new one (default: 0.2)")
    add("--lambda", type=number_or_zero, metavar="L", dest="lm_weight", help="the weight of the language-model "
        "loss (default: 0.2)")  # fmt: skip
    add("--real", action="store_true", default=None, help="replay real examples (default: sampled ones)")
    flags = parser.parse_args(argv)
    if flags.method != "lamol" and (flags.gamma, flags.lm_weight, flags.real) != (None, None, None):
        parser.error(f"--method {flags.method} replays nothing; leave out --gamma, --lambda and --real")
    if flags.lm_weight == 0 and flags.gamma != 0 and not flags.real:
        parser.error("with --lambda 0 the model never learns to write examples; add --real or --gamma 0")
    return check_stream(parser, flags, f"{flags.method}-real" if flags.real else flags.method)


def evaluate_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("evaluate.py", description="Score a run's tasks afresh.")
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder")
    add("--tasks", nargs="+", default=[], metavar="TASK", help="the tasks to score (default: all that the run knows)")
    add("--split", choices=("dev", "test"), help="the split to score (default: that of the stored score, or test)")
    add("--data-dir", metavar="DIR", help=DATA_DIR_HELP)
    add_shared_flags(parser)
    return parser.parse_args(argv)


def report_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("report.py", description="Print the paper's tables from runs, as Markdown.")
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="run folders, or their results.json files")
    add("--plots", type=Path, metavar="DIR", help="draw plots into DIR; needs matplotlib (default: no plots)")
    return parser.parse_args(argv)


def command_line(*words: object) -> str:
    """A command that can be pasted into this system's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(["python", *map(str, words)])
