"""results.json: each task's scores along the stream, tied to the digest of the weights that they were made with."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from app.store.file_format import Json, build, format_of, read_typed, without_none
from app.store.hardware import Hardware
from app.store.record import ReplayCount, Settings, Size, TaskRecord
from app.tasks.source import DataStamp
from plumbing.errors import UserError, with_advice
from plumbing.files import read_json, write_json

MEASURED, CARRIED_OVER = "measured", "carried over"
ADDED_LATER = ("design", "size", "code", "added_code", "rescored_by", "routed_home")  # left out where they are empty
NAME_A_RUN = "Name a run folder, or the results.json of one."
Percents = dict[str, float]  # by metric, the main one first


@dataclass(frozen=True)
class ScoringSetup:
    """On which examples a task is scored, and how its answers are drawn."""

    split: str
    top_k: int


@dataclass(frozen=True)
class Score:
    percents: Percents
    intervals: dict[str, list[float]]  # by metric: the lowest and the highest
    setup: ScoringSetup
    data: DataStamp
    right_task: float | None = None  # with no task named: the percent that went to their own
    router_alone: float | None = None  # the em of the router's own labels
    adapters_alone: float | None = None  # and of the adapters', where the two chose together
    left_out: int | None = None  # the examples that were not scored, since they were taught
    untaught: int | None = None  # with no task named: those whose label no part was taught, which count as wrong
    majority: float | None = None  # the em of always the commonest label
    status: str | None = None  # MEASURED or CARRIED_OVER, where the task is named
    code: str | None = None  # the digests of the code that scored it, if those are not the ones in the task's record

    @property
    def metric(self) -> str:
        return next(iter(self.percents))

    @property
    def main(self) -> float:
        return self.percents[self.metric]

    def scoring(self) -> Json:
        extras = {each.name: getattr(self, each.name) for each in fields(self) if each.default is None}
        return asdict(self.setup) | asdict(self.data) | without_none(extras)


@dataclass(frozen=True)
class StageScore:
    percents: Percents
    setup: ScoringSetup
    examples: str | None  # the digest of those that were scored
    status: str | None = None


@dataclass(frozen=True)
class Retention:
    asked: int
    same_answers: int


@dataclass
class Stage:
    after: str  # the task that was learnt last
    scores: dict[str, StageScore]
    retained: dict[str, Retention] | None = None  # by earlier task, where tasks are named

    @staticmethod
    def read(stored: Json, now: dict[str, str]) -> "Stage":
        """`now` has the digest of the examples that each task is scored on. A stage names only other ones."""
        scores = {
            task: StageScore(
                dict(stored["scores"][task]),
                build(ScoringSetup, how),
                how.get("sha256", now.get(task)),
                how.get("status"),
            )
            for task, how in stored["scoring"].items()
        }
        retained = {task: build(Retention, each) for task, each in stored.get("retained", {}).items()}
        return Stage(stored["after"], scores, retained if "retained" in stored else None)

    def stored(self, now: dict[str, str]) -> Json:
        def how(task: str, score: StageScore) -> Json:
            examples = None if score.examples == now.get(task) else score.examples
            return asdict(score.setup) | without_none({"sha256": examples, "status": score.status})

        percents = {task: score.percents for task, score in self.scores.items()}
        scoring = {task: how(task, score) for task, score in self.scores.items()}
        retained = None if self.retained is None else {task: asdict(each) for task, each in self.retained.items()}
        return without_none({"after": self.after, "scores": percents, "scoring": scoring, "retained": retained})


@dataclass
class ScoreHistory:
    """Each task's score now, and after each stage. A run has one with the tasks named, and one without."""

    scores: dict[str, Score] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)

    def snapshot(self) -> dict[str, StageScore]:
        return {task: StageScore(s.percents, s.setup, s.data.sha256, s.status) for task, s in self.scores.items()}

    @staticmethod
    def read(stored: Json) -> "ScoreHistory":
        def score(task: str) -> Score:
            how = stored["scoring"][task]
            percents = dict(stored["scores"][task])
            intervals = {metric: stored["intervals"][task][metric] for metric in percents}
            typed = {
                "percents": percents,
                "intervals": intervals,
                "setup": build(ScoringSetup, how),
                "data": build(DataStamp, how),
            }
            return build(Score, how | typed)

        history = ScoreHistory({task: score(task) for task in stored["scores"]})
        history.stages = [Stage.read(stage, history.examples) for stage in stored["stages"]]
        return history

    @property
    def examples(self) -> dict[str, str]:
        return {task: score.data.sha256 for task, score in self.scores.items()}

    def stored(self) -> Json:
        examples = self.examples
        return {
            "scores": {task: score.percents for task, score in self.scores.items()},
            "stages": [stage.stored(examples) for stage in self.stages],
            "intervals": {task: score.intervals for task, score in self.scores.items()},
            "scoring": {task: score.scoring() for task, score in self.scores.items()},
        }


