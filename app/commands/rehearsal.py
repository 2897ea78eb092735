"""What a method's tasks will have in common, seen from what it yields for two toy tasks.

The first task alone cannot show that, and yet it has to be stored and scored as the later ones will be.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, TypeVar

import torch

from app.store.learnt import place_in_memory, remembered, state_of
from app.store.method import Method
from data import Example, Task, stable_hash
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.devices import seeded
from plumbing.errors import UserError
from plumbing.tensors import tensor_digest
from train import Journal

Tasks = Sequence[tuple[Task, Any]]  # each with its recipe
Finding = TypeVar("Finding")
TOYS = [
    Task(name, [Example(f"{label} {n}", "", (label,)) for label in labels for n in (1, 2)], labels)
    for name, labels in {"first": ("up", "down"), "second": ("left", "right")}.items()
]


class Seeding(list[tuple[Task, Any]]):
    """Tasks that each seed torch as they are taken, since a command can resume at any of them."""

    seed = 0

    def __iter__(self) -> Iterator[tuple[Task, Any]]:
        for task, recipe in super().__iter__():
            torch.manual_seed(stable_hash(self.seed, task.name))
            yield task, recipe


def learn_by(
    method: Method, model: GPT2, tasks: Tasks, seed: int, earlier: Sequence[Learnt], journal: Journal
) -> Iterator[Learnt]:
    """Call a file's lifelong(), with those of the last two arguments that it takes."""
    lifelong = method.module.lifelong
    taken = signature(lifelong).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in taken.values())
    more = {key: value for key, value in {"earlier": earlier, "journal": journal}.items() if key in taken or takes_any}
    seeding = Seeding(tasks)
    seeding.seed = seed
    with seeded(seed, model.device):
        for learnt in lifelong(model, seeding, seed, **more):
            if not isinstance(learnt, Learnt) or learnt.name not in [task.name for task, _ in tasks]:
                raise UserError(f"lifelong() in {method.path} has to yield a Learnt(task.name, ...) for each task.")
            has_own = learnt.plugged_in is not Learnt.plugged_in
            yield learnt if has_own else replace(learnt, plugged_in=method.plugged_in)


class NoSteps(Journal):
    def __init__(self) -> None:
        self.was_used = False

    def steps(self, optimizer: torch.optim.Optimizer, n_steps: int) -> Iterable[int]:
        self.was_used = True
        return ()


@dataclass(frozen=True)
class Habits:
    """The defaults are those of the paper's method."""

    shares_weights: bool = False
    needs_router: bool = True  # to choose among the tasks' modules
    trains: bool = True


def overlap(one: Learnt, other: Learnt) -> bool:
    ours, theirs = ({*map(place_in_memory, state_of(learnt).values())} for learnt in (one, other))
    return (one.adapters is other.adapters and one.adapters is not None) or bool(ours & theirs)


def copy_of(model: GPT2) -> GPT2:
    return copy.deepcopy(model, {id(model.tokenizer): model.tokenizer})


def habits_of(method: Method, model: GPT2, tasks: Tasks) -> Habits:
    model, journal = copy_of(model), NoSteps()
    learnt = list(learn_by(method.afresh(), model, tasks, 0, (), journal))
    if len(learnt) != len(tasks):
        raise UserError(f"lifelong() in {method.path} yields {len(learnt)} times for two tasks. Yield once for each.")
    first, second = learnt
    answers_itself = bool(method.hook("predict"))
    trains_model = first.adapters is None or any(weight.requires_grad for weight in model.parameters())
    needs_router = first.adapters is not second.adapters and not answers_itself
    return Habits(answers_itself or trains_model or overlap(first, second), needs_router, journal.was_used)


def can_resume(method: Method, model: GPT2, tasks: Tasks) -> bool:
    """Whether the second task comes out the same if lifelong() is called anew for it, with the first as `earlier`."""

    def outcome(is_resumed: bool) -> tuple[bool, str]:
        copied, code = copy_of(model), method.afresh()
        learnt = list(learn_by(code, copied, tasks[:1] if is_resumed else tasks, 0, (), Journal()))
        if is_resumed:
            code = code if code.hook("blank") else code.afresh()  # its own modules would be of the old classes
            learnt += learn_by(code, copied, tasks[1:], 0, list(learnt), Journal())
        trained = {name: weight for name, weight in copied.named_parameters() if weight.requires_grad}
        return overlap(*learnt), tensor_digest(trained | state_of(learnt[1]) | remembered(learnt[1], False))

    unbroken, resumed = outcome(False), outcome(True)
    # On a GPU, or with random numbers that are not seeded, even two unbroken runs differ.
    return unbroken == resumed or (unbroken[0] == resumed[0] and outcome(False) != unbroken)


def rehearse(find: Callable[[Method, GPT2, Tasks], Finding], method: Method, model: GPT2, tasks: Tasks) -> Finding:
    """On copies of the model and of the method, so that nothing is left of it. A spring pulls from the second step."""
    real = [(task, replace(recipe, steps=2)) for task, recipe in [*tasks, *tasks][:2]]
    with suppress(Exception):  # it may count on real data, which is only slower. If the fault is its own, it recurs
        return find(method, model, [(toy, real[0][1]) for toy in TOYS])
    return find(method, model, real)
