"""What a method's tasks will have in common, seen from what it yields for two tasks without training them.

The first task alone cannot show that, and yet it has to be stored and scored as the later ones will be.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any

import torch

from app.store.learnt import place_in_memory, state_of
from app.store.method import Method
from data import Example, Task, stable_hash
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.devices import seeded
from plumbing.errors import UserError
from train import Journal

Tasks = Sequence[tuple[Task, Any]]  # each with its recipe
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
    can_resume: bool = True
    trains: bool = True


def overlap(one: Learnt, other: Learnt) -> bool:
    ours, theirs = ({*map(place_in_memory, state_of(learnt).values())} for learnt in (one, other))
    return (one.adapters is other.adapters and one.adapters is not None) or bool(ours & theirs)


def habits_on(method: Method, model: GPT2, tasks: Tasks, is_resumed: bool) -> Habits:
    model = copy.deepcopy(model, {id(model.tokenizer): model.tokenizer})
    journal = NoSteps()
    learnt = list(learn_by(method.afresh(), model, tasks, 0, (), journal))
    if len(learnt) != len(tasks):
        raise UserError(f"lifelong() in {method.path} yields {len(learnt)} times for two tasks. Yield once for each.")
    first, second = learnt
    can_resume = True
    if is_resumed and overlap(first, second):
        later = method.afresh()  # as in a later command, whose modules are those of its own blank()
        stored = replace(first, adapters=blank(model, [tasks[0][1]])) if (blank := later.hook("blank")) else first
        can_resume = overlap(stored, next(learn_by(later, model, tasks[1:], 0, [stored], journal)))
    answers_itself = bool(method.hook("predict"))
    trains_model = first.adapters is None or any(weight.requires_grad for weight in model.parameters())
    shares_weights = answers_itself or trains_model or overlap(first, second)
    return Habits(
        shares_weights, first.adapters is not second.adapters and not answers_itself, can_resume, journal.was_used
    )


def rehearse(method: Method, model: GPT2, tasks: Tasks, is_resumed: bool) -> Habits:
    """On copies of the model and of the method, so that nothing is left of it."""
    real = [(task, replace(recipe, steps=1)) for task, recipe in [*tasks, *tasks][:2]]  # should it ignore the journal
    try:
        return habits_on(method, model, [(toy, real[0][1]) for toy in TOYS], is_resumed)
    except Exception:  # it may count on real data, which is only slower. If the fault is its own, it shows again
        pass
    return habits_on(method, model, real, is_resumed)