@dataclass
class Times:
    train_seconds: float | None = None  # None if it was trained elsewhere, and copied in
    replay_seconds: float | None = None
    other_seconds: float | None = None  # the rest of learning it, such as Fisher information or the router's statistics
    score_seconds: float | None = None


@dataclass
class Entry:
    """One task. Up to `times` it repeats its record, so that a report needs no weights."""

    settings: Settings
    trained_on: DataStamp
    sha256: str
    replay: ReplayCount | None
    size: Size | None
    code: str | None
    added_code: str | None
    times: Times = field(default_factory=Times)
    hardware: Hardware | None = None
    design: list[float] | None = None  # in older files: some numbers that their code computed
    rescored_by: str | None = None  # the digests of edited code whose scores have replaced the task's own
    routed_home: int | None = None  # of its probe's rows, with no task named

    @staticmethod
    def read(stored: Json, task: str) -> "Entry":
        optional = {key: stored.get(key, {}).get(task) for key in ("replay", "hardware", *ADDED_LATER)}
        kinds = {"replay": ReplayCount, "size": Size, "hardware": Hardware}
        typed = {key: optional[key] and build(kind, optional[key]) for key, kind in kinds.items()}
        return Entry(
            settings=Settings.read(stored["settings"][task]),
            trained_on=build(DataStamp, stored["trained_on"][task]),
            sha256=stored["sha256"][task],
            times=build(Times, stored["times"][task]),
            **optional | typed,
        )

    def stored(self) -> Json:
        times = without_none(asdict(self.times))
        size = self.size and without_none(asdict(self.size))
        return asdict(self) | {"settings": self.settings.stored(), "times": times, "size": size}


