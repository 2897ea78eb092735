"""The run folder (docs/runs.md). `adapters/` is the truth about what it knows; the rest follows from that."""

import json
import os
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from plumbing.checkpoint import Checkpoint
from plumbing.corpora import SAMPLE_FOLDER, Source, download_folder
from plumbing.files import BadFile, cure, locked, read_json_lines, text_digest, write_json, write_json_lines
from plumbing.formats import Row
from plumbing.pretrained import is_folder
from plumbing.process import UserError, say
from plumbing.results import Results
from plumbing.stored import Card, differences, load_tensors, read_record, save_tensors

KNOWN_BACKBONES = {
    "2d363cd98ff766563a961a0ae55fdd9d78ae93ca4a53cefd1cb4b6c6370cc9c0": "gpt2",
    "9fe2bdf96b1b0d6fed95c232e33ece67e0629476b3dd3eff68b42d5c6cf490de": "distilgpt2",
}


def backbone_name(digest: str) -> str:
    """A name that depends on the weights alone, not on where they were read from."""
    return KNOWN_BACKBONES.get(digest, f"the model with digest {digest[:12]}")


class Run:
    """Making one only reads. Everything that writes belongs inside `with run.open(...)`."""

    def __init__(self, folder: Path, data_dir: str | None = None) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. A run needs a folder: name another.")
        self.folder, self.data_dir = folder, data_dir or os.environ.get("LIFELONG_DATA")
        self.memory = read_record(folder / "run.json", {"model": "", "data": {}, "command": "", "trained": []})
        self.cards: dict[str, Card] = {}
        self.remarks: dict[str, str] = {}  # by task, what else a reader of its score has to know

    def adapter_path(self, task: str) -> Path:
        return self.folder / "adapters" / f"{task}.safetensors"

    def adapter_names(self) -> list[str]:
        paths = self.folder.glob("adapters/*.safetensors")
        return sorted(path.stem for path in paths if not path.name.startswith("."))

    def model_place(self, flag: str | None) -> str:
        """Where the backbone is: where --model says, or else where this run last found it."""
        if flag:
            self.memory["model"] = str(Path(flag).expanduser().resolve()) if is_folder(flag) else flag
        elif not self.memory["model"]:
            names = [self.read_adapter(task)[1]["backbone"] for task in self.adapter_names()[:1]]
            self.memory["model"] = names[0] if names and names[0] in KNOWN_BACKBONES.values() else "gpt2"
        return self.memory["model"]

    def source(self, task: str, sample: bool, may_download: bool = True) -> Source:
        """Where a task's data is: where the user says, or else where this run last found it."""
        if sample:
            return Source(SAMPLE_FOLDER, may_download=False)
        remembered = self.memory["data"].get(task)
        usual = remembered if remembered and Path(remembered).is_dir() else download_folder()
        folder = Path(self.data_dir or usual).expanduser().resolve()
        if (folder / task).is_dir() or not remembered:
            self.memory["data"][task] = str(folder)
        return Source(folder, may_download)

    def left_to_redo(self, flags: Namespace) -> list[str]:
        """--redo's tasks, less those that this very command trained before it was stopped."""
        if self.memory["command"] != (command := text_digest(repr(flags))):
            self.memory |= {"command": command, "trained": []}
        return [task for task in flags.redo if task not in self.memory["trained"]]

    def unfinished(self, tasks: Sequence[str], redo: Sequence[str]) -> list[str]:
        return [task for task in tasks if task in redo or task not in self.adapter_names()]

    @contextmanager
    def open(self, backbone: str, redo: Sequence[str] = ()) -> Iterator[None]:
        """Take the folder for this process."""
        self.backbone = backbone
        with locked(self.folder):
            self.results = Results(self.folder / "results.json")
            if self.adapter_names() and self.results["backbone"] not in ("", backbone_name(backbone)):
                raise self.wrong_backbone(self.folder, self.results["backbone"])
            self.results["backbone"] = backbone_name(backbone)
            self.take_stock(redo)
            self.save_memory()
            yield
            self.memory |= {"command": "", "trained": []}  # the command has ended, so there is nothing to resume
            self.save_memory()

    def take_stock(self, redo: Sequence[str]) -> None:
        """Bring the results into line with the adapters that are there."""
        for task in self.adapter_names():
            try:
                self.cards[task] = self.load_adapter(task)[1]
            except UserError:
                if task not in redo:  # to redo a task is the cure for its file
                    raise
        for task in list(self.tasks):
            if task not in self.cards:
                say(f"{task}: its adapter is gone, so the run no longer knows it")
                self.forget(task)
        for task, card in self.cards.items():
            if self.results["adapters"].get(task) != card["sha256"]:
                say(f"{task}: found an adapter that has no results yet")
                self.enter(task)
        self.results.save()

    def wrong_backbone(self, path: Path, theirs: str) -> UserError:
        return UserError(
            f"{path} was made with {theirs}, not with {backbone_name(self.backbone)}. "
            "A run has one backbone: give that one to --model, or use another run folder."
        )

    @property
    def tasks(self) -> list[str]:
        return self.results["tasks"]

    def read_adapter(self, task: str) -> tuple[dict[str, Tensor], Card]:
        with cure(f"Restore it from a copy, delete it, or train it again with --redo {task}."):
            return load_tensors(self.adapter_path(task), "adapter")

    def load_adapter(self, task: str) -> tuple[dict[str, Tensor], Card]:
        self.require(task)
        tensors, card = self.read_adapter(task)
        if card["backbone_sha256"] != self.backbone:
            raise self.wrong_backbone(self.adapter_path(task), card["backbone"])
        if self.cards.get(task, card) != card:
            path = self.adapter_path(task)
            raise UserError(f"{path} was replaced while this command ran. Run it again to score the new file.")
        return tensors, card

    def require(self, *tasks: str) -> None:
        if not (known := self.adapter_names()):
            raise UserError(f"{self.folder} holds no adapters. Name a folder in which train.py has finished a task.")
        for task in tasks:
            if task not in known:
                raise UserError(f"{self.folder} has no adapter for {task!r}. Its tasks are {', '.join(known)}.")

    def card(self, task: str, settings: dict[str, Any], trained_on: dict[str, Any], code: str) -> Card:
        """All that decides what a task's training gives, as it will read back from a file."""
        backbone = {"backbone": backbone_name(self.backbone), "backbone_sha256": self.backbone}
        return json.loads(
            json.dumps({"task": task, "settings": settings, "trained_on": trained_on, "code": code} | backbone)
        )

    def checkpoint(self, card: Card, redo: bool) -> Checkpoint:
        return Checkpoint(self.folder / "checkpoints" / f"{card['task']}.safetensors", card, redo)

    def save_adapter(self, tensors: dict[str, Tensor], checkpoint: Checkpoint, hardware: dict[str, Any]) -> None:
        task = checkpoint.card["task"]
        self.cards[task] = save_tensors(self.adapter_path(task), "adapter", tensors, checkpoint.card)
        self.enter(task)
        self.results["times"][task] = {"train_seconds": round(checkpoint.seconds, 1)}
        self.results["hardware"][task] = hardware
        self.results.save()
        self.memory["trained"].append(task)
        self.save_memory()
        checkpoint.path.unlink(missing_ok=True)

    def save_memory(self) -> None:
        write_json(self.folder / "run.json", self.memory)

    def enter(self, task: str) -> None:
        self.forget(task)
        self.results.add_task(task, self.cards[task])

    def forget(self, task: str) -> None:
        """Drop all that was measured with a task's former adapter."""
        self.results.remove_task(task)
        for path in self.folder.glob("predictions/*.jsonl"):
            if path.stem == task or path.stem.startswith(f"{task}+"):
                path.unlink()

    def skip(self, wanted: Card) -> None:
        task, remark = wanted["task"], ""
        if changed := differences(self.cards[task], wanted):
            self.remarks[task] = f"trained with {changed}. To train it again, add --redo {task}"
            remark = f". It was {self.remarks[task]}"
        print(f"{task}: already learnt, so skipped{remark}")

    def predictions_path(self, task: str, split: str, top_k: int = 1) -> Path:
        marks = ([] if split == "test" else [split]) + ([] if top_k == 1 else [f"top{top_k}"])
        return self.folder / "predictions" / f"{'+'.join([task, *marks])}.jsonl"

    def save_predictions(self, task: str, split: str, top_k: int, examples: Iterable[Row], texts: list[str]) -> None:
        rows = ({key: value for key, value in example.items() if value is not None} for example in examples)
        lines = (row | {"prediction": text} for row, text in zip(rows, texts, strict=True))
        write_json_lines(self.predictions_path(task, split, top_k), lines)

    def probe(self, task: str) -> tuple[list[Row], list[str]]:
        """The examples to ask again after later tasks, and their first answers. Empty if none are kept."""
        path = self.predictions_path(task, "probe")
        with cure("Delete it, and it will be made anew."):
            rows = read_json_lines(path) if path.exists() else []
            try:
                examples = [{key: row[key] for key in ("context", "question", "answers")} for row in rows]
                return examples, [row["prediction"] for row in rows]
            except (KeyError, TypeError):
                raise BadFile(f"{path} has a line that is not an example with a prediction") from None
