"""Time our training and answering against the peer's, with the adapters and data of a finished run."""

import math
import os
import random
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from app.answer import LoadedRun
from app.bounds import count
from app.run.backbone import hardware
from bench.harness import Apart, Steps, cut, length, parser_for, print_ratios, read_run, workload
from bench.sides import CPU, Ours, Peer, peer_precisions
from data import batches
from gpt2 import GPT2
from plumbing.console import say
from plumbing.errors import UserError
from plumbing.probe import pick_device
from plumbing.process import command
from speed import has_bfloat16


def matmul_rate(device: torch.device) -> float:
    """FLOP/s of the feed-forward network's product, kept up for 60 calls as training has to keep it."""
    n_tokens = 512 if device == CPU else 16384  # enough to fill the device
    shapes = (n_tokens, 3072), (768, 3072), (n_tokens, 768)
    precision = getattr(torch, hardware(device).precision)
    x, weight, out = (torch.randn(shape, dtype=precision, device=device) for shape in shapes)
    torch.mm(x, weight.T, out=out)[0, 0].item()  # which waits for a GPU
    started = time.perf_counter()
    for _ in range(60):
        torch.mm(x, weight.T, out=out)
    out[0, 0].item()
    return 60 * 2 * n_tokens * 3072 * 768 / (time.perf_counter() - started)


def useful_flops(model: GPT2, widths: Sequence[int], steps: Steps) -> int:
    """The products with weights that our steps need. Attention's own products are not counted."""
    C = model.config.n_embd
    layers = model.config.n_layer
    total = 0
    qkv = 3 * C * C
    rest = 9 * C * C
    adapters = 2 * C * sum(widths)
    for batch, _ in (part for step in steps for part in batches(step, CPU, model.config)):
        T, N = len(batch.tokens), len(batch.outputs)
        # A frozen weight takes 2 operations forward and 2 backward; a trained one 2 more for its gradient.
        total += 4 * qkv * T * layers + (4 * rest + 6 * adapters) * (T * (layers - 1) + N)
        total += 4 * C * model.config.vocab_size * N
        total -= 2 * (4 * C * C + C * widths[0]) * T  # no gradient flows below the first adapter
    return total


def padding(steps: Steps) -> float:
    lengths = [[length(example) for example in step] for step in steps]
    return 1 - sum(map(sum, lengths)) / sum(len(step) * max(step) for step in lengths)


def race(loaded: LoadedRun, task: str, flags: Namespace, device: torch.device) -> dict[str, float]:
    """Print one task's speeds, and return its ratios."""
    steps, questions = workload(loaded, task, flags)
    examples = [example for step in steps for example in step]
    by_length = cut(sorted(examples, key=length), len(steps[0]))
    at_random = cut(random.Random(0).sample(examples, len(examples)), len(steps[0]))

    files = loaded.run.model_place, loaded.run.weights.path(task)
    precisions = peer_precisions(device)
    # In bfloat16 the two sides round differently, which changes some answers.
    tolerance, most_changed = (1e-3, 0.0) if precisions == ["float32"] else (0.1, 0.1)
    with Apart(Ours, *files, True, device) as ours, ExitStack() as stack:
        peers = {name: stack.enter_context(Apart(Peer, *files, device, name)) for name in precisions}
        sizes = [side.timed("trainable")[0] for side in (ours, *peers.values())]
        losses = [side.timed("train", steps[:1])[0][0] for side in (ours, *peers.values())]
        if len(set(sizes)) > 1 or not math.isclose(losses[0], losses[1], rel_tol=tolerance, abs_tol=tolerance / 100):
            sys.exit(f"{task}: the two sides differ: parameters {sizes}, loss {losses}")
        texts = ours.timed("answer", questions)[0]
        first = flags.peer_batch_sizes[0]
        answered = {name: peer.timed_warm("answer", questions, first) for name, peer in peers.items()}

        # The peer gets its fastest precision for either job, whatever that does to its results.
        to_train = min(peers, key=lambda name: peers[name].timed_warm("train", by_length)[1])
        to_answer = min(peers, key=lambda name: answered[name][1])
        trials = {size: peers[to_answer].timed_warm("answer", questions, size) for size in flags.peer_batch_sizes[1:]}
        trials = {first: answered[to_answer]} | trials
        exact = trials.values() if to_answer == "float32" else [answered["float32"]]
        changed = max(sum(a != b for a, b in zip(texts, theirs, strict=True)) for theirs, _ in exact)
        if changed > most_changed * len(texts):
            sys.exit(f"{task}: the two sides give {changed} different greedy answers")
        say(f"{task}: both sides have the same {sizes[0]:,} parameters, loss and {len(texts) - changed} answers")
        best = min(trials, key=lambda size: trials[size][1])
        entries: dict[str, tuple[Any, ...]] = {
            "training, ours": (ours, len(examples), "train", steps),
            "training, peer, by length": (peers[to_train], len(examples), "train", by_length),
            "training, peer, random": (peers[to_train], len(examples), "train", at_random),
            "answering, ours": (ours, len(questions), "answer", questions),
            "answering, peer": (peers[to_answer], len(questions), "answer", questions, best),
        }
        speeds: dict[str, list[float]] = {name: [] for name in entries}
        rates = []
        for _ in range(flags.rounds):
            for name, (side, n_examples, *call) in entries.items():
                rates.append(matmul_rate(device))
                speeds[name].append(n_examples / side.timed(*call)[1])
        peaks = ours.peak_gigabytes(), max(peers[name].peak_gigabytes() for name in (to_train, to_answer))

    print(f"\n{task}: examples/s, median (lowest to highest) of {flags.rounds} rounds")
    for name, values in speeds.items():
        print(f"  {name:<26} {median(values):6.2f} ({min(values):.2f} to {max(values):.2f})")
    train, grouped, shuffled, answers, their_answers = map(median, speeds.values())
    shape = loaded.run.cards[task].settings.shape
    assert shape
    flops = useful_flops(loaded.model, shape[0], steps) * train / len(examples)
    tried = ", ".join(f"{size}: {len(questions) / seconds:.2f}" for size, (_, seconds) in trials.items())
    print(f"  the peer is fastest in {to_train} for training, and in {to_answer} for answering")
    print(f"  the peer answers in batches of {best}, the best of one try each ({tried})")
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
    parser = parser_for("compare", __doc__, steps=4, answers=128)
    parser.add_argument(
        "--peer-batch-sizes", type=count, nargs="+", default=[32, 64, 128], help="to try (default: 32 64 128)"
    )
    parser.add_argument("--device", metavar="D", help="as for train.py (default: cuda if there is one, or cpu)")
    flags = parser.parse_args(argv)
    with command():
        if not find_spec("adapters") or not find_spec("transformers"):
            raise UserError("The peer is not installed. Run: pip install -r requirements-dev.txt")
        loaded = read_run(flags.run, CPU)
        if any(record.settings.shape and 0 in record.settings.shape[0] for record in loaded.run.cards.values()):
            raise UserError(f"{flags.run} leaves an adapter out. The comparison needs a run with both.")
        device = pick_device(flags.device)
        # A CPU that has bfloat16 is timed in float32 too, since most laptops have only that.
        for settings in [{}, {"LIFELONG_PLAIN_CPU": "1"}][: 1 + (device == CPU and has_bfloat16(device))]:
            with patch.dict(os.environ, settings):
                print(f"\nOn {hardware(device)}")
                print_ratios({task: race(loaded, task, flags, device) for task in loaded.run.cards})


if __name__ == "__main__":
    main()
