"""run.json: where the model and the data were last found, and how far a stopped command had come."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from app.store.file_format import REMAKE, Json, build, format_of, read_typed, without_none
from app.tasks.columns import Columns
from app.tasks.names import Files
from plumbing.errors import UserError, with_advice
from plumbing.files import read_json, write_json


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
    storing: dict[str, str] = field(default_factory=dict)  # by task, the digest of weights that it is about to write
    replay_seconds: dict[str, float] = field(default_factory=dict)  # by unfinished task, which may be resumed
    was_in: str | None = None  # the folder that the run was in, when these paths were written

    @staticmethod
    def read(path: Path, method: str | None) -> "Manifest":
        def parse(stored: Json) -> Manifest:
            def own_place(task: str, entry: Any) -> TaskFiles:
                if not is_task_files(entry):
                    raise UserError(f"{path} does not say where the data of {task} is. Mend that entry, or remove it.")
                return build(TaskFiles, entry)

            data = stored["data"]
            return Manifest(
                path,
                stored["method"],
                os.fspath(stored["model"]),
                {task: entry for task, entry in data.items() if isinstance(entry, str)},
                {task: own_place(task, entry) for task, entry in data.items() if not isinstance(entry, str)},
                {task: own_place(task, entry) for task, entry in stored.get("pending", {}).items()},
                stored["command"],
                list(stored["trained"]),
                dict(stored.get("storing", {})),
                dict(stored.get("replay_seconds", {})),
                os.fspath(stored["folder"]) if "folder" in stored else None,
            )

        with with_advice(REMAKE):
            return (
                read_typed(path, read_json(path), method, parse)
                if path.exists()
                else Manifest(path, method or "adapters")
            )

    def beside_the_run(self, place: str) -> str:
        """If the run was copied or moved: whatever now lies in the same place, seen from it. It may be anything."""
        with suppress(ValueError):  # on Windows, from one drive to another
            seen = os.path.relpath(place, self.was_in or self.path.parent)
            if os.path.exists(along := os.path.abspath(self.path.parent / seen)):
                return along
        return place

    def settle(self, task: str) -> None:
        """Its new weights are stored, so this command has trained it, and their files are now the task's."""
        del self.storing[task]
        self.trained.append(task)
        if task in self.pending:
            self.own[task] = self.pending.pop(task)

    def save(self) -> None:
        own, pending = ({t: without_none(asdict(p)) for t, p in places.items()} for places in (self.own, self.pending))
        where: Json = {"folder": os.path.abspath(self.path.parent), "model": self.model, "data": self.folders | own}
        progress: Json = {"command": self.command, "trained": self.trained, "replay_seconds": self.replay_seconds}
        progress["storing"] = self.storing
        what: Json = {"format": format_of(self.method), "method": self.method}
        write_json(self.path, what | where | {"pending": pending} | progress)
