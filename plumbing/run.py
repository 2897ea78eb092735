"""The run folder (docs/runs.md), as far as it is the same for every method."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor, nn

from plumbing.checkpoint import Checkpoint
from plumbing.corpora import CORPORA, SAMPLE_FOLDER, Source, download_folder
from plumbing.devices import hardware
from plumbing.files import BadFile, read_json_lines, tensor_digest, with_advice, write_json, write_json_lines, writing
from plumbing.formats import Row
from plumbing.moved import forward_members
from plumbing.own_tasks import OwnSource
from plumbing.pretrained import is_folder
from plumbing.process import UserError, release_freed_memory, say
from plumbing.products import forget_transposes
from plumbing.results import Results
from plumbing.stored import Metadata, differences, read_record

AnySource = Source | OwnSource
KNOWN_BACKBONES = {
    "2d363cd98ff766563a961a0ae55fdd9d78ae93ca4a53cefd1cb4b6c6370cc9c0": "gpt2",
    "9fe2bdf96b1b0d6fed95c232e33ece67e0629476b3dd3eff68b42d5c6cf490de": "distilgpt2",
}


def backbone_name(digest: str) -> str:
    """A name that depends on the weights alone, not on where they were read from."""
    return KNOWN_BACKBONES.get(digest, f"the model with digest {digest[:12]}")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder. The system lets go when the process ends, however it ends."""
    try:
        with writing(folder / ".lock"):
            held = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise UserError(f"Another command is using {folder}. Wait for it, or name another folder.") from None
    with held:
        for pattern in (".*.*.partial", "*/.*.*.partial"):  # left by a process that was killed as it wrote
            for leftover in folder.glob(pattern):
                leftover.unlink()
        yield


def own_sources(path: Path, places: dict[str, Any]) -> dict[str, OwnSource]:
    """run.json has a folder for a built-in task, and files and columns for a user's own."""

    def holds_texts(table: Any) -> bool:
        return isinstance(table, dict) and all(isinstance(text, str) for text in table.values())

    def is_part(part: Any) -> bool:
        return isinstance(part, list) and list(map(type, part)) == [int, int] and 1 <= part[0] <= part[1]

    for task, place in places.items():
        own = isinstance(place, dict) and all(holds_texts(place.get(key)) for key in ("files", "columns"))
        own = own and place.keys() <= {"files", "columns", "labels", "part"} and is_part(place.get("part", [1, 1]))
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
        self.metadata: dict[str, Metadata] = {}  # by task
        self.remarks: dict[str, str] = {}  # by task, what else a reader of its score has to know

    @abstractmethod
    def learnt(self) -> list[str]:
        """The tasks that the folder has weights for."""

    @abstractmethod
    def weights_path(self, task: str) -> Path: ...

    @abstractmethod
    def read_metadata(self, task: str) -> Metadata: ...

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
            names = [self.read_metadata(task)["backbone"] for task in self.learnt()[:1]]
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

    def read(self, model: nn.Module) -> None:
        """All that answering needs. Unlike open(), it writes nothing, so it works while another command trains."""
        self.backbone = tensor_digest(model.state_dict())
        self.metadata = {task: self.check_backbone(task, self.read_metadata(task)) for task in self.learnt()}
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
            self.reconcile(redo)
            self.restore(model)
            self.save_memory()
            yield
            self.memory |= {"command": "", "trained": []}  # the command has ended, so there is nothing to resume
            self.save_memory()

    def reconcile(self, redo: Sequence[str]) -> None:
        """Bring the results into line with the weights that are there."""
        for task in self.learnt():
            try:
                self.metadata[task] = self.check_backbone(task, self.read_metadata(task))
            except UserError:
                if task not in redo:  # to redo a task is the cure for its file
                    raise
        for task in list(self.tasks):
            if task not in self.metadata:
                say(f"{task}: its weights are gone, so the run no longer knows it")
                self.forget(task)
        for task, metadata in self.metadata.items():
            if self.results["sha256"].get(task) != metadata["sha256"]:
                say(f"{task}: found weights that have no results yet")
                self.enter(task)
                spent = self.checkpoint_path(task)  # left by a process that was killed just after it saved them
                if spent.exists() and spent.stat().st_mtime <= self.weights_path(task).stat().st_mtime:
                    spent.unlink()
        self.results.save()

    def check_backbone(self, task: str, card: Metadata) -> Metadata:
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

    def checkpoint_path(self, task: str) -> Path:
        return self.folder / "checkpoints" / f"{task}.safetensors"

    def checkpoint(self, card: Metadata, redo: bool) -> Checkpoint:
        return Checkpoint(self.checkpoint_path(card["task"]), card, redo)

    def finish(self, cards: list[Metadata], checkpoint: Checkpoint, **times: float) -> None:
        """Record tasks whose weights have just been saved. Tasks that were trained together share the time."""
        seconds = round(checkpoint.seconds / len(cards), 1)
        checkpoint.path.unlink(missing_ok=True)
        for metadata in cards:
            task = metadata["task"]
            self.metadata[task] = metadata
            self.enter(task)
            self.results["times"][task] = {"train_seconds": seconds, **times}
            self.results["hardware"][task] = hardware(self.device)
            self.memory["trained"].append(task)
        self.results.save()
        self.save_memory()
        forget_transposes()
        release_freed_memory()

    def save_memory(self) -> None:
        write_json(self.folder / "run.json", self.memory)

    def enter(self, task: str) -> None:
        self.forget(task)
        self.results.add_task(task, self.metadata[task])

    def forget(self, task: str) -> None:
        """Drop all that was measured with a task's former weights."""
        self.results.remove_task(task)
        self.drop_predictions(task)

    def drop_predictions(self, task: str) -> None:
        for path in self.folder.glob("predictions/*.jsonl"):
            if path.stem == task or path.stem.startswith(f"{task}+"):
                path.unlink()

    def skip(self, wanted: Metadata) -> None:
        task, remark = wanted["task"], ""
        if changed := differences(self.metadata[task], wanted):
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
        with with_advice("Delete it, and it will be made anew."):
            rows = read_json_lines(path) if path.exists() else []
            try:
                examples = [{key: row[key] for key in ("context", "question", "answers")} for row in rows]
                return examples, [row["prediction"] for row in rows]
            except (KeyError, TypeError):
                raise BadFile(f"{path} has a line that is not an example with a prediction") from None


forward_members(Run)
