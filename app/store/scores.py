"""What has been measured: a task's score, and the scores along the stream."""

from dataclasses import asdict, dataclass, field, fields

from app.store.sealed import Json, build, without_none
from app.tasks.source import DataStamp

MEASURED, CARRIED_OVER = "measured", "carried over"
Percents = dict[str, float]  # by metric, the main one first


@dataclass(frozen=True)
class Way:
    """How a task is asked."""

    split: str
    top_k: int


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
    majority: float | None = None  # the em of always the commonest label
    status: str | None = None  # MEASURED or CARRIED_OVER, where the task is named

    @property
    def metric(self) -> str:
        return next(iter(self.percents))

    @property
    def main(self) -> float:
        return self.percents[self.metric]

    def scoring(self) -> Json:
        extras = {each.name: getattr(self, each.name) for each in fields(self) if each.default is None}
        return asdict(self.way) | asdict(self.data) | without_none(extras)


@dataclass(frozen=True)
class StageScore:
    percents: Percents
    way: Way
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
    def read(stored: Json) -> "Stage":
        scores = {
            task: StageScore(dict(stored["scores"][task]), build(Way, how), how.get("status"))
            for task, how in stored["scoring"].items()
        }
        retained = {task: build(Retention, each) for task, each in stored.get("retained", {}).items()}
        return Stage(stored["after"], scores, retained if "retained" in stored else None)

    def stored(self) -> Json:
        percents = {task: score.percents for task, score in self.scores.items()}
        scoring = {task: asdict(s.way) | without_none({"status": s.status}) for task, s in self.scores.items()}
        retained = None if self.retained is None else {task: asdict(each) for task, each in self.retained.items()}
        return without_none({"after": self.after, "scores": percents, "scoring": scoring, "retained": retained})


@dataclass
class Board:
    """Each task's score now, and after each stage. A run has one with the tasks named, and one without."""

    scores: dict[str, Score] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)

    def snapshot(self) -> dict[str, StageScore]:
        return {task: StageScore(score.percents, score.way, score.status) for task, score in self.scores.items()}

    @staticmethod
    def read(stored: Json) -> "Board":
        def score(task: str) -> Score:
            how, percents = stored["scoring"][task], dict(stored["scores"][task])
            intervals = {metric: stored["intervals"][task][metric] for metric in percents}
            typed = {
                "percents": percents,
                "intervals": intervals,
                "way": build(Way, how),
                "data": build(DataStamp, how),
            }
            return build(Score, how | typed)

        return Board({task: score(task) for task in stored["scores"]}, list(map(Stage.read, stored["stages"])))

    def stored(self) -> Json:
        return {
            "scores": {task: score.percents for task, score in self.scores.items()},
            "stages": [stage.stored() for stage in self.stages],
            "intervals": {task: score.intervals for task, score in self.scores.items()},
            "scoring": {task: score.scoring() for task, score in self.scores.items()},
        }
