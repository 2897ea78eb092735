"""Each task learns a soft prompt: a few vectors that stand before its text, where the embeddings of tokens would.

This is prompt tuning (Lester et al. 2021, "The Power of Scale for Parameter-Efficient Prompt Tuning"), and our router
finds the task. They train T5 with Adafactor for 30,000 steps. We train GPT-2 with AdamW, for as long as the adapters.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data import Task, encode_all
from evaluate import Learnt
from gpt2 import GPT2
from train import FAST as USUAL
from train import AdapterRecipe, Journal, fit, form_for

LENGTH = 20
FAST = replace(USUAL, lr=0.1)


class WithPrompt(nn.Module):
    """Takes the place of the positions' embedding. The first positions hold PAD, which it swaps for the prompt."""

    def __init__(self, wpe: nn.Module, prompt: nn.Module, pad: Tensor) -> None:
        super().__init__()
        self.wpe = wpe
        self.prompt = prompt
        self.pad = pad

    def forward(self, positions: Tensor) -> Tensor:  # (T,) -> (T, C)
        swaps = F.pad(cast(Tensor, self.prompt.weight) - self.pad, (0, 0, 0, 1))  # and zeros, for all later positions
        return self.wpe(positions) + F.embedding(positions.clamp(max=len(swaps) - 1), swaps)


def blank(model: GPT2, recipes: Sequence[AdapterRecipe]) -> nn.Embedding:
    """It starts as the embeddings of some of the 5,000 commonest tokens."""
    tokens = torch.randint(min(5000, model.config.vocab_size), (LENGTH,))
    return nn.Embedding.from_pretrained(model.wte.weight[tokens.to(model.device)], freeze=False)


@contextmanager
def plugged_in(model: GPT2, prompt: nn.Module) -> Iterator[None]:
    wpe = model.wpe
    try:
        model.set_submodule("wpe", WithPrompt(wpe, prompt, model.wte.weight[model.pad].clone()))
        yield
    finally:
        model.wpe = wpe


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, AdapterRecipe]],
    seed: int = 0,
    earlier: Sequence[Learnt] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    torch.manual_seed(seed)
    for task, recipe in tasks:
        form = replace(form_for(model, task, recipe), reserved=LENGTH)
        prompt = blank(model, [recipe])
        journal.begin(task.name, form, prompt)
        with plugged_in(model, prompt):
            fit(model, encode_all(model, form, task.examples), recipe, seed, journal)
        yield Learnt(task.name, form, prompt.requires_grad_(False), plugged_in=plugged_in)
