"""What the benchmarks share: their flags, their examples, and sides that take turns in processes of their own."""

import argparse
import math
import multiprocessing
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

import torch

from app.answer import LoadedRun
from app.bounds import count
from app.method.method import ADAPTERS, of_script
from app.run.backbone import Backbone
from app.run.folder import Run
from app.run.sources import Sources
from app.tasks.source import load
from data import Encoded, encode_all, plan_epoch

Steps = list[list[Encoded]]
side: Any  # in a side's process, that side


def start_side(kind: Any, *args: Any) -> None:
    global side
    side = kind(*args)


def call_side(method: str, *args: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return getattr(side, method)(*args), time.perf_counter() - started


class Apart(ProcessPoolExecutor):
    """A side in its own process, so that it has its own allocator and its own peak of memory."""

    def __init__(self, kind: Any, *args: Any) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), start_side, (kind, *args))

    def timed(self, method: str, *args: Any) -> tuple[Any, float]:
        return self.submit(call_side, method, *args).result()

    def timed_warm(self, method: str, *args: Any) -> tuple[Any, float]:
        """For choosing a setting by one try. On a GPU, a first call goes mostly into loading kernels."""
        self.timed(method, *args)
        return self.timed(method, *args)

    def peak_gigabytes(self) -> float:
        return self.submit(peak_gigabytes).result()


def peak_gigabytes() -> float:
    """Of the tensors on the GPU, if this process has used one, and otherwise of the process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e9
    status = Path("/proc/self/status")
    if not status.exists():  # Linux alone tells the peak of a process apart from that of the process that started it
        return math.nan
    return int(status.read_text(encoding="utf-8").split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def parser_for(name: str, description: str | None, steps: int, answers: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m bench.{name}", description=description)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run: its adapters make the answers as long as real ones")
    add("--data-dir", metavar="DIR", help="where the data sets are (default: the run's)")
    add("--rounds", type=count, default=3, help="times that each side runs, in turn (default: 3)")
    add("--steps", type=count, default=steps, help=f"training steps in a round (default: {steps})")
    add("--answers", type=count, default=answers, help=f"test examples in a round (default: {answers})")
    return parser


def read_run(folder: Path, device: torch.device) -> LoadedRun:
    run = Run(folder, of_script(ADAPTERS))
    run.require()
    return LoadedRun(run, Backbone(run, None, device).model)


def length(example: Encoded) -> int:
    return len(example.prompt) + len(example.answer)


def cut(examples: Sequence[Encoded], size: int) -> Steps:
    return [list(examples[start : start + size]) for start in range(0, len(examples), size)]


def windows(ordered: list[Encoded], n_windows: int, size: int) -> list[Encoded]:
    """Evenly spaced stretches of a sorted split. Each is as alike in length as a batch of the whole split would be."""
    stride = max(size, len(ordered) // n_windows)
    starts = range((stride - size) // 2, len(ordered), stride)[:n_windows]
    return [example for start in starts for example in ordered[start : start + size]]


def workload(loaded: LoadedRun, task: str, flags: argparse.Namespace) -> tuple[Steps, list[Encoded]]:
    """Training steps, from short examples to long ones and shuffled as train.py would, and test examples."""
    run = loaded.run
    record = run.cards[task]
    source = Sources(run, flags.data_dir).last(task)
    recipe = record.settings.recipe
    size, share = recipe.batch_size, recipe.share
    train, test = (encode_all(loaded.model, record.form, load(source, task, split)[0]) for split in ("train", "test"))
    groups = sorted(plan_epoch(train, 1, share, seed=0), key=lambda group: mean(map(length, group)))
    chosen = windows([example for group in groups for example in group], flags.steps, size)
    steps = cut([example for group in plan_epoch(chosen, 1, share, seed=0) for example in group], size)
    return steps, windows(sorted(test, key=lambda example: (len(example.context), example.prompt)), 1, flags.answers)


def print_ratios(ratios: dict[str, dict[str, float]]) -> None:
    """`ratios` is task -> name -> ratio."""
    print(f"\n{'':<46}" + "".join(f"{task:>7}" for task in ratios) + "  geometric mean")
    for name in dict.fromkeys(name for of_task in ratios.values() for name in of_task):
        values = [of_task.get(name) for of_task in ratios.values()]
        values.append(geometric_mean(value for value in values if value))
        print(f"{name:<46}" + "".join(f"{value:7.2f}" if value else f"{'-':>7}" for value in values))
