"""The commands, from Python. Whatever a user can put right raises UserError.

learn("runs/mine", "sst", "tickets.csv", epochs=2)
run = load_run("runs/mine")
answer(run, ["My card has not come."])   # [Reply(prediction="card_arrival", task="tickets", distance=21.4)]
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from app.answer import LoadedRun, Reply, as_example, reply_to
from app.ask import load_run
from app.bounds import check_bounds
from app.flags import as_words, program
from app.method.code import ADDITIONS, SCRIPTS, code_digest
from app.method.method import load_method
from app.report_command import report
from app.stream import check_ahead, learn_stream
from app.tasks.builtin import CORPORA, SAMPLE_FOLDER, DataFolder
from app.tasks.names import parse_task
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from data import Example, Task
from plumbing.datasets import find_data
from plumbing.errors import BadArgument, UserError
from plumbing.files import text_digest
from plumbing.probe import pick_device
from plumbing.process import explained

__all__ = [
    "LoadedRun",
    "Reply",
    "UserError",
    "answer",
    "check_settings",
    "learn",
    "load_run",
    "load_task",
    "method_digest",
    "pick_device",
    "print_report",
]
Input = str | tuple[str, str] | Mapping[str, object]


def without_help(words: list[str], function: str, script: str) -> list[str]:
    if any(word in ("-h", "--h", "--he", "--hel", "--help") for word in words):  # on which argparse would exit
        raise BadArgument(
            f"{function} has no help of its own. Its keywords are the flags in `{program(script)} --help`"
        )
    return words


@torch.inference_mode(False)  # which also undoes a caller's torch.no_grad()
def learn(folder: str | Path, *tasks: str | Path, **flags: object) -> dict[str, dict[str, float]]:
    """`python train.py --out FOLDER --tasks TASKS`, with `batch_size=8` for `--batch-size 8`. Returns the scores."""
    words = as_words(out=folder, tasks=tasks, **flags)
    run = learn_stream("train", without_help(words, "learn", "train"))
    return {task: dict(score.percents) for task in run.cards if (score := run.shown(task))}


@torch.inference_mode(False)
def check_settings(*tasks: str | Path, **flags: object) -> None:
    """Raises what learn() would, in a new folder, about a setting that cannot take effect. It learns nothing."""
    with TemporaryDirectory() as folder:
        check_ahead(without_help(as_words(out=folder, tasks=tasks, **flags), "check_settings", "train"))


@explained()
def print_report(*runs: str | Path, **flags: object) -> None:
    """`python report.py RUNS`, with its flags as keywords."""
    report(without_help([*as_words(**flags), "--", *map(str, runs)], "print_report", "report"))


@explained()
def method_digest(method: str | Path) -> str:
    """Checks what --method takes. The result changes with its settings, and with any edit of the code that it runs."""
    found = load_method(str(method))
    check_bounds(found)
    own = found.stamp.digest if found.stamp else ""
    return text_digest(found.word + own + code_digest([*SCRIPTS, *ADDITIONS]))[:16]


@explained()
def load_task(
    name_or_file: str | Path, split: str = "train", sample: bool = False, data_dir: str | Path | None = None
) -> Task:
    """One split of whatever `--tasks` takes, read and held out as the commands do it."""
    if split not in ("train", "dev", "test"):
        raise BadArgument(f'split is "train", "dev" or "test", not {split!r}')
    name, files = parse_task(str(name_or_file))
    if not files and name not in CORPORA:
        raise UserError(f"{name!r} is no file, and none of {', '.join(CORPORA)}. Check the spelling.")
    built_in = DataFolder(SAMPLE_FOLDER if sample else find_data(data_dir), may_download=not sample)
    source = OwnTask(OwnFiles(files, {})) if files else built_in
    source.check(name, split)
    return Task(name, source.read(name, split), source.grading(name).labels)


def read_input(given: Input, index: int) -> Example | None:
    parts: list[object]
    if isinstance(given, Mapping):
        parts = [given.get(key) for key in ("context", "question") if key in given] or [given]
    else:
        parts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = [part for part in parts if isinstance(part, str | None)]
    if given is None or len(texts) < len(parts):
        raise BadArgument(
            f"inputs[{index}] is {given!r:.80}. Give a text, a pair of context and question, "
            'or a dict with the keys "context" and "question"'
        )
    return as_example(*texts)


@explained()
def answer(
    run: LoadedRun,
    inputs: Sequence[Input],
    task: str | None = None,
    top_k: int = 1,
    seed: int | None = None,
    confidence: bool = False,
) -> list[Reply]:
    """A reply to each input, in order. Without a `seed`, top-k draws anew at every call."""
    if not isinstance(run, LoadedRun):
        raise BadArgument(f"run is what load_run() returns, not {run!r:.80}")
    if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
        raise BadArgument("inputs is a list; for one input, write [input]")
    if not isinstance(top_k, Integral) or top_k < 1:
        raise BadArgument(f"top_k is a whole number above 0, where 1 is greedy, not {top_k!r}")
    if task is not None:
        run.run.require(task)
    examples = [read_input(given, index) for index, given in enumerate(inputs)]
    return reply_to(run, examples, task, top_k, secrets.randbits(64) if seed is None else seed, confidence)
