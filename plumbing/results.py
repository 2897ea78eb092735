"""results.json: what has been measured, when in the stream, and how."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plumbing.files import BadFile, read_json, with_advice, write_json
from plumbing.process import UserError
from plumbing.stored import Metadata, check_format, read_record

MEASURED, CARRIED_OVER = "measured", "carried over"
PER_TASK = ("scores", "intervals", "scoring", "settings", "trained_on", "replay", "sha256", "times", "hardware")
Score = dict[str, Any]  # one task's entries for scores, intervals and scoring, and the seconds that it took


def no_routed() -> dict[str, Any]:
    return {"scores": {}, "intervals": {}, "scoring": {}, "stages": []}


class Results(dict[str, Any]):
    def __init__(self, path: Path, method: str) -> None:
        empty: dict[str, Any] = {"backbone": "", "tasks": [], "scores": {}, "stages": []}
        super().__init__(read_record(path, method, empty | {key: {} for key in PER_TASK}))
        self.path = path
        if not all(
            isinstance(self.routed, dict) and isinstance(self.routed.get(k), type(v)) for k, v in no_routed().items()
        ):
            raise UserError(f"{path} has no valid 'routed'. Remove that entry, and evaluate.py --route makes it anew.")
        self.measured_now: set[str] = set()  # by this process
        self.postponed: int | None = None  # the saves that written_once() has held back

    @property
    def routed(self) -> dict[str, Any]:
        """The scores with no task named, laid out as those with one."""
        return self.get("routed", no_routed())

    def add_routed(self, task: str, score: Score) -> None:
        routed, last = self.setdefault("routed", no_routed()), self["tasks"][-1]
        for key in ("scores", "intervals", "scoring"):
            routed[key][task] = score[key]
        if routed["scores"].keys() == set(self["tasks"]):
            earlier = [stage for stage in routed["stages"] if stage["after"] != last]
            ways = {task: {key: how[key] for key in ("split", "top_k")} for task, how in routed["scoring"].items()}
            routed["stages"] = [*earlier, {"after": last, "scores": dict(routed["scores"]), "scoring": ways}]
        self.save()

    def save(self) -> None:
        if self.postponed is None:
            write_json(self.path, self)
        else:
            self.postponed += 1

    @contextmanager
    def written_once(self) -> Iterator[None]:
        """The file grows with the square of the tasks, so a stage cannot afford to write it for each of them."""
        self.postponed = 0
        try:
            yield
        finally:
            has_changed, self.postponed = self.postponed, None
            if has_changed:
                self.save()

    def add_task(self, task: str, card: Metadata) -> None:
        self["tasks"].append(task)
        self["settings"][task], self["trained_on"][task] = card["settings"], card["trained_on"]
        self["sha256"][task], self["times"][task] = card["sha256"], {}
        if "replay" in card:
            self["replay"][task] = card["replay"]
        if "design" in card:
            self.setdefault("design", {})[task] = card["design"]

    def remove_task(self, task: str) -> None:
        self["tasks"] = [other for other in self["tasks"] if other != task]
        self["stages"] = [stage for stage in self["stages"] if stage["after"] != task]
        in_stages = [stage[key] for stage in self["stages"] for key in ("scores", "scoring", "retained")]
        for table in [self[key] for key in PER_TASK] + in_stages + [self.get("design", {})]:
            table.pop(task, None)
        if "routed" in self:  # every task is a candidate for every input, so none of those scores outlives a change
            stages = [stage for stage in self.routed["stages"] if task not in stage["scores"]]
            self["routed"] = no_routed() | {"stages": stages}

    def drop_score(self, task: str) -> None:
        """The stages keep what it was."""
        for key in ("scores", "intervals", "scoring"):
            self[key].pop(task, None)

    def is_scored(self, task: str, **how: Any) -> bool:
        return task in self["scoring"] and how.items() <= self["scoring"][task].items()

    def how_scored(self, task: str) -> tuple[str, int]:
        """The split and the k of a task's stored score, or the defaults if it has none."""
        how = self["scoring"].get(task) or {"split": "test", "top_k": self["settings"][task]["top_k"]}
        return how["split"], how["top_k"]

    def put(self, task: str, score: Score) -> None:
        self["scores"][task], self["intervals"][task] = score["scores"], score["intervals"]
        self["scoring"][task] = score["scoring"] | {"status": MEASURED}
        self["times"][task]["score_seconds"] = score["seconds"]
        self.measured_now.add(task)

    def add_score(self, task: str, score: Score) -> None:
        if not score["scoring"].items() <= self.routed["scoring"].get(task, {}).items():  # asked in another way
            for key in ("scores", "intervals", "scoring"):
                self.routed[key].pop(task, None)
        self.put(task, score)
        self.update_last_stage()

    def carry_over(self, task: str) -> None:
        if task in self["scoring"]:
            self["scoring"][task]["status"] = CARRIED_OVER
            self.update_last_stage()

    def awaits_stage(self, task: str) -> bool:
        return task == self["tasks"][-1] and all(stage["after"] != task for stage in self["stages"])

    def add_stage(self, retained: dict[str, dict[str, int]]) -> None:
        """Record the scores after the last task, with the evidence that the others were retained."""
        self["stages"].append({"after": self["tasks"][-1], **self.snapshot(), "retained": retained})
        self.save()

    def update_last_stage(self) -> None:
        if self["stages"] and self["stages"][-1]["after"] == self["tasks"][-1]:  # nothing was learnt since
            self["stages"][-1] |= self.snapshot()
        self.save()

    def snapshot(self) -> dict[str, Any]:
        brief = {task: {k: how[k] for k in ("split", "top_k", "status")} for task, how in self["scoring"].items()}
        return {"scores": dict(self["scores"]), "scoring": brief}


def finished_results(place: Path) -> Results:
    """The results in a run folder or a file, in which every task must have a score."""
    path = place / "results.json" if place.is_dir() else place
    with with_advice("Name a run folder, or the results.json of one."):
        if not path.is_file():
            raise BadFile(f"There is no {path}")
        check_format(path, record := read_json(path))
        tasks, tables = record.get("tasks"), [record.get(key) for key in ("settings", "trained_on", "sha256", "times")]
        if not isinstance(tasks, list) or not all(isinstance(t, dict) and list(t) == tasks for t in tables):
            raise BadFile(f"{path} does not hold a run's results")
    results = Results(path, str(record.get("method")))
    unscored = [task for task in tasks if not all(task in results[key] for key in ("scores", "intervals", "scoring"))]
    if unscored or not tasks:
        raise UserError(f"{path} has no score for {', '.join(unscored) or 'any task'}. Let its command finish first.")
    return results
