"""A run folder of any method. It is its files of weights, which say what it knows, and its facts about those."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from app.method.calling import Tensors
from app.method.code import ADDITIONS, code_digest
from app.method.method import ADAPTERS, Method, method_to_open, of_script
from app.method.settings import spelt
from app.run.card import Card
from app.run.checkpoint import checkpoint_path
from app.run.envelope import FORMAT, check_format, check_method, entries_of
from app.run.facts import (
    NAMED,
    PROBE,
    Command,
    Facts,
    Kept,
    Place,
    Routing,
    Score,
    Trained,
    Way,
    stage_digest,
)
from app.run.older import history
from app.run.texts import Answers, Rows, read_answers, read_rows, rows_path, save_rows
from app.run.weights import MODEL_FILE, AdapterFiles, Lender, ModelFile, has_weights
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.console import say
from plumbing.errors import CannotScore, UserError, with_advice
from plumbing.files import read_json, write_json, writing
from route import DEPTHS

SUBFOLDERS = ("adapters", "checkpoints", "curves", "predictions", "replay", "rows")


def check_is_ours(folder: Path) -> None:
    """A folder that is no run yet may become one, unless it has files where a run writes its own."""
    if any((folder / name).exists() for name in ("run.json", "results.json", "facts.jsonl")) or has_weights(folder):
        return  # each of those is refused when it is read, if it is somebody else's
    for name in SUBFOLDERS:
        if (folder / name).is_file() or any((folder / name).glob("*")):
            raise UserError(
                f"{folder} is no run, and a run would replace what is in {folder / name}. Name another folder."
            )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder. The system lets go when the process ends, however it ends."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. A run needs a folder: name another.")
    check_is_ours(folder)
    try:
        with writing(folder / ".lock"):
            held = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another command is using {folder}. Wait for it, or name another folder.") from None
    with held:
        for pattern in (".*.*.partial", "*/.*.*.partial"):  # left by a process that was killed as it wrote
            for leftover in folder.glob(pattern):
                leftover.unlink()
        yield


class Run:
    """Making one only reads, so it works while another command trains.

    To write, make it inside `with locked(folder)`, and open() it.
    """

    def __init__(
        self,
        folder: Path,
        method: Method | None = None,
        redo: Collection[str] = (),
        verify: bool = True,
        method_file: str | None = None,
    ) -> None:
        """Without a `method`, it is that of the weights in the folder, whose code may lie in a `method_file`.

        The tasks to `redo` may have damaged files.
        """
        self.folder = folder
        self.redo = redo
        self.weights = ModelFile(folder) if (folder / MODEL_FILE).exists() else AdapterFiles(folder)
        found = {}
        for task in self.weights.tasks():
            with suppress(UserError) if task in redo else nullcontext():
                found[task] = self.weights.card(task, verify)
        self.method = method or self.stored_method(found, method_file)
        self.check_method(found)
        self.model_place = self.read_model_place(is_method_known=bool(method or found))
        self.facts = Facts(folder / "facts.jsonl")
        self.rows: dict[Path, Rows] = {}  # by their file, which may be yet to be written
        if not self.facts.path.exists():
            facts, rows = history(folder, found)
            self.facts.add(*facts)
            paths = [rows_path(folder, fact) for fact in facts if isinstance(fact, Kept)]
            self.rows = dict(zip(paths, rows, strict=True))
        self.stages: list[str] = []  # the digest of the stream after each task
        self.enter(self.in_order(found))
        self.check_foundations()
        self.statistics: dict[str, Tensors] = {}  # by the digest of their file
        self.answered: dict[str, Answers] = {}  # by their file

    # What it knows.

    @property
    def cards(self) -> dict[str, Card]:
        """By task, in the order of the stream."""
        return self.weights.cards

    def in_order(self, found: Mapping[str, Card]) -> dict[str, Card]:
        """As they were last trained. Files that were copied in come last."""
        trained = [fact for fact in self.facts.all if isinstance(fact, Trained)] * (not self.shares_weights)
        places = {(fact.task, fact.weights): place for place, fact in enumerate(trained)}
        return dict(sorted(found.items(), key=lambda item: places.get((item[0], item[1].sha256), len(trained))))

    def enter(self, new: Mapping[str, Card]) -> None:
        """At the end of the stream, in place of any tasks of their names."""
        self.weights.cards = {task: card for task, card in self.cards.items() if task not in new} | dict(new)
        digests = [card.sha256 for card in self.cards.values()]
        self.stages = [stage_digest(digests[:end]) for end in range(1, len(digests) + 1)]
        self.shared_stages = [card.shares_weights for card in self.cards.values()]

    def stored_method(self, cards: Mapping[str, Card], method_file: str | None) -> Method:
        for card in cards.values():
            if card.method:
                return method_to_open(self.folder, card.method, card.settings.method_settings, method_file)
        return of_script(self.weights.layout["method"] if isinstance(self.weights, ModelFile) else ADAPTERS)

    def check_method(self, cards: Mapping[str, Card]) -> None:
        if isinstance(self.weights, ModelFile):
            check_method(self.folder, self.weights.layout["method"], self.method.name)
        for task, card in cards.items() if not self.shares_weights else ():
            check_method(self.weights.path(task), card.method_name, self.method.name)

    def check_settings(self) -> None:
        """A method's row in a report has one name, and all its tasks are answered with one set of its constants."""
        theirs = {task: card.settings.method_settings for task, card in self.cards.items() if task not in self.redo}
        if theirs and self.method.settings not in theirs.values():
            task, settings = next(iter(theirs.items()))
            raise UserError(
                f"{self.folder} has learnt {task} as {spelt(self.called or self.method.name, settings)}, and a folder "
                "has one set of a method's settings. Give those to --method, or name another folder."
            )

    def check_foundations(self) -> None:
        for task, card in self.cards.items():
            for owner, digest in card.builds_on.items():
                if task not in self.redo and (owner not in self.cards or self.cards[owner].sha256 != digest):
                    raise UserError(
                        f"{task} builds on {owner}, and {self.weights.path(owner)} is gone or holds other weights. "
                        f"Put that file back, or delete {self.weights.path(task)} too."
                    )

    def read_model_place(self, is_method_known: bool) -> str:
        if not (path := self.folder / "run.json").exists():
            return ""
        with with_advice("Move it away and it will be made anew: the weights do not depend on it."), entries_of(path):
            check_format(path, stored := read_json(path))
            check_method(self.folder, stored["method"], self.method.name if is_method_known else None)
            return os.fspath(stored["model"])

    def require(self, *tasks: str) -> None:
        if not self.cards:
            raise UserError(f"{self.folder} holds no finished task. Name a folder that train.py or lamol.py has made.")
        for task in tasks:
            if task not in self.cards:
                raise UserError(f"{self.folder} has not learnt {task!r}. Its tasks are {', '.join(self.cards)}.")

    @cached_property
    def code(self) -> tuple[str, str]:
        """Today's, as a card has it. A method's file that was not needed to open the folder counts as unchanged."""
        stamps = [self.method.stamp, *(card.method for card in reversed(self.cards.values()))]
        return ":".join([code_digest(), *[stamp.digest for stamp in stamps if stamp][:1]]), code_digest(ADDITIONS)

    @property
    def todays_code(self) -> str:
        return "/".join(self.code)

    @property
    def shares_weights(self) -> bool:
        """Whether learning one task can change the answers of the others."""
        return isinstance(self.weights, ModelFile)

    @property
    def has_router(self) -> bool:
        """Whether its tasks have modules of their own, among which an input has to be routed."""
        return self.weights.has_router

    @property
    def has_users_text(self) -> bool:
        return any(card.has_users_text for card in self.cards.values())

    def is_private(self, card: Card) -> bool:
        """Whether a task's files may hold a user's text. Shared weights can put any task's text into any answer."""
        return card.has_users_text or (self.shares_weights and self.has_users_text)

    def learnt(self, model: GPT2, task: str, lender: Lender | None = None) -> Learnt:
        """From the task's file, whose checksum has to hold."""
        return self.weights.learnt(model, self.method, task, lender)

    def route_statistics(self, model: GPT2, task: str) -> Tensors:
        if not self.has_router:
            raise UserError(f"{self.folder} has one model for all tasks, so it has no router. Use --route alone.")
        if (digest := self.cards[task].sha256) not in self.statistics:
            found = self.weights.statistics(task)
            if "context.means" in found and found["context.means"].size(1) != len(DEPTHS) * model.config.n_embd:
                cure = self.weights.how_to_retrain(task)
                raise CannotScore(
                    f"{self.weights.path(task)} does not fit route.py. Undo the edit, or train and {cure}."
                )
            self.statistics[digest] = found
        return self.statistics[digest]

    # What its facts say.

    def weights_for(self, task: str, asking: str = NAMED, stage: int = -1) -> str:
        """The digest of all weights that have a part in a task's answers."""
        is_alone = asking in (NAMED, PROBE) and not self.shared_stages[stage]
        return self.cards[task].sha256 if is_alone else self.stages[stage]

    def shown(self, task: str, asking: str = NAMED, stage: int = -1) -> Score | None:
        weights = self.weights_for(task, asking, stage)
        return self.facts.last(Score, task, weights, lambda score: score.is_shown and score.way.asking == asking)

    def way_of(self, task: str) -> Way:
        """That of the last score that was shown for it, or else the default."""
        scores = (self.shown(task, NAMED, stage) for stage in reversed(range(len(self.stages))))
        return next((score.way for score in scores if score), Way(top_k=self.cards[task].settings.recipe.top_k))

    def answers(self, score: Score | None) -> Answers | None:
        """If its file still has them."""
        if not score or not score.file:
            return None
        if score.file not in self.answered:
            self.answered[score.file] = read_answers(self.folder / "predictions" / Path(score.file).name)
        found = self.answered[score.file]
        return found if found.examples and found.digest == score.answers else None

    def kept(self, task: str, split: str) -> Rows | None:
        if not (kept := self.facts.last(Kept, task, self.cards[task].sha256, lambda kept: kept.split == split)):
            return None
        if (path := rows_path(self.folder, kept)) not in self.rows and path.exists():
            self.rows[path] = read_rows(path, kept)
        return self.rows.get(path)

    def place(self, task: str, is_under_way: bool = False) -> Place | None:
        """Where its data was last read, for the weights that it has, or for a training that `is_under_way`."""
        begun = self.facts.last(Place, task) if is_under_way or task not in self.cards else None
        return begun or (self.facts.last(Place, task, self.cards[task].sha256) if task in self.cards else None)

    def part_of(self, task: str) -> tuple[int, int] | None:
        return place.part if task in self.cards and (place := self.place(task)) else None

    @property
    def called(self) -> str | None:
        return command.called if (command := self.facts.last(Command, fits=lambda each: each.called)) else None

    @property
    def alike(self) -> dict[str, list[list[str]]]:
        """By view, the pairs of tasks that were found to be too alike for the router."""
        found = self.facts.last(Routing) or Routing()
        same = {task for task, card in self.cards.items() if found.tasks.get(task) == card.sha256}
        pairs = {view: [pair for pair in pairs if same.issuperset(pair)] for view, pairs in found.alike.items()}
        return {view: some for view, some in pairs.items() if some}

    def stopped_command(self) -> tuple[str, list[str]]:
        """The digest of a command that has not ended, and the tasks that it has finished."""
        digest, trained = "", list[str]()
        for fact in self.facts.all:
            if isinstance(fact, Command):
                digest, trained = fact.digest, []
            elif isinstance(fact, Trained) and fact.task in self.cards and fact.weights == self.cards[fact.task].sha256:
                trained += [fact.task] * bool(digest)
        return digest, trained

    # Writing.

    def open(self) -> None:
        """Make it a folder of today's format, with a fact for each file that was copied in."""
        for path, rows in self.rows.items():
            if not path.exists():
                save_rows(path, rows)
        for task, card in self.cards.items():
            if not self.facts.last(Trained, task, card.sha256):
                say(f"{task}: found weights that have no results yet")
                self.facts.add(Trained(task, card.sha256))
        self.save_facts()
        write_json(self.folder / "run.json", {"format": FORMAT, "method": self.method.name, "model": self.model_place})
        self.tidy()

    def save_facts(self) -> None:
        self.facts.save(private=self.has_users_text)  # since a digest of a short text gives it away

    def keep(self, task: str, weights: str, split: str, rows: Rows) -> None:
        kept = rows.as_kept(task, weights, split)
        if not (path := rows_path(self.folder, kept)).exists():
            save_rows(path, rows)
        self.rows[path] = rows
        if kept != self.facts.last(Kept, task, weights, lambda other: other.split == split):
            self.facts.add(kept)

    def use_one_file(self, learnts: Mapping[str, Learnt]) -> ModelFile:
        """From now on the tasks so far, as they are in `learnts`, share the file of those to come."""
        one = ModelFile(self.folder)
        one.learnts = dict(learnts)
        one.routing = {task: self.weights.statistics(task) for task in learnts}
        one.n_bytes = sum(card.size.kept_bytes or 0 for task in learnts if (card := self.cards[task]).size)
        cards, self.weights = {task: self.cards[task] for task in learnts}, one
        self.enter(cards)
        return one

    def finish(self, cards: Sequence[Card]) -> None:
        """Their weights have just been written."""
        self.enter({card.task: card for card in cards})
        self.redo = set(self.redo).difference(card.task for card in cards)
        self.tidy()

    def tidy(self) -> None:
        """Delete what belongs to weights that are gone, and the checkpoints of those that are there."""
        for task in self.stopped_command()[1]:
            checkpoint_path(self.folder, task).unlink(missing_ok=True)
        for task in self.cards if (self.folder / MODEL_FILE).exists() else ():
            AdapterFiles(self.folder).path(task).unlink(missing_ok=True)  # which the one file has taken over
        kept = (fact for task, card in self.cards.items() for fact in self.facts.about(Kept, task, card.sha256))
        in_use = {rows_path(self.folder, fact).name for fact in kept}
        scored = {task for task in self.cards if self.facts.about(Score, task, self.weights_for(task))}
        known = {fact.task for fact in self.facts.all} - (set(self.redo) - self.cards.keys())
        unused = [f"rows/{name}" for name in self.names_in("rows") if name not in in_use]
        unused += [f"predictions/{name}" for name in self.names_in("predictions") if task_of(name) not in scored]
        for path in [self.folder / name for name in unused]:
            if task_of(path.name) in known:
                path.unlink()
                self.answered.pop(path.name, None)

    def names_in(self, subfolder: str) -> list[str]:
        return [path.name for path in self.folder.glob(f"{subfolder}/*.jsonl")]


def task_of(file_name: str) -> str:
    return file_name.removesuffix(".jsonl").partition("+")[0]
