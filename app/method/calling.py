"""Calling a method's lifelong(), and telling what the tasks that it yields have in common."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor

from app.method.method import Method
from data import Example, Task, stable_hash
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.devices import seeded
from plumbing.errors import UserError
from plumbing.tensors import tensor_digest
from train import Journal

Tasks = Sequence[tuple[Task, Any]]  # each with its recipe
Tensors = dict[str, Tensor]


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
    """With those of the last two arguments that it takes."""
    taken = signature(method.lifelong).parameters
    kinds = {each.kind for each in taken.values()}
    more = {"earlier": earlier, "journal": journal}
    by_place = list(more.values()) if Parameter.VAR_POSITIONAL in kinds else []
    by_name = {key: more[key] for key in more if not by_place and (key in taken or Parameter.VAR_KEYWORD in kinds)}
    seeding = Seeding(tasks)
    seeding.seed = seed
    # The scripts seed themselves step by step, and so keep no other thread waiting for torch's generator.
    with seeded(seed, model.device) if method.stamp else nullcontext():
        for learnt in method.lifelong(model, seeding if method.stamp else list(tasks), seed, *by_place, **by_name):
            if not isinstance(learnt, Learnt) or learnt.name not in [task.name for task, _ in tasks]:
                raise UserError(
                    f"lifelong() in {method.module.__file__} has to yield a Learnt(task.name, ...) for each task."
                )
            has_own = learnt.plugged_in not in (Learnt.plugged_in, method.plugged_in)
            yield learnt if has_own or not method.hook("plugged_in") else replace(learnt, plugged_in=method.plugged_in)


def state_of(learnt: Learnt) -> Tensors:
    return learnt.adapters.state_dict(keep_vars=True) if learnt.adapters is not None else {}


def place_in_memory(tensor: Tensor) -> object:
    """The same for two names of one tensor."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def content_of(learnt: Learnt) -> object:
    """All of it that is stored, in a form that differs once a method has changed any of that."""
    if not all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in learnt.memory.items()):
        raise UserError(f"The memory of {learnt.name} cannot be stored. Give it texts as keys, and tensors as values.")
    if not all(isinstance(example, Example) for example in learnt.examples):
        raise UserError(f"The examples of {learnt.name} cannot be stored. Keep each as an Example, or use memory.")
    return tensor_digest(state_of(learnt)), tensor_digest(learnt.memory), list(learnt.examples)
