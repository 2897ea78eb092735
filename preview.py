"""Looking at a task before it is trained: how long it will take."""

import time

from data import Encoded, batches, plan_epoch
from gpt2 import GPT2
from plumbing.moved import forwarding
from plumbing.process import clock, say
from plumbing.products import rounding
from train import Recipe

__getattr__ = forwarding(__name__)  # names that have moved out of this file


@rounding()
def estimate_time(model: GPT2, task: str, examples: list[Encoded], recipe: Recipe, limit: int, passes: float) -> None:
    """Say how long a task will take, from the forward passes of a few steps. A whole step costs `passes` of those."""
    steps, seconds = plan_epoch(examples, recipe.batch_size, recipe.share, seed=0), []
    for step in steps[:5]:
        started = time.monotonic()
        for batch, _ in batches(step, model.device):
            model(batch).sum().item()  # which waits for a GPU
        seconds.append(time.monotonic() - started)
    n_steps = len(steps) * recipe.epochs
    about = clock(passes * n_steps * sorted(seconds)[len(seconds) // 2])
    say(f"{task}: {n_steps:,} steps, answers of up to {limit} tokens, about {about} of training")
