"""Shared adapters that keep no old examples. On the new ones, they try to go on saying what they said before.

This is Learning without Forgetting (Li and Hoiem 2016). Their network has an output layer for each task, and ours has
one for all. So the tokens of the old answers stand for the old layers, and there is no new layer to warm up first.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from adapter import Adapters, plugged_in
from data import Encoded, Task, batches, encode_all
from evaluate import Learnt
from gpt2 import GPT2
from train import AdapterRecipe, Journal, fit, form_for

STRENGTH = 1.0
ONE_HEAD = True  # one softmax over all old tasks, as in Mammoth and Avalanche. The paper has one for each
TEMPERATURE = 2.0  # which gives the unlikely answers more say


def with_distillation(
    teacher: Adapters, earlier: Sequence[Learnt], model: GPT2, examples: Sequence[Encoded], dropout: float
) -> tuple[Tensor, int]:
    n_targets = sum(len(example.answer) for example in examples)
    total, n_tokens = torch.zeros((), device=model.device), 0
    for batch, targets in batches(examples, model.device, model.config):
        with torch.no_grad(), plugged_in(model, teacher):
            before = model(batch) / TEMPERATURE  # (N, V)
        logits = model(batch, dropout=dropout)
        loss = F.cross_entropy(logits, targets, reduction="sum")
        heads = [old.memory["tokens"] for old in earlier]
        for tokens in [torch.cat(heads).unique()] if ONE_HEAD else heads:
            said = before[:, tokens].softmax(1)
            loss = loss + STRENGTH * F.cross_entropy(logits[:, tokens] / TEMPERATURE, said, reduction="sum")
        (loss / n_targets).backward()
        total += loss.detach() / n_targets
        n_tokens += len(batch.tokens)
    return total, n_tokens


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
        distilling = partial(with_distillation, copy.deepcopy(adapters), earlier) if earlier else None
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters.requires_grad_(True)):
            fit(model, examples, recipe, seed, journal, distilling)
        tokens = torch.tensor(sorted({token for example in examples for token in example.answer}), device=model.device)
        learnt = Learnt(task.name, form, adapters.requires_grad_(False), {"tokens": tokens})
        yield learnt
        earlier = [*earlier, learnt]
