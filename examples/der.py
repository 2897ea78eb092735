"""Shared adapters that replay old examples, and also try to give them the logits that they once gave.

This is DER++ (Buzzega et al. 2020, "Dark Experience for General Continual Learning"). They note an example's logits as
it passes in training. We use the buffer of replay.py, and note them when its task ends. Our logits are those of the
whole vocabulary at each token of the answer, less their mean, which in GPT-2 is large and says nothing.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from adapter import Adapters, plugged_in
from data import Encoded, Task, batches, encode_all
from evaluate import Learnt
from examples.replay import make_room, some_of, to_keep
from gpt2 import GPT2
from train import AdapterRecipe, Journal, backward, fit, form_for

BUFFER = 200
PER_LABEL = 2
ALPHA = 1.0  # the weight of the old logits
BETA = 0.5  # and that of the old answers


def logits_and_targets(model: GPT2, examples: Sequence[Encoded], dropout: float = 0.0) -> tuple[Tensor, Tensor]:
    parts = [(model(batch, dropout=dropout), targets) for batch, targets in batches(examples, model.device)]
    logits, targets = (torch.cat(part) for part in zip(*parts, strict=True))
    return logits - logits.mean(1, keepdim=True), targets  # (N, V), (N,)


def with_dark_replay(
    buffer: list[tuple[Encoded, Tensor]], model: GPT2, examples: Sequence[Encoded], dropout: float
) -> tuple[Tensor, int]:
    if buffer:  # each of the two losses draws a batch of its own
        old, noted = zip(*some_of(buffer, len(examples)), strict=True)
        (ALPHA * F.mse_loss(logits_and_targets(model, old, dropout)[0], torch.cat(noted).float())).backward()
        old, _ = zip(*some_of(buffer, len(examples)), strict=True)
        (BETA * F.cross_entropy(*logits_and_targets(model, old, dropout))).backward()
    return backward(model, examples, dropout)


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
        kept = [example for old in earlier for example in encode_all(model, old.form, old.examples)]
        buffer = list(zip(kept, (logits for old in earlier for logits in old.memory.values()), strict=True))
        adapters = adapters or Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters.requires_grad_(True)):
            fit(model, encode_all(model, form, task.examples), recipe, seed, journal, partial(with_dark_replay, buffer))
            learnt = Learnt(task.name, form, adapters.requires_grad_(False), examples=to_keep(task, PER_LABEL))
            make_room(earlier := [*earlier, learnt], BUFFER)
            for number, example in enumerate(encode_all(model, form, learnt.examples)):
                learnt.memory[str(number)] = logits_and_targets(model, [example])[0].half()
        for old in earlier:
            while len(old.memory) > len(old.examples):
                old.memory.popitem()
        yield learnt
