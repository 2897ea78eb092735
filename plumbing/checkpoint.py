"""A task in mid-training: its weights, the optimiser's state and the step."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plumbing.curves import Curve
from plumbing.files import with_advice
from plumbing.moved import forward_members
from plumbing.process import Diverged, UserError, deferred_stop, say
from plumbing.stored import Metadata, differences, load_tensors, save_tensors

EVERY_SECONDS = 120


def weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def read_checkpoint(path: Path, task: str) -> tuple[dict[str, Tensor], Metadata]:
    with with_advice(f"Delete it, or add --redo {task}, to start that task again."):
        return load_tensors(path, "checkpoint")


class Checkpoint:
    def __init__(self, path: Path, card: Metadata, redo: bool) -> None:
        self.path, self.metadata, self.redo = path, card, redo
        self.started = self.saved = time.monotonic()
        self.curve = Curve()
        self.loss: Any = math.nan  # of the last step, which fit() sets
        self.resumable = path.exists() and self.fits(redo)

    @property
    def seconds(self) -> float:
        """The time spent on training, in this process and in those before it."""
        return time.monotonic() - self.started

    def load(self) -> tuple[dict[str, Tensor], Metadata]:
        return read_checkpoint(self.path, self.metadata["task"])

    def fits(self, redo: bool) -> bool:
        """Whether the saved training is the one asked for. Any other is given up only for `redo`."""
        try:
            stored = self.load()[1]
            if changed := differences(stored, self.metadata):
                raise self.refusal(changed)
        except UserError:
            if not redo:
                raise
            return False
        return not redo or stored.get("redo", True)  # --redo starts again, and resumes only what it started itself

    def refusal(self, changed: str) -> UserError:
        return UserError(
            f"{self.path} holds unfinished training with {changed}. Go back to that to finish it, "
            f"or add --redo {self.metadata['task']} to start again."
        )

    def resume(self, optimizer: torch.optim.Optimizer) -> int:
        """Put back the saved weights and optimiser, if there are any. Returns the number of steps done."""
        self.started = self.saved = time.monotonic()
        if not self.resumable:
            return 0
        tensors, stored = self.load()
        shapes = {name: tensor.shape for name, tensor in tensors.items() if name.endswith(".weight")}
        if shapes != {f"{index}.weight": weight.shape for index, weight in enumerate(weights(optimizer))}:
            if self.redo:
                return 0
            raise self.refusal("weights of other shapes than the code now makes")
        state = optimizer.state_dict()
        for name, tensor in tensors.items():
            index, part = name.split(".")
            if part == "weight":
                weights(optimizer)[int(index)].detach().copy_(tensor)
            else:
                state["state"].setdefault(int(index), {})[part] = tensor
        optimizer.load_state_dict(state)
        self.started -= stored["seconds"]
        self.curve.rows = stored.get("curve", [])
        say(f"{stored['task']}: resuming after step {stored['step']}")
        return stored["step"]

    def steps(self, optimizer: torch.optim.Optimizer, n_steps: int) -> Iterator[int]:
        """range(n_steps), but from where the last process stopped. Saves now and then, and before a signal acts."""
        first = self.resume(optimizer)
        with deferred_stop() as stopping:
            for step in range(first, n_steps):
                yield step
                self.curve.add(step + 1, n_steps, optimizer.param_groups[0]["lr"], self.loss)
                if stopping or self.is_due():
                    self.save(optimizer, step + 1)
                    if stopping:
                        break
        self.curve.save()

    def is_due(self) -> bool:
        return time.monotonic() - self.saved >= EVERY_SECONDS

    def save(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        tensors = {
            f"{index}.{part}": tensor
            for index, weight in enumerate(weights(optimizer))
            for part, tensor in {"weight": weight, **optimizer.state.get(weight, {})}.items()
        }
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):  # on a GPU, fit() looks only now and then
            raise Diverged(f"Training diverged: by step {step} it has no finite loss.")
        self.curve.save()
        progress = {"step": step, "seconds": self.seconds, "redo": self.redo, "curve": self.curve.rows}
        save_tensors(self.path, "checkpoint", tensors, self.metadata | progress)
        self.saved = time.monotonic()


forward_members(Checkpoint)
