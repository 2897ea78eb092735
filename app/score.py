"""Finding a score at hand or measuring it, and adding it to a run's facts."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from app.measure import Measured, Measurer
from app.run.facts import NAMED, PROBE, PROBE_SIZE, ROUTED, Score, Way
from app.run.texts import Answers, predictions_name, save_answers
from app.summary import Notes, routed_line, score_line
from app.tasks.metrics import weakest_labels
from app.unseen import Unseen
from gpt2 import GPT2
from plumbing.console import warn
from plumbing.errors import CannotScore


def agrees(old: Score, new: Score) -> bool:
    """As far as the old one goes. Which tasks were right follows from the answers."""
    before, now = ({**each.percents, **each.details, "right_task": None} for each in (old, new))
    figures = before.items() <= now.items()
    return figures and old.answers in ("", new.answers)


def figures_of(fact: Score) -> str:
    return ", ".join(f"{metric} {percent:.2f}" for metric, percent in fact.percents.items())


class Scorer(Measurer):
    def __init__(self, unseen: Unseen, model: GPT2, notes: Notes, context_only: bool = False) -> None:
        super().__init__(unseen, model, context_only)
        self.notes = notes
        self.written: dict[str, str] = {}  # by file, the digest of the answers that this command has put there

    def judged(self, new: Score, is_usual: bool = True, replaces: bool = False, of_other_rows: bool = False) -> Score:
        """results.json shows it if it `replaces` the last. Or else if it `is_usual`, and no other code disagrees."""
        run, task = self.run, new.task
        old = run.shown(task, new.way.asking) or new
        is_same_question = (old.way, old.data.sha256) == (new.way, new.data.sha256)
        is_at_odds = old.code != new.code and is_same_question and not agrees(old, new)
        if not replaces and (is_at_odds or not is_usual):
            aside = "other-code" if is_at_odds else "other-rows" * of_other_rows
            return replace(new, file=predictions_name(task, new.way, aside), is_shown=False, replaces=False)
        trained_by = (list(run.cards.values())[-1] if run.shares_weights else run.cards[task]).trained_by
        may_differ = old.replaces or is_at_odds or (old.code != new.code and not is_same_question)
        file = predictions_name(task, new.way)
        return replace(new, file=file, is_shown=True, replaces=may_differ and new.code != trained_by)

    def add(self, fact: Score, answers: Answers) -> None:
        run = self.run
        if self.written.get(fact.file) != answers.digest or fact.file not in run.answered:
            has_any_text = ROUTED in fact.way.asking and run.has_users_text  # since any task may answer
            private = run.is_private(run.cards[fact.task]) or fact.data.is_private or has_any_text
            save_answers(run.folder / "predictions" / fact.file, private, self.metrics_of(fact.task), answers)
            self.written[fact.file], run.answered[fact.file] = answers.digest, answers
        run.facts.add(fact)

    def at_hand(self, task: str, way: Way) -> Measured | None:
        run, data = self.run, self.rows_for(task, way).data
        wanted = way, data.sha256, run.todays_code
        facts = reversed(run.facts.about(Score, task, run.weights_for(task, way.asking)))
        same = (fact for fact in facts if (fact.way, fact.data.sha256, fact.code) == wanted)
        return next((Measured(fact, answers) for fact in same if (answers := run.answers(fact))), None)

    def settle(self, found: Measured, is_new: bool, replaces: bool = False) -> Score:
        """For a score in the way that the run is to show."""
        fact = self.judged(found.score, replaces=replaces)
        old = self.run.shown(fact.task, fact.way.asking)
        if is_new or (fact.is_shown and old is not found.score):
            self.add(fact, found.answers)
        if old and not fact.is_shown and fact.way.asking in (NAMED, ROUTED):
            asked, flag = ("with no task named, ", " --route") if fact.way.asking else ("", "")
            self.notes.add(
                fact.task,
                f"{asked}today's code gives {figures_of(fact)}, and other answers than the code that gave "
                f"{figures_of(old)}. results.json keeps those until you run evaluate.py{flag} --replace",
            )
        return fact

    def weakest(self, found: Measured) -> str:
        labels = self.run.cards[found.score.task].form.labels
        return weakest_labels(found.answers.examples, found.answers.predictions, labels)

    def ensure(self, task: str, way: Way, afresh: bool = False, replaces: bool = False) -> None:
        """A score with the task named, and a few answers to compare with later."""
        try:
            found = None if afresh else self.at_hand(task, way)
            fact = self.settle(new := found or self.measure(task, way), not found, replaces)
            if not found:
                self.notes.measured |= {task} if fact.is_shown else set()
                print(score_line(task, self.as_shown(fact)) + self.weakest(new))
            self.ensure_probe(task, afresh, replaces)
        except CannotScore as error:
            warn(f"{task} cannot be scored afresh. {error}")

    def ensure_probe(self, task: str, afresh: bool = False, replaces: bool = False) -> None:
        """Where no score is carried over, the greedy answers of the score itself will do."""
        if self.run.has_router or self.run.way_of(task).top_k > 1:
            way = Way(self.run.way_of(task).split, 1, PROBE_SIZE, PROBE)
            found = None if afresh else self.at_hand(task, way)
            self.settle(found or self.measure(task, way), not found, replaces)

    def ensure_routed(self, ways: Mapping[str, Way], replaces: bool = False) -> dict[str, Measured]:
        """Returns those that had to be measured."""
        at_hand = {task: self.at_hand(task, way) for task, way in ways.items()}
        lacking = {task: way for task, way in ways.items() if not at_hand[task]}
        new = self.measure_routed(lacking, known=self.known_answers()) if lacking else {}
        for task in ways:
            self.settle(at_hand[task] or new[task], task in new, replaces)
        return new

    def tell_guesses(self, found: Measured) -> None:
        if found.alike:
            guess = "with no task named, the router's best guess was scored, where ask.py would give no answer"
            self.notes.add(found.score.task, f"{' and '.join(found.alike)} are too alike to tell apart. So {guess}")

    def score_unnamed(self) -> None:
        """Parts are there to be asked that way, and methods to be compared so. Their runs get it at each stage."""
        run = self.run
        if not (run.called or any(map(run.part_of, run.cards))) or not all(map(run.shown, run.cards)):
            return
        ways = {}
        for task in run.cards:
            with suppress(CannotScore):  # which the closing line will tell
                self.rows_for(task, way := replace(run.way_of(task), asking=ROUTED))
                ways[task] = way
        try:
            new = self.ensure_routed(ways)
        except CannotScore as error:
            return warn(f"with no task named, the run cannot be scored. {error}")
        for found in new.values():
            self.tell_guesses(found)
        if new:
            print(routed_line([self.as_shown(s) for task in ways if (s := run.shown(task, ROUTED))], len(run.cards)))
