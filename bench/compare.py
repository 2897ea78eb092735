"""Time our training and answering against the peer's, on the CPU, with the adapters and data of a finished run."""

import argparse
import math
import multiprocessing
import random
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch

from bench.sides import CPU, Ours, Peer, Side
from data import Encoded, batches, encode, load, plan_epoch, subset
from gpt2 import GPT2, load_gpt2
from plumbing.devices import hardware
from plumbing.flags import count
from plumbing.process import UserError, command, say
from plumbing.run import Run

Steps = list[list[Encoded]]
side: Side  # each side lives in a process of its own, so that it has its own peak of memory


def start_side(kind: Any, *args: Any) -> None:
    global side
    side = kind(*args)


def timed(method: str, *args: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return getattr(side, method)(*args), time.perf_counter() - started


def peak_gigabytes() -> float:
    """Linux alone tells the peak of a process apart from that of the process that started it."""
    status = Path("/proc/self/status")
    if not status.exists():
        return math.nan
    return int(status.read_text(encoding="utf-8").split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def matmul_rate() -> float:
    """FLOP/s of the feed-forward network's product on 512 tokens: the best of 30."""
    x, weight, out, seconds = torch.randn(512, 3072), torch.randn(768, 3072), torch.empty(512, 768), []
    for _ in range(30):
        started = time.perf_counter()
        torch.mm(x, weight.T, out=out)
        seconds.append(time.perf_counter() - started)
    return 2 * 512 * 3072 * 768 / min(seconds)


def useful_flops(model: GPT2, widths: Sequence[int], steps: Steps) -> int:
    """The products with weights that our steps need. Attention's own products are not counted."""
    C, layers, total = model.config.n_embd, model.config.n_layer, 0
    qkv, rest, adapters = 3 * C * C, 9 * C * C, 2 * C * sum(widths)
    for batch, _ in (part for step in steps for part in batches(step, CPU)):
        T, N = len(batch.tokens), len(batch.outputs)
        # A frozen weight takes 2 operations forward and 2 backward; a trained one 2 more for its gradient.
        total += 4 * qkv * T * layers + (4 * rest + 6 * adapters) * (T * (layers - 1) + N)
        total += 4 * C * model.config.vocab_size * N
        total -= 2 * (4 * C * C + C * widths[0]) * T  # no gradient flows below the first adapter
    return total


def cut_like(steps: Steps, examples: list[Encoded]) -> Steps:
    rest = iter(examples)
    return [[next(rest) for _ in step] for step in steps]


def padding(steps: Steps) -> float:
    lengths = [[len(example.prompt + example.answer) for example in step] for step in steps]
    return 1 - sum(map(sum, lengths)) / sum(len(step) * max(step) for step in lengths)


def race(run: Run, model: GPT2, task: str, flags: argparse.Namespace) -> dict[str, float]:
    """Print one task's speeds, and return its ratios."""
    card = run.read_adapter(task)[1]
    settings, source = card["settings"], run.source(task, card["settings"]["sample"])
    encoded = encode(model, load(source, task, "train")[0], card["answer_limit"])
    steps = plan_epoch(encoded, settings["batch_size"], settings["share"], seed=0)[: flags.steps]
    examples = [example for step in steps for example in step]
    by_length = cut_like(steps, sorted(examples, key=lambda example: len(example.prompt + example.answer)))
    at_random = cut_like(steps, random.Random(0).sample(examples, len(examples)))
    questions = subset(load(source, task, "test")[0], flags.answers)

    spawn, files = multiprocessing.get_context("spawn"), (run.model_place(None), run.adapter_path(task))
    with (
        ProcessPoolExecutor(1, spawn, start_side, (Ours, *files)) as ours,
        ProcessPoolExecutor(1, spawn, start_side, (Peer, *files)) as peer,
    ):
        # These checks also warm both sides up.
        sizes = [pool.submit(timed, "trainable").result()[0] for pool in (ours, peer)]
        losses = [pool.submit(timed, "train", steps[:1]).result()[0][0] for pool in (ours, peer)]
        if sizes[0] != sizes[1] or not math.isclose(losses[0], losses[1], rel_tol=1e-3, abs_tol=1e-5):
            sys.exit(f"{task}: the two sides differ: parameters {sizes}, loss {losses}")
        texts = ours.submit(timed, "answer", questions).result()[0]
        trials = {size: peer.submit(timed, "answer", questions, size).result() for size in flags.peer_batch_sizes}
        if any(theirs != texts for theirs, _ in trials.values()):
            sys.exit(f"{task}: the two sides give different greedy answers")
        best = min(trials, key=lambda size: trials[size][1])
        say(f"{task}: the same {sizes[0]:,} parameters, loss and {len(texts)} answers; the peer's best batch is {best}")

        entries: dict[str, tuple[Any, ...]] = {
            "training, ours": (ours, len(examples), "train", steps),
            "training, peer, by length": (peer, len(examples), "train", by_length),
            "training, peer, random": (peer, len(examples), "train", at_random),
            "answering, ours": (ours, len(questions), "answer", questions),
            "answering, peer": (peer, len(questions), "answer", questions, best),
        }
        speeds: dict[str, list[float]] = {name: [] for name in entries}
        rates = []
        for _ in range(flags.rounds):
            rates.append(matmul_rate())
            for name, (pool, n_examples, *call) in entries.items():
                speeds[name].append(n_examples / pool.submit(timed, *call).result()[1])
        peaks = [pool.submit(peak_gigabytes).result() for pool in (ours, peer)]

    print(f"\n{task}: examples/s, median (lowest to highest) of {flags.rounds} rounds")
    for name, values in speeds.items():
        print(f"  {name:<26} {median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")
    train, grouped, shuffled, answers, their_answers = map(median, speeds.values())
    flops = useful_flops(model, settings["widths"], steps) * train / len(examples)
    print(f"  the peer's padding: {padding(by_length):.0%} by length, {padding(at_random):.0%} random")
    print(f"  useful {flops / 1e9:.0f} of {median(rates) / 1e9:.0f} GFLOP/s")
    print(f"  peak memory: ours {peaks[0]:.2f} GB, peer {peaks[1]:.2f} GB")
    return {
        "training, against batches by length": train / grouped,
        "training, against random batches": train / shuffled,
        "answering": answers / their_answers,
        "share of the matrix-multiply rate": flops / median(rates),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.compare", description=__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run: its adapters make the answers as long as real ones")
    add("--data-dir", metavar="DIR", help="where the data sets are (default: the run's)")
    add("--rounds", type=count, default=3, help="times that each side runs, in turn (default: 3)")
    add("--steps", type=count, default=4, help="training steps in a round (default: 4)")
    add("--answers", type=count, default=96, help="test examples in a round (default: 96)")
    add("--peer-batch-sizes", type=count, nargs="+", default=[16, 48], help="to try (default: 16 48)")
    flags = parser.parse_args(argv)
    with command():
        if not find_spec("adapters") or not find_spec("transformers"):
            raise UserError("The peer is not installed. Run: pip install -r requirements-dev.txt")
        run = Run(flags.run, flags.data_dir)
        run.require()
        print(hardware(CPU))
        model = load_gpt2(run.model_place(None), CPU)
        ratios = {task: race(run, model, task, flags) for task in run.adapter_names()}
        print(f"\n{'':<36}" + "".join(f"{task:>7}" for task in ratios) + "  geometric mean")
        for name in next(iter(ratios.values())):
            values = [of_task[name] for of_task in ratios.values()]
            print(f"{name:<36}" + "".join(f"{value:7.2f}" for value in [*values, geometric_mean(values)]))


if __name__ == "__main__":
    main()
