"""From a Learnt to tensors and back. A file has the numbers, and the method's code rebuilds the modules around them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from adapter import restore
from app.method.calling import Tensors, state_of
from app.method.method import Method
from app.run.card import Card
from app.run.envelope import build
from data import Example
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.devices import seeded
from plumbing.errors import CannotScore, UserError
from plumbing.process import explained

ROUTE = "route."  # starts the names of the tensors that are statistics for route.py, not weights
MEMORY = "memory/"  # and this those of a Learnt's memory
EXAMPLES = "examples/"  # and this the examples that it keeps, as the bytes of their JSON
MODULES = "modules/"  # and this its modules, where all tasks are in one file


def weights_of(tensors: Tensors) -> Tensors:
    return {name: t for name, t in tensors.items() if not name.startswith((ROUTE, MEMORY, EXAMPLES, MODULES))}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def remembered(learnt: Learnt) -> Tensors:
    """All that a task keeps beside its modules."""
    tensors = prefixed(f"{MEMORY}{learnt.name}/", learnt.memory)
    if learnt.examples:
        text = json.dumps([list(vars(example).values()) for example in learnt.examples])
        tensors[EXAMPLES + learnt.name] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    return tensors


def blank_modules(model: GPT2, method: Method, cards: Sequence[Card], weights: Tensors) -> nn.Module:
    """Those that these tasks have made, with their weights."""
    try:
        with explained(), seeded(0, model.device):
            if blank := method.hook("blank"):
                modules = blank(model, [card.settings.recipe_like(method.fast) for card in cards])
                modules.to(model.device).load_state_dict(weights)
                return modules.requires_grad_(False).eval()
            if shape := cards[0].settings.shape:
                return restore(model, weights, *shape)
    except RuntimeError:  # a reader has edited the modules since
        pass
    raise CannotScore(f"does not fit {f'blank() in {method.path}' if blank else 'adapter.py'}")


def tie(modules: nn.Module, tensors: Tensors) -> None:
    """Make these very tensors its own, so that what was one tensor when it was stored is one again."""
    for name, weight in modules.state_dict(keep_vars=True).items():
        if name in tensors:
            weight.data = tensors[name].detach().to(weight)


def as_learnt(method: Method, card: Card, modules: nn.Module | None, tensors: Tensors, names: Iterable[str]) -> Learnt:
    """`names` are those in its memory."""
    memory = {name: tensors[f"{MEMORY}{card.task}/{name}"] for name in names}
    rows = json.loads(bytes(tensors[key].tolist())) if (key := EXAMPLES + card.task) in tensors else []
    examples = [build(Example, dict(zip(Example.__dataclass_fields__, row, strict=True))) for row in rows]
    return Learnt(card.task, card.form, modules, memory, card.longest or 0, examples, method.plugged_in)


@torch.no_grad()
def check_read_back(model: GPT2, method: Method, cards: Sequence[Card], learnt: Learnt) -> None:
    """A later command has only the tensors, so the modules that it builds have to compute the same."""

    def logits(plug: Callable[..., AbstractContextManager[object]], modules: nn.Module | None) -> Tensor:
        with plug(model, modules), seeded(0, model.device):
            return model.eval().logits(range(1, 9))

    try:
        rebuilt = logits(method.plugged_in, blank_modules(model, method, cards, weights_of(state_of(learnt))))
        as_yielded = logits(learnt.plugged_in, learnt.adapters)
        if torch.allclose(rebuilt, as_yielded, atol=1e-3, equal_nan=True):
            return
    except CannotScore:
        pass
    cure = (
        f"Give {method.path} a blank(model, recipes) that builds the same modules"
        if method.stamp
        else "Make your change in the recipe or in adapter.py, or put the method into a file for --method"
    )
    raise UserError(f"The adapters that lifelong() yielded for {learnt.name} could not be read back. {cure}.")
