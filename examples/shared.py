"""The lower bound: one set of adapters (Houlsby et al. 2019) learns every task in turn, and nothing protects it.

That a network then loses what it knew was shown by McCloskey and Cohen 1989, "Catastrophic Interference in
Connectionist Networks". Every Learnt has the same adapters, so an earlier task is asked with the latest weights.
"""

from collections.abc import Iterable, Iterator, Sequence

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
        examples = encode_all(model, form, task.examples)
        adapters = adapters or Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters.requires_grad_(True)):
            fit(model, examples, recipe, seed, journal)
        yield Learnt(task.name, form, adapters.requires_grad_(False))
