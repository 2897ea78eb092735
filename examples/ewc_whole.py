"""EWC on all of GPT-2, with no adapters. It differs from its paper as ewc.py does, and its strength is not tuned.

The run folder stores each task's memory, which is twice the model's size.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch

from data import Task, encode_all
from evaluate import Learnt
from examples.ewc import to_remember, with_springs
from gpt2 import GPT2
from lamol import FAST as FAST  # whose rate suits the whole model
from train import Journal, Recipe, fit, form_for

STRENGTH = 0.1
N_ROWS = 64


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, Recipe]],
    seed: int = 0,
    earlier: Sequence[Learnt] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    model.requires_grad_(True)
    for task, recipe in tasks:
        torch.manual_seed(seed)
        form = form_for(model, task, recipe)
        examples = encode_all(model, form, task.examples)
        journal.begin(task.name, form)
        fit(model, examples, recipe, seed, journal, partial(with_springs, model, earlier, STRENGTH))
        learnt: Learnt = Learnt(task.name, form, None, to_remember(model, model, examples, N_ROWS))
        yield learnt
        earlier = [*earlier, learnt]
