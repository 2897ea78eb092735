"""A run's model, and the machine that it runs on."""

import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from app.run.card import BACKBONES, short
from app.run.folder import Run
from app.run.weights import ModelFile
from gpt2 import load_gpt2
from plumbing.errors import UserError
from plumbing.hub import is_folder
from plumbing.tensors import tensor_digest
from plumbing.workers import n_workers
from speed import has_bfloat16, tune


def model_place(run: Run, flag: str | None = None) -> str:
    """Where the backbone is: where --model says, or else where this run last found it."""
    if flag:
        return str(Path(flag).expanduser().resolve()) if is_folder(flag) else flag
    known = (BACKBONES.get(short(card.backbone_sha256)) for card in run.cards.values())
    return run.model_place or next(filter(None, known), "gpt2")


class Backbone:
    def __init__(self, run: Run, model_flag: str | None, device: torch.device) -> None:
        """If the method trains the model itself, that ends up with the run's own weights."""
        self.run = run
        run.model_place = place = model_place(run, model_flag)
        self.model = tune(load_gpt2(place, device))
        self.digest = tensor_digest(self.model.state_dict())
        given = f"the model with digest {short(self.digest)}" if is_folder(place) else place  # a card has no path
        self.name = BACKBONES.get(short(self.digest), given)
        for task, card in list(run.cards.items()):
            if card.backbone_sha256 != self.digest and task in run.redo:  # which is the cure for its file
                del run.cards[task]
                run.enter({})
            elif card.backbone_sha256 != self.digest:
                ours = self.name if self.name != card.backbone else "the weights that now have that name"
                raise UserError(
                    f"{run.weights.path(task)} was made with {card.backbone}, not with {ours}. "
                    "A run has one backbone: give that one to --model, or use another run folder."
                )
        if isinstance(run.weights, ModelFile):
            run.weights.hand_weights_to(self.model, run.method)


@dataclass(frozen=True)
class Hardware:
    device: str
    name: str
    workers: int
    threads: int
    precision: str = "float32"
    torch: str = ""

    def __str__(self) -> str:
        threads = f", {self.threads} threads" * (self.device == "cpu")
        workers = f", with {self.workers} workers" * (self.workers > 1)
        return f"{self.device} ({self.name}{threads}) in {self.precision}{workers}"


def hardware(device: torch.device) -> Hardware:
    name = platform.processor() or platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        lines = cpuinfo.read_text(encoding="utf-8").splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    precision = "bfloat16" if has_bfloat16(device) else "float32"
    return Hardware(device.type, name, n_workers(), torch.get_num_threads(), precision, str(torch.__version__))
