"""The upper bound for shared adapters: they keep every example, and learn all tasks so far together (Caruana 1997).

The usual bound is trained once, on all tasks. This one goes on from task to task, so that it has a score at each stage.
It takes as many steps as the other methods, and each of them has a batch's worth of examples for every task so far.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from adapter import Adapters, plugged_in
from data import Task, encode_all
from evaluate import Learnt
from gpt2 import GPT2
from train import AdapterRecipe, Journal, fit, form_for


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, AdapterRecipe]],
    seed: int = 0,
    earlier: Sequence[Learnt] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    torch.manual_seed(seed)
    adapters = earlier[-1].adapters if earlier else None
    for task, recipe in tasks:
        form = form_for(model, task, recipe)
        adapters = adapters or Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
        learnt = Learnt(task.name, form, adapters, examples=task.examples)
        earlier = [*earlier, learnt]
        examples = [example for each in earlier for example in encode_all(model, each.form, each.examples)]
        steps = recipe.steps or recipe.epochs * math.ceil(len(task.examples) / recipe.batch_size)
        together = replace(recipe, steps=steps, batch_size=recipe.batch_size * len(earlier))
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters.requires_grad_(True)):
            fit(model, examples, together, seed, journal)
        adapters.requires_grad_(False)
        yield learnt
