"""One set of adapters, into which each task is merged once it has been trained. It keeps no old examples.

A task's vector is how far its training has left each weight from where the stream began, and such vectors can be
combined (Ilharco et al. 2023, "Editing Models with Task Arithmetic"). As in Marczak et al. 2024, "MagMax", the tasks
are trained in turn, and each weight then takes the largest of its moves. They merge whole models, and we adapters.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch

from adapter import Adapters, plugged_in
from data import Task, encode_all
from evaluate import Learnt
from gpt2 import GPT2
from train import AdapterRecipe, Journal, fit, form_for

SCALE = 0.3  # of the merged vector


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, AdapterRecipe]],
    seed: int = 0,
    earlier: Sequence[Learnt] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    last = earlier[-1] if earlier else None
    for task, recipe in tasks:
        torch.manual_seed(seed)  # so that the start is drawn again, and need not be kept
        fresh = Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
        adapters = (last and last.adapters) or fresh
        start, merged = ({name: w.clone() for name, w in each.state_dict().items()} for each in (fresh, adapters))
        if last:  # training goes on from where it stopped, and not from the merged weights
            adapters.load_state_dict(last.memory)
            last.memory.clear()
        form = form_for(model, task, recipe)
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters.requires_grad_(True)):
            fit(model, encode_all(model, form, task.examples), recipe, seed, journal)
        trained = {name: weight.clone() for name, weight in adapters.requires_grad_(False).state_dict().items()}
        for name, weight in adapters.state_dict().items():
            old, new = merged[name] - start[name], SCALE * (trained[name] - start[name])
            weight.copy_(start[name] + torch.where(new.abs() > old.abs(), new, old))
        last = Learnt(task.name, form, adapters, trained)
        yield last
