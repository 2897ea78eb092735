"""Noticing that a method changes a task whose own file is written already."""

import weakref
from collections.abc import Iterator

from torch import nn

from app.store.learnt import remembered, state_of
from evaluate import Learnt
from plumbing.tensors import tensor_digest


class Watched:
    """Each Learnt that the method has, with its digest as it was stored."""

    def __init__(self, is_file: bool) -> None:
        self.is_file = is_file
        self.digests: list[tuple[str, weakref.ref[Learnt], str]] = []
        self.held: list[Learnt] = []

    def digest(self, learnt: Learnt) -> str:
        return tensor_digest(state_of(learnt) | remembered(learnt, self.is_file))

    def add(self, task: str, learnt: Learnt) -> Learnt:
        """train.py's own method lets go of its tasks, so that a long stream needs no more memory, and so do we."""
        self.digests.append((task, weakref.ref(learnt), self.digest(learnt)))
        self.held = [*self.held, learnt] if self.is_file else [learnt]
        return learnt

    def alive(self) -> Iterator[tuple[str, Learnt, str]]:
        return ((task, learnt, digest) for task, held, digest in self.digests if (learnt := held()))

    def changed(self) -> list[str]:
        return [task for task, learnt, digest in self.alive() if self.digest(learnt) != digest]

    def owners_of(self, adapters: nn.Module) -> list[str]:
        return [task for task, learnt, _ in self.alive() if learnt.adapters is adapters]
