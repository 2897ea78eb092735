"""Looking at a task before it is trained: how long it will take."""

import time

from app.commands.plan import Plan
from data import batches, plan_epoch
from gpt2 import GPT2
from plumbing.console import clock, say


def estimate_time(model: GPT2, plan: Plan) -> None:
    """From the forward passes of a few steps."""
    form, recipe = plan.record.form, plan.record.settings.recipe
    # What a whole step costs. With frozen weights, going back is little more than going forward.
    passes = 2.5 if plan.record.settings.shape else 5
    examples = [form.encode(model, example) for example in plan.task.examples]
    steps, seconds = plan_epoch(examples, recipe.batch_size, recipe.share, seed=0), []
    for step in steps[:5]:
        started = time.monotonic()
        for batch, _ in batches(step, model.device):
            model(batch).sum().item()  # which waits for a GPU
        seconds.append(time.monotonic() - started)
    n_steps = len(steps) * recipe.epochs
    about = clock(passes * n_steps * sorted(seconds)[len(seconds) // 2])
    say(f"{plan.task.name}: {n_steps:,} steps, answers of up to {form.answer_limit} tokens, about {about} of training")
