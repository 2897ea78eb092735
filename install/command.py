"""`lifelong-gpt train ...` is `python train.py ...`, and likewise for the other scripts."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from plumbing.process import command

COMMANDS = {
    "train": "learn a stream of tasks, each in its own adapters",
    "lamol": "learn a stream of tasks in one model: the baseline and its bounds",
    "evaluate": "score a run's tasks afresh",
    "ask": "answer new inputs",
    "report": "print the paper's tables from runs",
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("lifelong-gpt", epilog="Each command has its own --help.")
    parser.add_argument("--version", action="version", version=version("lifelong-gpt"))
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, about in COMMANDS.items():
        commands.add_parser(name, help=about)
    name = parser.parse_args(words[:1]).command
    module = {"evaluate": "app.evaluate", "ask": "app.ask", "report": "app.report_command"}.get(name, name)
    with command():
        import_module(f"lifelong_gpt.{module}").main(words[1:])


if __name__ == "__main__":
    main()
