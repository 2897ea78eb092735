"""How long a user waits for one answer from ask.py, beside a process that only imports torch."""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from app.bounds import count
from app.run.folder import Run
from plumbing.process import command

ASK = Path(__file__).resolve().parent.parent / "ask.py"


def seconds(words: Sequence[object]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - started


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.startup", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run that has learnt sst")
    parser.add_argument("--rounds", type=count, default=5, help="times that each command runs, in turn (default: 5)")
    flags = parser.parse_args(argv)
    with command():
        Run(flags.run).require("sst")
        ask = [ASK, flags.run, "--context", "A warm and witty film."]
        commands: dict[str, Sequence[object]] = {
            "import torch": ["-c", "import torch"],
            "ask.py --task sst": [*ask, "--task", "sst"],
            "ask.py, with no task named": ask,
        }
        rounds = [[seconds(words) for words in commands.values()] for _ in range(flags.rounds)]
        medians = [median(times) for times in zip(*rounds, strict=True)]
        for name, taken in zip(commands, medians, strict=True):
            print(
                f"{name:<28}{taken:5.1f} s, which is {taken - medians[0]:.1f} s more and {taken / medians[0]:.2f} times"
            )


if __name__ == "__main__":
    main()
