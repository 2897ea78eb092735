"""The run folder (docs/runs.md), as far as it is the same for every method."""

import json
import os
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from plumbing.checkpoint import Checkpoint
from plumbing.corpora import CORPORA, SAMPLE_FOLDER, Source, download_folder
from plumbing.devices import hardware
from plumbing.files import BadFile, cure, locked, read_json_lines, tensor_digest, write_json, write_json_lines
from plumbing.formats import Row
from plumbing.own_tasks import OwnSource
from plumbing.pretrained import is_folder
from plumbing.process import UserError, release_freed_memory, say
from plumbing.results import Results
from plumbing.stored import Card, differences, read_record

AnySource = Source | OwnSource
KNOWN_BACKBONES = {
    "2d363cd98ff766563a961a0ae55fdd9d78ae93ca4a53cefd1cb4b6c6370cc9c0": "gpt2",
    "9fe2bdf96b1b0d6fed95c232e33ece67e0629476b3dd3eff68b42d5c6cf490de": "distilgpt2",
}


def backbone_name(digest: str) -> str:
    """A name that depends on the weights alone, not on where they were read from."""
    return KNOWN_BACKBONES.get(digest, f"the model with digest {digest[:12]}")


def own_sources(path: Path, places: dict[str, Any]) -> dict[str, OwnSource]:
    """run.json has a folder for a built-in task, and files and columns for a user's own."""

    def holds_texts(table: Any) -> bool:
        return isinstance(table, dict) and all(isinstance(text, str) for text in table.values())

    for task, place in places.items():
        own = isinstance(place, dict) and place.keys() == {"files", "columns"} and all(map(holds_texts, place.values()))
        if not (isinstance(place, str) or (own and "train" in place["files"])):
            raise UserError(f"{path} does not say where the data of {task} is. Mend that entry, or remove it.")
    return {task: OwnSource(**place) for task, place in places.items() if isinstance(place, dict)}


