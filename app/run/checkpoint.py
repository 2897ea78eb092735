"""A task in mid-training: its weights, the optimiser's state, the step and the curve."""

import json
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from app.run.card import Card
from app.run.curves import Curve, curve_path
from app.run.envelope import Json, load_tensors, save_tensors, with_checksum
from app.run.older import read_card, todays_checkpoint
from plumbing.console import Progress, say, warn
from plumbing.errors import Diverged, UserError, with_advice
from plumbing.process import deferred_stop
from plumbing.tensors import tensor_digest

EVERY_SECONDS = 120
BUFFER = "buffer/"  # starts the name of each of the model's buffers, which training may change too


def weights(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def checkpoint_path(run_folder: Path, task: str) -> Path:
    return run_folder / "checkpoints" / f"{task}.safetensors"


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], Json]:
    with with_advice(f"Delete it, or add --redo {path.stem}, to start that task again."):
        tensors, stored = load_tensors(path, "checkpoint")
    return tensors, todays_checkpoint(path.stem, stored)


class Begun(NamedTuple):
    """All that decides which weights a training gives."""

    card: Card  # as it will be. Where several tasks are learnt at once, that of the first
    data: list[list[str]]  # each of those tasks, with the digest of its examples
    after: list[list[str]]  # each earlier task whose weights it goes on from, with their digest

    @staticmethod
    def read(stored: Json) -> "Begun":
        return Begun(read_card(stored["card"]), stored["data"], stored["after"])

    def differences(self, new: "Begun") -> str:
        found = self.card.differences(new.card)
        for name, before, now in (("tasks", self.data, new.data), ("earlier tasks", self.after, new.after)):
            if before != now:
                old, asked = (json.dumps([task for task, _ in pairs]) for pairs in (before, now))
                found.append(f"{name} {old} (now {asked})" if old != asked else "other data")
        return ", ".join(dict.fromkeys(found))


def stopped_card(run_folder: Path, task: str, redo: bool) -> Card | None:
    path = checkpoint_path(run_folder, task)
    with suppress(UserError) if redo else nullcontext():  # to redo a task is the cure for its file
        return Begun.read(read_checkpoint(path)[1]).card if path.exists() else None
    return None


class Checkpoint:
    def __init__(self, run_folder: Path, begun: Begun, redo: bool, private: bool) -> None:
        self.task = begun.card.task
        self.path = checkpoint_path(run_folder, self.task)
        self.begun = begun
        self.redo = redo
        self.private = private
        self.curve = Curve(curve_path(run_folder, self.task))
        self.seconds = 0.0  # spent on training, in this process and in those before it
        self.resumed_seconds = 0.0  # in those before it
        self.n_fits = 0  # a method may call fit() several times for one task
        self.n_steps = 0  # in all of those
        self.last_step = torch.tensor(torch.nan), 0  # its loss, and the tokens that it computed
        self.resumable = self.path.exists() and self.fits()

    def fits(self) -> bool:
        """Whether the saved training is the one asked for. Any other is given up only for `redo`."""
        try:
            stored = read_checkpoint(self.path)[1]
            if changed := Begun.read(stored).differences(self.begun):
                raise self.refusal(changed)
        except UserError:
            if not self.redo:
                raise
            return False
        if stored.get("is_outdated"):
            say(f"{self.task}: starting again, since it was begun by an older rule for its steps' examples")
            return False
        return not self.redo or stored["redo"]  # --redo starts again, and resumes only what it started itself

    def refusal(self, changed: str) -> UserError:
        return UserError(
            f"{self.path} holds unfinished training with {changed}. Go back to that to finish it, "
            f"or add --redo {self.task} to start again."
        )

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Put back the saved weights and optimiser, if there are any. Returns the number of steps done."""
        if not self.resumable:
            return 0
        tensors, stored = read_checkpoint(self.path)
        if stored["fit"] != self.n_fits:  # the calls before the one that was stopped are simply repeated
            return 0
        buffers = {name.removeprefix(BUFFER): tensors.pop(name) for name in list(tensors) if name.startswith(BUFFER)}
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
        for name, buffer in list(model.named_buffers()):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffers.get(name, buffer).to(buffer.device))
        self.resumed_seconds = stored["seconds"] - self.seconds
        self.seconds = stored["seconds"]
        self.curve.rows = stored["curve"]  # so that a kill leaves no gap
        say(f"{self.task}: resuming after step {stored['step']}")
        self.note_code(stored["card"].get("code") or "unknown")
        return stored["step"]

    def note_code(self, began_with: str) -> None:
        """Weights that two versions of the code have trained are the result of neither."""
        codes, card = began_with.split("+"), self.begun.card
        if codes[-1] != card.code:
            codes.append(str(card.code))
            warn(f"{self.task} was begun by other code. It goes on, but report.py will pool it with neither version")
        self.begun = self.begun._replace(card=replace(card, code="+".join(codes)))

    def steps(self, model: nn.Module, optimizer: torch.optim.Optimizer, n_steps: int) -> Iterator[int]:
        """range(n_steps), but from where the last process stopped. Saves now and then, and before a signal acts."""
        self.n_fits += 1
        self.n_steps += n_steps
        first = self.resume(model, optimizer)
        progress = Progress("  step", n_steps, "tokens")
        saved = time.monotonic()
        started = saved - self.seconds
        with deferred_stop() as stopping:
            for step in range(first, n_steps):
                yield step
                loss, n_tokens = self.last_step
                progress.update(step + 1, n_tokens, loss)
                self.curve.add(step + 1, n_steps, optimizer.param_groups[0]["lr"], loss)
                self.seconds = time.monotonic() - started
                if stopping or time.monotonic() - saved >= EVERY_SECONDS:
                    self.save(model, optimizer, step + 1)
                    saved = time.monotonic()
                    if stopping:
                        break
        self.show_curve()

    def show_curve(self) -> None:
        if not self.redo:  # or the file is that of the weights which are still in use
            self.curve.save()

    def note(self, loss: Tensor, n_tokens: int) -> None:
        self.last_step = loss, n_tokens

    def save(self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
        tensors = {
            f"{index}.{part}": tensor
            for index, weight in enumerate(weights(optimizer))
            for part, tensor in {"weight": weight, **optimizer.state.get(weight, {})}.items()
        }
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):  # on a GPU, fit() looks only now and then
            raise Diverged(f"Training diverged: by step {step} it has no finite loss.")
        self.show_curve()
        what = self.begun._asdict() | {"card": self.begun.card.stored(), "fit": self.n_fits}
        progress = {"step": step, "seconds": self.seconds, "redo": self.redo, "curve": self.curve.numbers()}
        tensors |= {BUFFER + name: buffer for name, buffer in model.named_buffers()}
        stored = with_checksum(tensor_digest(tensors), what | progress)
        save_tensors(self.path, "checkpoint", tensors, stored, self.private)
