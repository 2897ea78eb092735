"""Shared adapters with elastic weight consolidation: a spring ties each weight to its value after each earlier task.

The more that task needed the weight, the stiffer is its spring. See Kirkpatrick et al. 2017, "Overcoming Catastrophic
Forgetting in Neural Networks". We differ in two ways. Our Fisher information is the empirical one, from the right
answers, as in Avalanche. And we scale it to a mean of 1, since a task that is learnt by heart has hardly any gradient.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from torch import Tensor, nn

from adapter import Adapters, plugged_in
from data import Encoded, Task, encode_all
from evaluate import Learnt
from gpt2 import GPT2
from train import AdapterRecipe, Journal, backward, fit, form_for

STRENGTH = 1.0
N_ROWS = 256  # drawn at random, for the Fisher information


def to_remember(model: GPT2, trained: nn.Module, examples: Sequence[Encoded], n_rows: int) -> dict[str, Tensor]:
    """Each weight's value, and its need: the mean square of its gradient, example by example."""
    needs = {name: torch.zeros_like(weight) for name, weight in trained.named_parameters()}
    for index in islice(torch.randperm(len(examples)).tolist(), n_rows):
        backward(model, [examples[index]])  # of the mean over the answer's tokens, whose sum is its log probability
        for name, weight in trained.named_parameters():
            assert weight.grad is not None
            needs[name].addcmul_(weight.grad, weight.grad, value=len(examples[index].answer) ** 2)
        trained.zero_grad()
    mean = torch.cat([need.flatten() for need in needs.values()]).mean().clamp(min=1e-30)
    values = {f"value {name}": weight.detach().clone() for name, weight in trained.named_parameters()}
    return values | {f"need {name}": need / mean for name, need in needs.items()}


def with_springs(
    trained: nn.Module,
    earlier: Sequence[Learnt],
    strength: float,
    model: GPT2,
    examples: Sequence[Encoded],
    dropout: float,
) -> tuple[Tensor, int]:
    for old in earlier:
        for name, weight in trained.named_parameters():
            moved = weight - old.memory[f"value {name}"]
            (strength / 2 * (old.memory[f"need {name}"] * moved**2).sum()).backward()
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
        examples = encode_all(model, form, task.examples)
        adapters = adapters or Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters.requires_grad_(True)):
            fit(model, examples, recipe, seed, journal, partial(with_springs, adapters, earlier, STRENGTH))
            memory = to_remember(model, adapters, examples, N_ROWS)
        learnt = Learnt(task.name, form, adapters.requires_grad_(False), memory)
        yield learnt
        earlier = [*earlier, learnt]
