"""What the report reads: a run's results.json, or a saved comparison, which is a JSON list of such results."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from app.run.backbone import Hardware
from app.run.card import Settings, Size, short
from app.run.envelope import Json, build, check_format, entries_of
from app.run.facts import Way
from app.run.older import OlderRow, older_row, todays_results
from app.tasks.source import DataStamp
from plumbing.errors import UserError, with_advice
from plumbing.files import read_json

NAME_A_RUN = "Name a run folder, or the results.json of one."
Percents = dict[str, float]  # by metric, the main one first


@dataclass(frozen=True)
class Score:
    percents: Percents
    intervals: dict[str, list[float]]  # by metric: the lowest and the highest
    way: Way
    data: DataStamp
    right_task: float | None = None  # with no task named: the percent that went to their own
    router_alone: float | None = None  # the em of the router's own labels
    adapters_alone: float | None = None  # and of the adapters', where the two chose together
    left_out: int | None = None  # the examples that were not scored, since they were taught
    untaught: int | None = None  # with no task named: those whose label no part was taught, which count as wrong
    majority: float | None = None  # the em of always the commonest label
    status: str | None = None  # whether it was measured or carried over, where the task is named
    code: str | None = None  # that scored it, if other code trained it

    @staticmethod
    def read(percents: Mapping[str, float], intervals: Mapping[str, list[float]], how: Json) -> "Score":
        figures = {"percents": dict(percents), "intervals": {metric: intervals[metric] for metric in percents}}
        return build(Score, how | figures | {"way": build(Way, how), "data": build(DataStamp, how)})

    @property
    def metric(self) -> str:
        return next(iter(self.percents))

    @property
    def main(self) -> float:
        return self.percents[self.metric]


@dataclass(frozen=True)
class StageScore:
    percents: Percents
    way: Way
    examples: str | None  # the digest of those that were scored


@dataclass(frozen=True)
class ScoreHistory:
    """Each task's score now, and after each stage. A run has one with the tasks named, and one without."""

    scores: dict[str, Score] = field(default_factory=dict)
    stages: list[dict[str, StageScore]] = field(default_factory=list)
    marks: dict[str, list[float]] = field(default_factory=dict)  # of the scores now, unless they are older than marks

    @staticmethod
    def read(stored: Json) -> "ScoreHistory":
        def at(stage: Json, task: str) -> StageScore:
            how = stored["scoring"].get(task, {}) | stage["scoring"][task]  # a stage names only other examples
            return StageScore(dict(stage["scores"][task]), build(Way, stage["scoring"][task]), how.get("sha256"))

        scores = {t: Score.read(x, stored["intervals"][t], stored["scoring"][t]) for t, x in stored["scores"].items()}
        stages = [{task: at(stage, task) for task in stage["scoring"]} for stage in stored["stages"]]
        return ScoreHistory(scores, stages, {task: list(map(float, x)) for task, x in stored.get("marks", {}).items()})

    @property
    def examples(self) -> dict[str, str]:
        return {task: score.data.sha256 for task, score in self.scores.items()}


@dataclass(frozen=True)
class Times:
    train_seconds: float | None = None  # None if it was trained elsewhere, and copied in
    replay_seconds: float | None = None
    other_seconds: float | None = None  # the rest of learning it, such as Fisher information or the router's statistics
    score_seconds: float | None = None

    @property
    def learning(self) -> float | None:
        rest = (self.replay_seconds or 0) + (self.other_seconds or 0)
        return None if self.train_seconds is None else self.train_seconds + rest


@dataclass(frozen=True)
class Entry:
    """One task."""

    settings: Settings
    trained_on: DataStamp
    sha256: str
    times: Times
    size: Size | None
    hardware: Hardware | None
    code: str | None
    added_code: str | None
    rescored_by: str | None  # the digests of edited code whose scores have replaced the task's own

    @property
    def steps(self) -> int | None:
        """Those that it took, or None if it went by epochs. A method need not take as many as its recipe has."""
        taken = self.size.steps if self.size else None
        return (
            self.settings.recipe.steps if taken is None else taken if self.settings.recipe.steps or not taken else None
        )

    @staticmethod
    def read(stored: Json, task: str) -> "Entry":
        size, hardware, *codes = (
            stored.get(key, {}).get(task) for key in ("size", "hardware", "code", "added_code", "rescored_by")
        )
        return Entry(
            Settings.read(stored["settings"][task]),
            build(DataStamp, stored["trained_on"][task]),
            stored["sha256"][task],
            build(Times, stored["times"][task]),
            size and build(Size, size),
            hardware and build(Hardware, hardware),
            *codes,
        )


@dataclass(frozen=True)
class Results:
    path: Path
    stored: Json
    method: str
    called: str | None  # the method's name in --method
    backbone: str
    backbone_digest: str
    entries: dict[str, Entry]  # in the order of the stream
    named: ScoreHistory
    routed: ScoreHistory
    given_away: list[str]  # the tasks that their question alone tells

    @staticmethod
    def parse(path: Path, content: Any) -> "Results":
        check_format(path, content)
        with entries_of(path):
            stored = todays_results(content)
            names = stored["method"], stored.get("called"), stored["backbone"], short(stored["backbone_sha256"])
            entries = {task: Entry.read(stored, task) for task in stored["tasks"]}
            routed = ScoreHistory.read(stored["routed"]) if "routed" in stored else ScoreHistory()
            given_away = [task for task in entries if task in stored.get("given_away", ())]
            return Results(path, stored, *names, entries, ScoreHistory.read(stored), routed, given_away)

    @property
    def tasks(self) -> list[str]:
        return list(self.entries)

    @property
    def is_all_routed(self) -> bool:
        return self.routed.scores.keys() == self.entries.keys()


def finished(path: Path, content: Any) -> Results:
    results = Results.parse(path, content)
    unscored = [task for task in results.tasks if task not in results.named.scores]
    if unscored or not results.tasks:
        lacking = ", ".join(unscored) or "any task"
        raise UserError(f"{results.path} has no score for {lacking}. Let its command finish first.")
    return results


def results_path(place: Path) -> Path:
    path = place / "results.json" if place.is_dir() else place
    if not path.is_file():
        raise UserError(f"There is no {path}. {NAME_A_RUN}")
    return path


def finished_results(place: Path) -> Results:
    """Those in a run folder or a file, in which every task must have a score."""
    with with_advice(NAME_A_RUN):
        return finished(path := results_path(place), read_json(path))


def read_runs(place: Path) -> list[Results | OlderRow]:
    """Of a run folder, a results.json or a saved comparison."""
    with with_advice(NAME_A_RUN):
        content = read_json(path := results_path(place))
        if not isinstance(content, list) or not content:
            return [finished(path, content)]
        return [
            finished(path.with_name(f"{path.name}#{number}"), item)
            if isinstance(item, dict) and "format" in item
            else older_row(path, number, item)
            for number, item in enumerate(content, start=1)
        ]