@dataclass
class Results:
    path: Path
    method: str
    backbone: str = ""
    entries: dict[str, Entry] = field(default_factory=dict)  # in the order of the stream
    named: ScoreHistory = field(default_factory=ScoreHistory)
    routed: ScoreHistory = field(default_factory=ScoreHistory)
    alike: dict[str, list[list[str]]] = field(default_factory=dict)  # by view: pairs that the router mixes up
    called: str | None = None  # the method's name in --method. Each stage is then also scored with no task named
    on_disk: Json | None = None

    @staticmethod
    def read(path: Path, method: str | None) -> "Results":
        return Results.parse(path, read_json(path), method)

    @staticmethod
    def parse(path: Path, content: Any, method: str | None = None) -> "Results":
        def parse(stored: Json) -> Results:
            entries = {task: Entry.read(stored, task) for task in stored["tasks"]}
            routed = ScoreHistory.read(stored["routed"]) if "routed" in stored else ScoreHistory()
            alike = {view: [[one, other] for one, other in pairs] for view, pairs in stored.get("alike", {}).items()}
            named, called = ScoreHistory.read(stored), stored.get("called")
            return Results(path, stored["method"], stored["backbone"], entries, named, routed, alike, called)

        return read_typed(path, content, method, parse)

    def save(self) -> None:
        """The file grows with the square of the tasks, so it is written once a stage, and only if it has changed."""
        entries = {task: entry.stored() for task, entry in self.entries.items()}
        stored: Json = {"format": format_of(self.method), "method": self.method, "backbone": self.backbone}
        stored |= {"tasks": self.tasks} | self.named.stored()
        for key in ("settings", "trained_on", "replay", "sha256", "times", "hardware"):
            stored[key] = without_none({task: entry[key] for task, entry in entries.items()})
        later = {key: without_none({task: each[key] for task, each in entries.items()}) for key in ADDED_LATER}
        stored |= {key: table for key, table in (later | {"alike": self.alike, "called": self.called}).items() if table}
        stored |= {"routed": self.routed.stored()} if self.routed != ScoreHistory() else {}
        if stored != self.on_disk:
            write_json(self.path, stored)
            self.on_disk = stored

    @property
    def tasks(self) -> list[str]:
        return list(self.entries)

    @property
    def is_all_routed(self) -> bool:
        return self.routed.scores.keys() == self.entries.keys()

    def add_task(self, task: str, record: TaskRecord) -> None:
        self.entries[task] = build(Entry, vars(record))

    def remove_task(self, task: str) -> None:
        self.entries.pop(task, None)
        self.named.scores.pop(task, None)
        self.named.stages = [stage for stage in self.named.stages if stage.after != task]
        for stage in self.named.stages:
            stage.scores.pop(task, None)
            (stage.retained or {}).pop(task, None)
        for entry in self.entries.values():
            entry.routed_home = None
        self.alike = {view: [pair for pair in pairs if task not in pair] for view, pairs in self.alike.items()}
        # Every task is a candidate for every input, so no routed score outlives a change.
        self.routed = ScoreHistory(stages=[stage for stage in self.routed.stages if task not in stage.scores])

    def setup_of(self, task: str) -> ScoringSetup:
        """That of a task's stored score, or the default if it has none."""
        score = self.named.scores.get(task)
        return score.setup if score else ScoringSetup("test", self.entries[task].settings.recipe.top_k)

    def add_score(self, task: str, score: Score, seconds: float) -> None:
        before = self.named.scores.get(task)
        if not before or (before.setup, before.data) != (score.setup, score.data):
            self.routed.scores.pop(task, None)
        self.named.scores[task] = replace(score, status=MEASURED)
        self.entries[task].times.score_seconds = seconds
        self.update_last_stage()

    def carry_over(self, task: str) -> None:
        if task in self.named.scores:
            self.named.scores[task] = replace(self.named.scores[task], status=CARRIED_OVER)
            self.update_last_stage()

    def update_last_stage(self) -> None:
        if self.named.stages and self.named.stages[-1].after == self.tasks[-1]:  # nothing was learnt since
            self.named.stages[-1].scores = self.named.snapshot()

    @property
    def awaits_stage(self) -> bool:
        return all(stage.after != self.tasks[-1] for stage in self.named.stages)

    def add_stage(self, retained: dict[str, Retention]) -> None:
        """Record the scores after the last task, with the evidence that the others were retained."""
        self.named.stages.append(Stage(self.tasks[-1], self.named.snapshot(), retained))

    def add_routed(self, task: str, score: Score) -> None:
        self.routed.scores[task] = score
        if self.is_all_routed:
            earlier = [stage for stage in self.routed.stages if stage.after != self.tasks[-1]]
            self.routed.stages = [*earlier, Stage(self.tasks[-1], self.routed.snapshot())]


def check_finished(results: Results) -> Results:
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
    """The results in a run folder or a file, in which every task must have a score."""
    with with_advice(NAME_A_RUN):
        return check_finished(Results.read(results_path(place), None))
