"""Each task learns a soft prompt, and puts it before the frozen prompts of all earlier tasks, on which it can build.

See Razdaibiedina et al. 2023, "Progressive Prompts: Continual Learning for Language Models". They are told the task,
and our router finds it. They can also train a prompt through a small network, which we leave out.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from data import Task, encode_all
from evaluate import Learnt
from examples.prompts import plugged_in as plugged_in
from gpt2 import GPT2
from train import FAST as USUAL
from train import AdapterRecipe, Journal, fit, form_for

LENGTH = 20  # of each task's own prompt
FAST = replace(USUAL, lr=0.03)


class Prompts(nn.ModuleList):
    """In the order of their tasks. The model reads them as one prompt, with the newest first."""

    @property
    def weight(self) -> Tensor:  # (tasks * LENGTH, C)
        return torch.cat([prompt.get_parameter("weight") for prompt in reversed(self)])


def blank(model: GPT2, recipes: Sequence[AdapterRecipe]) -> Prompts:
    """Each starts as the embeddings of some of the 5,000 commonest tokens."""
    tokens = torch.randint(min(5000, model.config.vocab_size), (len(recipes), LENGTH)).to(model.device)
    return Prompts(nn.Embedding.from_pretrained(model.wte.weight[some], freeze=False) for some in tokens)


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, AdapterRecipe]],
    seed: int = 0,
    earlier: Sequence[Learnt[Prompts]] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    torch.manual_seed(seed)
    prompts = (earlier[-1].adapters if earlier else None) or Prompts()
    for task, recipe in tasks:
        prompts = Prompts([*prompts, *blank(model, [recipe])])
        form = replace(form_for(model, task, recipe), reserved=len(prompts.weight))
        journal.begin(task.name, form, prompts)
        with plugged_in(model, prompts):
            fit(model, encode_all(model, form, task.examples), recipe, seed, journal)
        yield Learnt(task.name, form, prompts.requires_grad_(False), plugged_in=plugged_in)
