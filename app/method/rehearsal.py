"""What a method's tasks will have in common, and what it reads of its recipe, seen from two toy tasks.

The first task alone cannot show what they share. Were it taken to stand apart, a method whose tasks share weights would
be charged the time and bytes of a router, and be scored at first on rows that a later task goes on to teach.
"""

import copy
import gc
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import torch
from torch import nn

from app.method.calling import Tasks, content_of, learn_by, place_in_memory, state_of
from app.method.method import Method
from app.method.settings import blaming
from data import Example, Form, Task
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.errors import UserError
from plumbing.process import release_freed_memory
from plumbing.tensors import tensor_digest
from train import Journal

Finding = TypeVar("Finding")
TOYS = [
    Task(name, [Example(f"{label} {n}", "", (label,)) for label in labels for n in (1, 2)], labels)
    for name, labels in {"first": ("up", "down"), "second": ("left", "right")}.items()
]


class OneStep(Journal):
    def __init__(self) -> None:
        self.was_used = False
        self.had_modules = False

    def begin(self, task: str, form: Form, adapters: nn.Module | None = None) -> None:
        self.had_modules |= adapters is not None

    def steps(self, optimizer: torch.optim.Optimizer, n_steps: int) -> Iterable[int]:
        self.was_used = True
        return range(min(n_steps, 1))


@dataclass(frozen=True)
class Habits:
    """The defaults are those of the paper's method."""

    shares_weights: bool = False  # which later tasks change
    builds_on_earlier: bool = False  # a task's modules hold those of others
    needs_router: bool = True  # to choose among the tasks' modules
    trains: bool = True
    can_start_from: bool = True
    unused: frozenset[str] = frozenset()  # the fields of its recipe that it takes no notice of


def noting(recipe: Any, read: set[str]) -> Any:
    """A copy that adds to `read` each field that is read from it, or from a replace() of it that has kept the value."""
    given = {each.name: getattr(recipe, each.name) for each in fields(recipe)}

    def get(self: Any, name: str) -> Any:
        if sys._getframe(1).f_code.co_name not in ("replace", "_replace", "__repr__", "__post_init__"):
            # Whoever heeds the steps would heed the epochs, of which they take the place in a rehearsal.
            keys = {"__dict__": list(given), "steps": ["steps", "epochs"]}.get(name, [name])
            read.update(key for key in keys if key in given and object.__getattribute__(self, key) is given[key])
        return object.__getattribute__(self, name)

    kind = type(type(recipe).__name__, (type(recipe),), {"__getattribute__": get, "__slots__": ()})
    object.__setattr__(noted := copy.copy(recipe), "__class__", kind)
    return noted


def overlap(one: Learnt, other: Learnt) -> bool:
    ours, theirs = ({*map(place_in_memory, state_of(learnt).values())} for learnt in (one, other))
    return (one.adapters is other.adapters and one.adapters is not None) or bool(ours & theirs)


def copy_of(model: GPT2) -> GPT2:
    return copy.deepcopy(model, {id(model.tokenizer): model.tokenizer})


def habits_of(method: Method, model: GPT2, tasks: Tasks) -> Habits:
    model, journal, read = copy_of(model), OneStep(), set[str]()
    noted = [(task, noting(recipe, read)) for task, recipe in tasks]
    learnt = [(each, content_of(each)) for each in learn_by(method.afresh(), model, noted, 0, (), journal)]
    if len(learnt) != len(tasks):
        raise UserError(f"lifelong() in {method.path} yields {len(learnt)} times for two tasks. Yield once for each.")
    (first, as_yielded), (second, _) = learnt
    answers_itself = bool(method.hook("predict"))
    trains_model = first.adapters is None or any(weight.requires_grad for weight in model.parameters())
    needs_router = first.adapters is not second.adapters and not answers_itself
    shares_weights = not needs_router or trains_model or content_of(first) != as_yielded
    read |= set() if answers_itself else {"top_k"}  # which the command reads, as it scores
    # Its file may also read a field where two toy tasks never lead it.
    unused = [each.name for each in fields(method.fast) if each.name not in read]
    unused = [key for key in unused if f"recipe.{key}" not in method.names_used]
    sharing = shares_weights, overlap(first, second), needs_router
    return Habits(*sharing, journal.was_used, journal.had_modules, frozenset(unused))


def can_resume(method: Method, model: GPT2, tasks: Tasks) -> bool:
    """Whether the second task comes out the same if lifelong() is called anew for it, with the first as `earlier`."""

    def outcome(is_resumed: bool) -> tuple[object, ...]:
        copied, code = copy_of(model), method.afresh()
        learnt = list(learn_by(code, copied, tasks[:1] if is_resumed else tasks, 0, (), Journal()))
        if is_resumed:
            code = code if code.hook("blank") else code.afresh()  # its own modules would be of the old classes
            learnt += learn_by(code, copied, tasks[1:], 0, list(learnt), Journal())
        trained = {name: weight for name, weight in copied.named_parameters() if weight.requires_grad}
        return overlap(*learnt), tensor_digest(trained | state_of(learnt[1]) | learnt[1].memory)

    unbroken, resumed = outcome(False), outcome(True)
    # On a GPU, or with random numbers that are not seeded, even two unbroken runs differ.
    return unbroken == resumed or (unbroken[0] == resumed[0] and outcome(False) != unbroken)


def rehearse(find: Callable[[Method, GPT2, Tasks], Finding], method: Method, model: GPT2, tasks: Tasks) -> Finding:
    """On copies of the model and of the method, so that nothing is left of it. A spring pulls from the second step."""
    real = [(task, replace(recipe, steps=2)) for task, recipe in [*tasks, *tasks][:2]]
    try:
        with suppress(Exception):  # it may count on real data, which is only slower. If the fault is its own, it recurs
            return find(method, model, [(toy, real[0][1]) for toy in TOYS])
        return find(method, model, real)
    finally:
        gc.collect()  # a tuned model refers to itself, so its copy would stay in memory through the training
        release_freed_memory()


def get_to_know(method: Method, model: GPT2, tasks: Tasks, chosen: Mapping[str, Any]) -> Habits:
    """`chosen` has the fields of the recipe that the user has set. With one that it cannot take, it fails here."""

    def try_without(keys: list[str]) -> dict[str, Any]:
        plain = method.afresh(keys)
        usual = {key: plain.values[key] for key in keys if key in chosen}
        rehearse(habits_of, plain, model, [(task, replace(recipe, **usual)) for task, recipe in tasks])
        return plain.values

    of_script = Habits(shares_weights=True, needs_router=False) if method.trains_the_model else Habits()
    if not tasks or not (method.stamp or method.constants):
        return of_script
    with blaming(method.name, {**chosen, **method.constants}, try_without):
        habits = rehearse(habits_of, method, model, tasks)
    return habits if method.stamp else of_script
