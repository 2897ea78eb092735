"""run.json: where the model and the data were last found, and how far a stopped command had come."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from app.store.file_format import FORMAT, REMAKE, Json, build, read_typed, without_none
from app.tasks.columns import Columns
from app.tasks.names import Files
from plumbing.errors import UserError, with_advice
from plumbing.files import write_json


@dataclass(frozen=True)
class TaskFiles:
    """Where a user's task has its rows."""

    files: Files
    columns: Columns
    part: tuple[int, int] | None = None


def is_task_files(entry: Any) -> bool:
    def holds_texts(table: Any) -> bool:
        return isinstance(table, dict) and all(isinstance(text, str) for text in table.values())

    def is_part(part: Any) -> bool:
        return isinstance(part, list) and list(map(type, part)) == [int, int] and 1 <= part[0] <= part[1]

    has_files = isinstance(entry, dict) and all(holds_texts(entry.get(key)) for key in ("files", "columns"))
    return has_files and "train" in entry["files"] and is_part(entry.get("part", [1, 1]))


def followed(place: str, was_in: str, is_in: str) -> str:
    """A run that was copied or moved along with its data goes on with that copy."""
    with suppress(ValueError):  # on Windows, from one drive to another
        if os.path.exists(along := os.path.normpath(os.path.join(is_in, os.path.relpath(place, was_in)))):
            return along
    return place


@dataclass
class Manifest:
    path: Path
    method: str
    model: str = ""
    folders: dict[str, str] = field(default_factory=dict)  # by built-in task
    own: dict[str, TaskFiles] = field(default_factory=dict)  # by a user's task: the files that its weights go with
    pending: dict[str, TaskFiles] = field(default_factory=dict)  # and those of a training that has not ended
    command: str = ""  # the digest of one that has not ended
    trained: list[str] = field(default_factory=list)  # the tasks that it has finished
    replay_seconds: dict[str, float] = field(default_factory=dict)  # by unfinished task, which may be resumed

    @staticmethod
    def read(path: Path, method: str) -> "Manifest":
        def parse(stored: Json) -> Manifest:
            def found(place: str) -> str:
                return followed(place, stored["folder"], os.path.abspath(path.parent)) if "folder" in stored else place

            def own_place(task: str, entry: Any) -> TaskFiles:
                if not is_task_files(entry):
                    raise UserError(f"{path} does not say where the data of {task} is. Mend that entry, or remove it.")
                return build(
                    TaskFiles, entry | {"files": {split: found(file) for split, file in entry["files"].items()}}
                )

            data = stored["data"]
            return Manifest(
                path,
                method,
                os.fspath(stored["model"]),
                {task: found(entry) for task, entry in data.items() if isinstance(entry, str)},
                {task: own_place(task, entry) for task, entry in data.items() if not isinstance(entry, str)},
                {task: own_place(task, entry) for task, entry in stored.get("pending", {}).items()},
                stored["command"],
                list(stored["trained"]),
                dict(stored.get("replay_seconds", {})),
            )

        with with_advice(REMAKE):
            return read_typed(path, method, parse) if path.exists() else Manifest(path, method)

    def settle(self, task: str) -> None:
        """Its new weights are stored, so their files are now the task's."""
        if task in self.pending:
            self.own[task] = self.pending.pop(task)

    def save(self) -> None:
        own, pending = ({t: without_none(asdict(p)) for t, p in places.items()} for places in (self.own, self.pending))
        where: Json = {"folder": os.path.abspath(self.path.parent), "model": self.model, "data": self.folders | own}
        progress: Json = {"command": self.command, "trained": self.trained, "replay_seconds": self.replay_seconds}
        write_json(self.path, {"format": FORMAT, "method": self.method} | where | {"pending": pending} | progress)
