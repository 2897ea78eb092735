"""facts.jsonl: all that has happened in a run folder, a line for each. A line is added, and never changed.

A fact names the weights that it is about by their digest. So it is written before those are, and while they are not
there it simply goes unused. A task that is still in training has the weights "".
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from app.run.envelope import FORMAT, Json, build, check_format, entries_of
from app.tasks.columns import Columns
from app.tasks.names import Files
from app.tasks.source import DataStamp
from plumbing.errors import with_advice
from plumbing.files import atomic, json_line, read_json_lines, text_digest

# The ways of asking, as the names of files have them.
NAMED = ""
ROUTED = "route"
BY_CONTEXT = "route-context"
PROBE = "probe"  # the first two again, of just a few rows, to compare with later
ROUTED_PROBE = "probe+route"
PROBE_SIZE = 16


def stage_digest(weights: Sequence[str]) -> str:
    """Stands for a stream as it was after some task, from the sha256 of each task so far."""
    return text_digest("".join(weights))[:16]


@dataclass(frozen=True)
class Fact:
    task: str = ""  # empty, if it is about all tasks
    weights: str = ""  # a card's sha256, or where several tasks had a part, a stage_digest()


@dataclass(frozen=True)
class Command(Fact):
    """One that trains has begun, or if it has no digest, it has ended."""

    digest: str = ""
    called: str | None = None  # see Method


@dataclass(frozen=True)
class Place(Fact):
    """Where a task's data was read: in the files of a user's, or else in a folder of the built-in tasks."""

    files: Files = field(default_factory=dict)
    columns: Columns = field(default_factory=dict)
    part: tuple[int, int] | None = None
    folder: str | None = None


@dataclass(frozen=True)
class Trained(Fact):
    """What a card cannot hold, since it is the same bytes wherever and however fast its task was learnt."""

    times: Mapping[str, float] = field(default_factory=dict)  # empty, if it was copied in
    hardware: Json | None = None
    more: Json = field(default_factory=dict)  # further keys for results.json


@dataclass(frozen=True)
class Kept(Fact):
    """A split that the task is scored on, whose rows are in a file of the run's. Rows says what the fields mean."""

    split: str = ""
    sha256: str = ""
    origin: str = ""
    n_untaught: int = 0
    left_out: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Way:
    """On which of a task's rows it is scored, and how it is asked."""

    split: str = "test"
    top_k: int = 1
    rows: int | None = None  # the most
    asking: str = NAMED

    def __post_init__(self) -> None:
        if self.split not in ("dev", "test") or self.top_k < 1:  # these go into the name of a file
            raise ValueError(self)


@dataclass(frozen=True)
class Score(Fact):
    """It is at hand for whoever has the same weights, way, data and code."""

    way: Way = field(default_factory=Way)
    data: DataStamp = field(default=DataStamp("", 0, ""))
    code: str = ""
    stage: str = ""  # at which it was measured
    percents: Mapping[str, float] = field(default_factory=dict)  # by metric, the main one first
    intervals: Mapping[str, list[float]] = field(default_factory=dict)
    marks: tuple[float, ...] = ()  # by the main metric: see unit_marks()
    details: Mapping[str, float] = field(default_factory=dict)  # such as right_task, under their keys in results.json
    seconds: float | None = None
    file: str = ""  # in predictions/
    answers: str = ""  # the digest of what that had, since a later score may take the file
    is_shown: bool = False  # in results.json, until another is
    replaces: bool = False  # whether it stands where the code that trained the weights had found otherwise


@dataclass(frozen=True)
class Weighed(Fact):
    """How likely a task's modules find some labels, where the router had asked them to decide a near tie."""

    code: str = ""
    log_probs: Mapping[str, float] = field(default_factory=dict)  # by a digest of the example with that label


@dataclass(frozen=True)
class Retained(Fact):
    """By earlier task, how many rows were `asked` again at this stage, and how many had the `same_answers`."""

    counts: Json = field(default_factory=dict)


@dataclass(frozen=True)
class Routing(Fact):
    """How well the router told these `tasks` apart."""

    tasks: Mapping[str, str] = field(default_factory=dict)  # the sha256 of each
    alike: Mapping[str, list[list[str]]] = field(default_factory=dict)  # by view: pairs that it mixes up
    home: Mapping[str, int] = field(default_factory=dict)  # by task, the rows of its probe that it sent there


KINDS = {kind.__name__.lower(): kind for kind in Fact.__subclasses__()}
Kind = TypeVar("Kind", bound=Fact)


def read_fact(stored: Json) -> Fact:
    typed = {key: build(kind, stored[key]) for key, kind in {"way": Way, "data": DataStamp}.items() if key in stored}
    fact = build(KINDS[stored["kind"]], stored | typed)
    if any(
        usual is not None and not isinstance(vars(fact)[key], type(usual)) for key, usual in vars(type(fact)()).items()
    ):
        raise TypeError
    return fact


def line_of(fact: Fact) -> bytes:
    given = {key: vars(v) if isinstance(v, Way | DataStamp) else v for key, v in vars(fact).items() if v is not None}
    return json_line({"kind": type(fact).__name__.lower()} | given)


class Facts:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.all: list[Fact] = []
        self.by_subject: dict[tuple[type, str, str], list] = {}
        with with_advice("Restore it from a copy. Or move it away, and what can be is measured again."):
            head, *lines = (read_json_lines(path) or [None]) if path.exists() else [{"format": FORMAT}]
            check_format(path, head)
            for number, line in enumerate(lines, start=2):
                with entries_of(f"{path}, line {number}"):
                    self.add(read_fact(line))
        self.n_saved = len(self.all)

    def add(self, *facts: Fact) -> None:
        for fact in facts:
            self.all.append(fact)
            self.by_subject.setdefault((type(fact), fact.task, fact.weights), []).append(fact)

    def about(self, kind: type[Kind], task: str = "", weights: str = "") -> list[Kind]:
        return self.by_subject.get((kind, task, weights), [])

    def last(
        self, kind: type[Kind], task: str = "", weights: str = "", fits: Callable[[Kind], object] = bool
    ) -> Kind | None:
        return next(filter(fits, reversed(self.about(kind, task, weights))), None)

    def save(self, private: bool) -> None:
        """By way of a new file, so that neither a kill nor a reader ever meets half a line."""
        if self.n_saved < len(self.all):
            before = self.path.read_bytes().rstrip() + b"\n" if self.path.exists() else json_line({"format": FORMAT})
            with atomic(self.path, private) as file:
                file.writelines([before, *map(line_of, self.all[self.n_saved :])])
            self.n_saved = len(self.all)
