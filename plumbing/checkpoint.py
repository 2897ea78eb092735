"""A task in mid-training: its weights, the optimiser's state and the step."""

import time
from pathlib import Path

import torch
from torch import Tensor

from plumbing.files import cure
from plumbing.process import UserError, say
from plumbing.stored import Card, differences, load_tensors, save_tensors

EVERY_SECONDS = 120


def weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


class Checkpoint:
    def __init__(self, path: Path, card: Card, redo: bool) -> None:
        self.path, self.card = path, card
        self.started = self.saved = time.monotonic()
        self.resumable = path.exists() and self.fits(redo)

    @property
    def seconds(self) -> float:
        """The time spent on training, in this process and in those before it."""
        return time.monotonic() - self.started

    def load(self) -> tuple[dict[str, Tensor], Card]:
        with cure(f"Delete it, or add --redo {self.card['task']}, to start that task again."):
            return load_tensors(self.path, "checkpoint")

    def fits(self, redo: bool) -> bool:
        """Whether the saved training is the one asked for. Any other is given up only for `redo`."""
        try:
            if changed := differences(self.load()[1], self.card):
                raise UserError(
                    f"{self.path} holds unfinished training with {changed}. Go back to that to finish it, "
                    f"or add --redo {self.card['task']} to start again."
                )
        except UserError:
            if not redo:
                raise
            return False
        return True

    def resume(self, optimizer: torch.optim.Optimizer) -> int:
        """Put back the saved weights and optimiser, if there are any. Returns the number of steps done."""
        self.started = self.saved = time.monotonic()
        if not self.resumable:
            return 0
        tensors, card = self.load()
        state = optimizer.state_dict()
        for name, tensor in tensors.items():
            index, part = name.split(".")
            if part == "weight":
                weights(optimizer)[int(index)].detach().copy_(tensor)
            else:
                state["state"].setdefault(int(index), {})[part] = tensor
        optimizer.load_state_dict(state)
        self.started -= card["seconds"]
        say(f"{card['task']}: resuming after step {card['step']}")
        return card["step"]

    def is_due(self) -> bool:
        return time.monotonic() - self.saved >= EVERY_SECONDS

    def save(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        tensors = {
            f"{index}.{part}": tensor
            for index, weight in enumerate(weights(optimizer))
            for part, tensor in {"weight": weight, **optimizer.state.get(weight, {})}.items()
        }
        save_tensors(self.path, "checkpoint", tensors, self.card | {"step": step, "seconds": self.seconds})
        self.saved = time.monotonic()
