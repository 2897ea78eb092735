"""run.json: where the model and the data were last found, and how far a stopped command had come."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.store.sealed import FORMAT, REMAKE, Json, read_typed
from app.tasks.own import OwnSource
from plumbing.errors import UserError, with_advice
from plumbing.files import write_json


def is_own_entry(entry: Any) -> bool:
    def holds_texts(table: Any) -> bool:
        return isinstance(table, dict) and all(isinstance(text, str) for text in table.values())

    def is_part(part: Any) -> bool:
        return isinstance(part, list) and list(map(type, part)) == [int, int] and 1 <= part[0] <= part[1]

    has_files = isinstance(entry, dict) and all(holds_texts(entry.get(key)) for key in ("files", "columns"))
    is_known = has_files and entry.keys() <= {"files", "columns", "labels", "part"}
    return is_known and "train" in entry["files"] and is_part(entry.get("part", [1, 1]))


@dataclass
class Places:
    path: Path
    method: str
    model: str = ""
    folders: dict[str, str] = field(default_factory=dict)  # by built-in task
    own: dict[str, OwnSource] = field(default_factory=dict)  # by a user's task
    command: str = ""  # the digest of one that has not ended
    trained: list[str] = field(default_factory=list)  # the tasks that it has finished
    replay_seconds: dict[str, float] = field(default_factory=dict)  # by unfinished task, which may be resumed

    @staticmethod
    def read(path: Path, method: str) -> "Places":
        def parse(stored: Json) -> Places:
            places = Places(path, method, os.fspath(stored["model"]), command=stored["command"])
            places.trained, places.replay_seconds = list(stored["trained"]), dict(stored.get("replay_seconds", {}))
            for task, entry in stored["data"].items():
                if isinstance(entry, str):
                    places.folders[task] = entry
                elif is_own_entry(entry):
                    places.own[task] = OwnSource(**entry)
                else:
                    raise UserError(f"{path} does not say where the data of {task} is. Mend that entry, or remove it.")
            return places

        with with_advice(REMAKE):
            return read_typed(path, method, parse) if path.exists() else Places(path, method)

    def save(self) -> None:
        data: Json = dict(self.folders)
        for task, source in self.own.items():
            optional = {key: value for key, value in {"labels": source.labels, "part": source.part}.items() if value}
            data[task] = {"files": source.files, "columns": source.columns} | optional
        progress: Json = {"command": self.command, "trained": self.trained, "replay_seconds": self.replay_seconds}
        write_json(self.path, {"format": FORMAT, "method": self.method, "model": self.model, "data": data} | progress)
