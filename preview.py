"""Looking at a task before it is trained: whether it fits the model, has changed, and how long it will take."""

import time
from argparse import Namespace
from dataclasses import replace
from typing import Any

from data import Encoded, Example, batches, encode, load, plan_epoch, task_form
from gpt2 import GPT2
from plumbing.corpora import CannotScore
from plumbing.process import clock, say
from plumbing.run import Run
from plumbing.stored import Card


def read_task(model: GPT2, run: Run, task: str, flags: Namespace) -> tuple[list[Example], dict[str, Any], Card]:
    """A task's training examples, their description, and how the task is to be asked."""
    source = run.source(task, flags.sample)
    examples, trained_on = load(source, task, "train", flags.limit)
    form = task_form(model, examples, source.grading(task), run.overrides(task, flags).get("answer_tokens"))
    longest = max(load(source, task, flags.split, flags.limit)[0], key=lambda example: len(example.question))
    encode(model, [replace(longest, context="")], form["answer_limit"])  # if it cannot fit, say so before training
    return examples, trained_on, form


def data_now(run: Run, task: str, flags: Namespace) -> dict[str, Any]:
    """The description of the data that this command would train a finished task on."""
    try:
        return load(run.source(task, flags.sample, may_download=False), task, "train", flags.limit)[1]
    except CannotScore:  # data that is gone cannot be compared
        return run.cards[task]["trained_on"]


def foresee(model: GPT2, card: Card, examples: list[Encoded], passes: float) -> None:
    """Say how long a task will take, from the forward passes of a few steps. A whole step costs `passes` of those."""
    steps, seconds = plan_epoch(examples, card["settings"]["batch_size"], card["settings"]["share"], seed=0), []
    for step in steps[:5]:
        started = time.monotonic()
        for batch, _ in batches(step, model.device):
            model(batch).sum().item()  # which waits for a GPU
        seconds.append(time.monotonic() - started)
    n_steps = len(steps) * card["settings"]["epochs"]
    about = clock(passes * n_steps * sorted(seconds)[len(seconds) // 2])
    say(f"{card['task']}: {n_steps:,} steps, answers of up to {card['answer_limit']} tokens, about {about} of training")
