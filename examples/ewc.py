"""Shared adapters with elastic weight consolidation: a spring ties each weight to its value after each earlier task.

The more that task needed the weight, the stiffer is its spring. See Kirkpatrick et al. 2017, "Overcoming Catastrophic
Forgetting in Neural Networks".
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from adapter import Adapters, plugged_in
from data import Encoded, Task, encode_all, form_of
from evaluate import Learnt
from gpt2 import GPT2
from train import AdapterRecipe, Journal, backward, fit

STRENGTH = 1e4


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def needs(model: GPT2, adapters: Adapters, examples: Sequence[Encoded]) -> Tensor:
    """The diagonal of the empirical Fisher information: each weight's squared gradient, example by example."""
    total = torch.zeros_like(flat(adapters.parameters()))
    for example in examples:
        backward(model, [example])
        total += flat(weight.grad for weight in adapters.parameters() if weight.grad is not None) ** 2
        adapters.zero_grad()
    return total / total.mean()  # gradients are tiny once a task is learnt, so only their proportions are kept


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, AdapterRecipe]],
    seed: int = 0,
    earlier: Sequence[Learnt] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    torch.manual_seed(seed)
    adapters = earlier[-1].adapters if earlier else None

    def with_springs(model: GPT2, examples: Sequence[Encoded], dropout: float) -> tuple[Tensor, int]:
        assert adapters
        for old in earlier:
            moved = flat(adapters.parameters()) - old.memory["values"]
            (STRENGTH / 2 * (old.memory["needs"] * moved**2).sum()).backward()
        return backward(model, examples, dropout)

    for task, recipe in tasks:
        form = form_of(model, task, recipe.question_first)
        examples = encode_all(model, form, task.examples)
        adapters = adapters or Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
        journal.begin(task.name, form, adapters)
        with plugged_in(model, adapters.requires_grad_(True)):
            fit(model, examples, recipe, seed, journal, with_springs)
            memory = {"needs": needs(model, adapters, examples), "values": flat(adapters.parameters()).detach()}
        learnt = Learnt(task.name, form, adapters.requires_grad_(False), memory)
        yield learnt
        earlier = [*earlier, learnt]
