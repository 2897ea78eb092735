"""A run that trains the whole model: LAMOL or one of its bounds. One file holds the weights and all metadata."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from plumbing.adapter_run import AdapterRun
from plumbing.checkpoint import Checkpoint
from plumbing.files import BadFile, read_json_lines, with_advice, write_json_lines
from plumbing.formats import Row
from plumbing.moved import forward_members
from plumbing.process import UserError
from plumbing.run import Run
from plumbing.stored import Metadata, checksum, load_tensors, save_tensors

MODEL_FILE = "model.safetensors"
REPLAY_KEYS = ("task", "prompt", "answer")


def read_model(folder: Path) -> tuple[dict[str, Tensor], Metadata]:
    with with_advice("Restore it from a copy, or use another run folder."):
        return load_tensors(folder / MODEL_FILE, "model")


def existing_run(folder: Path, data_dir: str | None) -> Run:
    if (folder / MODEL_FILE).exists():
        return ModelRun(folder, data_dir, read_model(folder)[1]["method"])
    return AdapterRun(folder, data_dir)


class ModelRun(Run):
    def __init__(self, folder: Path, data_dir: str | None, method: str) -> None:
        super().__init__(folder, data_dir, method)
        self.memory.setdefault("replay_seconds", {})  # by task; kept in run.json, since a stage may be resumed

    @cached_property
    def stored_metadata(self) -> dict[str, Metadata]:
        if not (self.folder / MODEL_FILE).exists():
            return {}
        stored = read_model(self.folder)[1]
        if stored["method"] != self.method:
            raise UserError(f"{self.folder} is a run of the method {stored['method']}. Name another folder.")
        return {each["task"]: each for each in stored["cards"]}

    def learnt(self) -> list[str]:
        return list(self.stored_metadata)

    def weights_path(self, task: str) -> Path:
        return self.folder / MODEL_FILE

    def read_metadata(self, task: str) -> Metadata:
        return self.stored_metadata[task]

    def how_to_retrain(self, task: str) -> str:
        return "give --out another folder"

    def unfinished(self, tasks: Sequence[str], redo: Sequence[str]) -> list[str]:
        new, way_out = [task for task in tasks if task not in self.learnt()], "Give --out another folder."
        if finished := [task for task in redo if task not in new]:
            raise UserError(f"{self.folder} has one model for all tasks, so it cannot redo {finished[0]}. {way_out}")
        if self.method == "multitask" and new and self.learnt():
            raise UserError(f"{self.folder} has learnt its tasks all at once, so it cannot add {new[0]}. {way_out}")
        return new

    def route_statistics(self) -> dict[str, dict[str, Tensor]]:
        raise UserError(f"{self.folder} has one model for all tasks, so it has no router. Use --route alone.")

    def reconcile(self, redo: Sequence[str]) -> None:
        vars(self).pop("stored_metadata", None)  # they were read before the folder was ours
        super().reconcile(redo=())

    def forget(self, task: str) -> None:
        """Other weights put an end to every earlier score."""
        for earlier in self.tasks:
            self.results.drop_score(earlier)
            self.drop_predictions(earlier)
        super().forget(task)

    def restore(self, model: nn.Module) -> None:
        if self.learnt():
            model.load_state_dict(read_model(self.folder)[0])

    def stage_checkpoint(self, cards: list[Metadata], redo: Sequence[str]) -> Checkpoint:
        """It fits only the same tasks, trained from the same earlier weights."""
        first = cards[0]
        place = {"tasks": [each["task"] for each in cards], "earlier tasks": list(self.tasks)}
        inputs = [each["trained_on"] for each in cards] + [each["sha256"] for each in self.metadata.values()]
        metadata = first | {"settings": first["settings"] | place, "trained_on": inputs}
        return self.checkpoint(metadata, first["task"] in redo)

    def save_model(self, model: nn.Module, cards: list[Metadata], checkpoint: Checkpoint) -> None:
        cards = [each | {"sha256": checksum(model.state_dict(), each)} for each in cards]
        stored: Metadata = {"method": self.method, "cards": [*self.stored_metadata.values(), *cards]}
        save_tensors(self.folder / MODEL_FILE, "model", model.state_dict(), stored)
        self.stored_metadata = {each["task"]: each for each in stored["cards"]}
        seconds = self.memory["replay_seconds"].pop(cards[0]["task"], 0.0)
        self.finish(cards, checkpoint, replay_seconds=seconds if "replay" in cards[0] else 0.0)

    def replay_path(self, checkpoint: Checkpoint) -> Path:
        return self.folder / "replay" / f"{checkpoint.metadata['task']}.jsonl"

    def has_replay(self, checkpoint: Checkpoint) -> bool:
        """Only a checkpoint can vouch that the file was made for these settings and weights."""
        return checkpoint.resumable and self.replay_path(checkpoint).exists()

    def save_replay(self, checkpoint: Checkpoint, rows: Iterator[Row]) -> None:
        if not checkpoint.resumable:  # one that --redo gave up must never be resumed with these examples
            checkpoint.path.unlink(missing_ok=True)
        started = time.monotonic()
        write_json_lines(self.replay_path(checkpoint), rows)
        self.memory["replay_seconds"][checkpoint.metadata["task"]] = round(time.monotonic() - started, 1)
        self.save_memory()

    def load_replay(self, checkpoint: Checkpoint) -> list[Row]:
        path = self.replay_path(checkpoint)
        with with_advice("Delete it, and it will be made anew."):
            rows = read_json_lines(path)
            for number, row in enumerate(rows, start=1):
                if not isinstance(row, dict) or not all(isinstance(row.get(key), str) for key in REPLAY_KEYS):
                    raise BadFile(f"{path}, example {number}: expected text under {', '.join(REPLAY_KEYS)}")
        return rows


forward_members(ModelRun)


def count_replay(task: str, rows: list[Row], wanted: int) -> dict[str, Any]:
    """Print how many examples are replayed of each earlier task, and return the same for the task's metadata."""
    by_task = dict(sorted(Counter(row["task"] for row in rows).items()))
    counts = "".join(f", {count} {name}" for name, count in by_task.items())
    print(f"{task}: replaying {len(rows)} of {wanted} examples{counts}")
    return {"wanted": wanted, "kept": len(rows), "by_task": by_task}