class Run(ABC):
    """The files of weights are the truth about what a run knows, and the rest follows from them.

    Making one only reads. Everything that writes belongs inside `with run.open(...)`.
    """

    def __init__(self, folder: Path, data_dir: str | None, method: str) -> None:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. A run needs a folder: name another.")
        self.folder, self.data_dir = folder, data_dir or os.environ.get("LIFELONG_DATA")
        self.method = method
        self.memory = read_record(folder / "run.json", method, {"model": "", "data": {}, "command": "", "trained": []})
        self.own = own_sources(folder / "run.json", self.memory["data"])
        self.cards: dict[str, Card] = {}
        self.remarks: dict[str, str] = {}  # by task, what else a reader of its score has to know

    @abstractmethod
    def learnt(self) -> list[str]:
        """The tasks that the folder has weights for."""

    @abstractmethod
    def weights_path(self, task: str) -> Path: ...

    @abstractmethod
    def read_card(self, task: str) -> Card: ...

    @abstractmethod
    def how_to_retrain(self, task: str) -> str: ...

    @abstractmethod
    def unfinished(self, tasks: Sequence[str], redo: Sequence[str]) -> list[str]: ...

    @abstractmethod
    def restore(self, model: nn.Module) -> None:
        """Turn the stock backbone into the model that all the run's tasks share."""

    @abstractmethod
    def route_statistics(self) -> dict[str, dict[str, Tensor]]: ...

    def model_place(self, flag: str | None) -> str:
        """Where the backbone is: where --model says, or else where this run last found it."""
        if flag:
            self.memory["model"] = str(Path(flag).expanduser().resolve()) if is_folder(flag) else flag
        elif not self.memory["model"]:
            names = [self.read_card(task)["backbone"] for task in self.learnt()[:1]]
            self.memory["model"] = names[0] if names and names[0] in KNOWN_BACKBONES.values() else "gpt2"
        return self.memory["model"]

    def source(self, task: str, sample: bool, may_download: bool = True) -> AnySource:
        """Where a task's data is: where the user says, or else where this run last found it."""
        if task in self.own:
            return self.own[task]
        if sample:
            return Source(SAMPLE_FOLDER, may_download=False)
        remembered = self.memory["data"].get(task)
        usual = remembered if remembered and Path(remembered).is_dir() else download_folder()
        folder = Path(self.data_dir or usual).expanduser().resolve()
        if (folder / task).is_dir() or not remembered:
            self.memory["data"][task] = str(folder)
        return Source(folder, may_download)

    def is_own(self, task: str) -> bool:
        return task not in CORPORA

    def overrides(self, task: str, flags: Namespace) -> dict[str, Any]:
        """The flags that are for users' own tasks alone."""
        return {name: getattr(flags, name) for name in ("labels", "metric", "answer_tokens") if self.is_own(task)}

    def read(self, model: nn.Module) -> None:
        """All that answering needs. Unlike open(), it writes nothing, so it works while another command trains."""
        self.backbone = tensor_digest(model.state_dict())
        self.cards = {task: self.check_backbone(task, self.read_card(task)) for task in self.learnt()}
        self.restore(model)

    @contextmanager
    def open(self, model: nn.Module, redo: Sequence[str] = ()) -> Iterator[None]:
        """Take the folder for this process, and restore the model, which has to be the run's stock backbone."""
        self.backbone, self.device = tensor_digest(model.state_dict()), next(model.parameters()).device
        with locked(self.folder):
            self.results = Results(self.folder / "results.json", self.method)
            if self.learnt() and self.results["backbone"] not in ("", backbone_name(self.backbone)):
                raise self.wrong_backbone(self.folder, self.results["backbone"])
            self.results["backbone"] = backbone_name(self.backbone)
            self.take_stock(redo)
            self.restore(model)
            self.save_memory()
            yield
            self.memory |= {"command": "", "trained": []}  # the command has ended, so there is nothing to resume
            self.save_memory()

    def take_stock(self, redo: Sequence[str]) -> None:
        """Bring the results into line with the weights that are there."""
        for task in self.learnt():
            try:
                self.cards[task] = self.check_backbone(task, self.read_card(task))
            except UserError:
                if task not in redo:  # to redo a task is the cure for its file
                    raise
        for task in list(self.tasks):
            if task not in self.cards:
                say(f"{task}: its weights are gone, so the run no longer knows it")
                self.forget(task)
        for task, card in self.cards.items():
            if self.results["sha256"].get(task) != card["sha256"]:
                say(f"{task}: found weights that have no results yet")
                self.enter(task)
                spent = self.checkpoint_path(task)  # left by a process that was killed just after it saved them
                if spent.exists() and spent.stat().st_mtime <= self.weights_path(task).stat().st_mtime:
                    spent.unlink()
        self.results.save()

    def check_backbone(self, task: str, card: Card) -> Card:
        if card["backbone_sha256"] != self.backbone:
            raise self.wrong_backbone(self.weights_path(task), card["backbone"])
        return card

    def wrong_backbone(self, path: Path, theirs: str) -> UserError:
        return UserError(
            f"{path} was made with {theirs}, not with {backbone_name(self.backbone)}. "
            "A run has one backbone: give that one to --model, or use another run folder."
        )

    @property
    def tasks(self) -> list[str]:
        return self.results["tasks"]

    def require(self, *tasks: str) -> None:
        if not (known := self.learnt()):
            raise UserError(f"{self.folder} holds no finished task. Name a folder that train.py or lamol.py has made.")
        for task in tasks:
            if task not in known:
                raise UserError(f"{self.folder} has not learnt {task!r}. Its tasks are {', '.join(known)}.")

    def card(
        self, task: str, flags: Namespace, recipe: dict[str, Any], trained_on: dict[str, Any], code: str = ""
    ) -> Card:
        """All that decides what a task's training gives, as it will read back from a file."""
        sample = flags.sample and not self.is_own(task)
        settings = {"recipe": flags.recipe, "sample": sample, "limit": flags.limit, "seed": flags.seed}
        settings |= recipe | self.overrides(task, flags)
        backbone = {"backbone": backbone_name(self.backbone), "backbone_sha256": self.backbone}
        return json.loads(
            json.dumps({"task": task, "settings": settings, "trained_on": trained_on, "code": code} | backbone)
        )

    def checkpoint_path(self, task: str) -> Path:
        return self.folder / "checkpoints" / f"{task}.safetensors"

    def checkpoint(self, card: Card, redo: bool) -> Checkpoint:
        return Checkpoint(self.checkpoint_path(card["task"]), card, redo)

    def finish(self, cards: list[Card], checkpoint: Checkpoint, **times: float) -> None:
        """Record tasks whose weights have just been saved. Tasks that were trained together share the time."""
        seconds = round(checkpoint.seconds / len(cards), 1)
        checkpoint.path.unlink(missing_ok=True)
        for card in cards:
            task = card["task"]
            self.cards[task] = card
            self.enter(task)
            self.results["times"][task] = {"train_seconds": seconds, **times}
            self.results["hardware"][task] = hardware(self.device)
            self.memory["trained"].append(task)
        self.results.save()
        self.save_memory()
        release_freed_memory()

    def save_memory(self) -> None:
        write_json(self.folder / "run.json", self.memory)

    def enter(self, task: str) -> None:
        self.forget(task)
        self.results.add_task(task, self.cards[task])

    def forget(self, task: str) -> None:
        """Drop all that was measured with a task's former weights."""
        self.results.remove_task(task)
        self.drop_predictions(task)

    def drop_predictions(self, task: str) -> None:
        for path in self.folder.glob("predictions/*.jsonl"):
            if path.stem == task or path.stem.startswith(f"{task}+"):
                path.unlink()

    def skip(self, wanted: Card) -> None:
        task, remark = wanted["task"], ""
        if changed := differences(self.cards[task], wanted):
            self.remarks[task] = f"trained with {changed}. To train it again, {self.how_to_retrain(task)}"
            remark = f". It was {self.remarks[task]}"
        print(f"{task}: already learnt, so skipped{remark}")

    def predictions_path(self, task: str, split: str, top_k: int = 1, *more: str) -> Path:
        marks = [split] * (split != "test") + [f"top{top_k}"] * (top_k > 1) + list(more)
        return self.folder / "predictions" / f"{'+'.join([task, *marks])}.jsonl"

    def save_predictions(
        self, task: str, split: str, top_k: int, examples: Iterable[Row], texts: list[str], routing: Row | None = None
    ) -> None:
        if routing:
            examples = (example | {"task": chosen} for example, chosen in zip(examples, routing["to"], strict=True))
        rows = ({key: value for key, value in example.items() if value is not None} for example in examples)
        lines = (row | {"prediction": text} for row, text in zip(rows, texts, strict=True))
        write_json_lines(self.predictions_path(task, split, top_k, *[routing["mark"]] if routing else []), lines)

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
