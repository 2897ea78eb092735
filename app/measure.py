"""Measuring a score, with the task named or with none. An answer by unchanged modules is computed only once."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from app.answer import Features, LoadedRun, Route, best_guess, decoding_progress, find_routes, respond
from app.report.runs import Score as Shown
from app.run.envelope import without_none
from app.run.facts import PROBE, ROUTED, ROUTED_PROBE, Score, Way, Weighed
from app.run.results import scoring
from app.run.texts import Answers, Rows
from app.tasks.builtin import CORPORA
from app.tasks.metrics import percent, summarize, unit_marks
from app.unseen import Scored, Unseen
from data import Example
from evaluate import Learnt, score, score_of
from evaluate import Score as Graded
from gpt2 import GPT2
from plumbing.files import text_digest
from route import VIEWS, answer_log_probs

FEW_PARAMETERS = 500_000  # a task's modules stay in memory from stage to stage if they have no more
Known = dict[tuple[str, Example], str]  # by the task that gave it, the answer to an example


@dataclass(frozen=True)
class Measured:
    """A score, and what is only printed with it."""

    score: Score
    answers: Answers
    routing_seconds: float = 0.0
    alike: Sequence[str] = ()  # the tasks that the router could only guess between


def percent_right(answers: Sequence[str | None], examples: Sequence[Example]) -> float | None:
    return percent(a in e.answers for a, e in zip(answers, examples, strict=True)) if any(answers) else None


def percent_in_task(task: str, labels: Sequence[str], routes: Sequence[Route], answers: Answers) -> float | None:
    """Where neither a router nor the question chooses a task, only a label shows it, which other tasks may have too."""
    rows = zip(routes, answers.sent_to, answers.predictions, strict=True)
    if not labels and None in answers.sent_to:
        return None
    return percent(chosen == task if chosen else task in route.tasks and text in labels for route, chosen, text in rows)


class Measurer:
    def __init__(self, unseen: Unseen, model: GPT2, context_only: bool = False) -> None:
        self.run = unseen.run
        self.unseen = unseen
        self.model = model
        self.context_only = context_only
        self.features: Features = {}
        self.small: dict[str, Learnt] = {}  # by the digest of their weights
        self.loaded = LoadedRun(self.run, model, 1, context_only, self.features)

    def next_stage(self) -> None:
        """Let go of all that a new task outdates, and of all that is large."""
        if self.run.shares_weights:
            self.features.clear()
        self.loaded = LoadedRun(self.run, self.model, 1, self.context_only, self.features, self.read_learnt)

    def read_learnt(self, task: str) -> Learnt:
        card = self.run.cards[task]
        is_small = card.size and card.size.added <= FEW_PARAMETERS and not (card.memory or self.run.shares_weights)
        if not is_small:
            return self.run.learnt(self.model, task)
        return self.small.get(card.sha256) or self.small.setdefault(card.sha256, self.run.learnt(self.model, task))

    def metrics_of(self, task: str) -> tuple[str, ...]:
        """A built-in task is scored by today's metrics, whenever it was trained."""
        card = self.run.cards[task]
        return CORPORA[card.task].metrics if card.task in CORPORA else card.metrics

    def as_shown(self, fact: Score) -> Shown:
        return Shown.read(fact.percents, fact.intervals, scoring(self.run, fact))

    def rows_for(self, task: str, way: Way, rows: Rows | None = None) -> Scored:
        if way.asking in (PROBE, ROUTED_PROBE):
            return self.unseen.probe(task, replace(self.run.way_of(task), split=way.split))
        return self.unseen.of(task, way, rows)

    def fact(
        self, task: str, way: Way, scored: Scored, answers: Answers, like: Score | Graded, **more: float | None
    ) -> Score:
        """Its figures are those of a grading, or of a fact that has the same answers."""
        run, labels = self.run, self.run.cards[task].form.labels
        if isinstance(like, Graded):
            percents, intervals = summarize(scored.examples, like, self.metrics_of(task), labels)
            marks = unit_marks(scored.examples, like.predictions, self.metrics_of(task)[0], labels)
        else:
            percents, intervals, marks = dict(like.percents), dict(like.intervals), like.marks
        commonest = [labels[0]] * len(scored.examples) if labels else []
        details = more | {"left_out": scored.left_out or None, "untaught": scored.untaught or None}
        details["majority"] = percent_right(commonest, scored.examples)
        made_from = run.weights_for(task, way.asking), way, scored.data, run.todays_code
        figures = percents, intervals, marks, without_none(details)
        return Score(task, *made_from, run.stages[-1], *figures, answers=answers.digest)

    def measure(self, task: str, way: Way, rows: Rows | None = None) -> Measured:
        """With the task named."""
        loaded, scored = self.loaded, self.rows_for(task, way, rows)
        examples, seed = scored.examples, self.run.cards[task].settings.seed
        started = time.monotonic()
        with decoding_progress(self.model, len(examples)):
            verdicts = loaded.verdicts(task, examples, way.top_k)
            other_predict = (lambda *_: [verdict.answer for verdict in verdicts]) if verdicts else None
            graded = score(self.model, loaded.learnt(task), examples, way.top_k, seed, other_predict)
        answers = Answers(examples, graded.predictions, [None] * len(examples))
        adapters_alone = percent_right([verdict.by_adapters for verdict in verdicts], examples)
        router_alone = percent_right([verdict.by_router for verdict in verdicts], examples)
        fact = self.fact(task, way, scored, answers, graded, router_alone=router_alone, adapters_alone=adapters_alone)
        return Measured(replace(fact, seconds=round(time.monotonic() - started, 1)), answers)

    def routes(self, rows: Mapping[str, Scored], afresh: bool) -> list[Route]:
        """A text's features come from a batch of its own task's rows, so that a resumed run rounds them alike."""
        if self.run.has_router:
            router = self.loaded.router
            for scored in rows.values():
                router.features_of([VIEWS[router.view_of(example)](example) for example in scored.examples])
        pooled = [example for scored in rows.values() for example in scored.examples]
        return find_routes(self.loaded, pooled, None if afresh else self.weigh)

    def weigh(self, model: GPT2, learnt: Learnt, examples: Sequence[Example]) -> Tensor:
        """As answer_log_probs(), which is asked only what the facts do not have."""
        run, weights = self.run, self.run.weights_for(learnt.name)
        facts = [fact for fact in run.facts.about(Weighed, learnt.name, weights) if fact.code == run.todays_code]
        known = {key: x for fact in facts for key, x in fact.log_probs.items()}
        keys = [text_digest(ascii((e.context, e.question, e.answers)))[:12] for e in examples]
        if new := {key: example for key, example in zip(keys, examples, strict=True) if key not in known}:
            found = answer_log_probs(model, learnt, list(new.values())).clamp(min=-1e30)  # JSON has no infinity
            log_probs = dict(zip(new, found.tolist(), strict=True))
            run.facts.add(Weighed(learnt.name, weights, run.todays_code, log_probs))
            known |= log_probs
        return torch.tensor([known[key] for key in keys], dtype=torch.double)

    def measure_routed(
        self, ways: Mapping[str, Way], rows: Mapping[str, Rows] | None = None, known: Known | None = None
    ) -> dict[str, Measured]:
        """The model is not told the tasks, and answers as it would in ask.py. Together, so each file is read once."""
        found: dict[str, Measured] = {}
        for top_k in {way.top_k for way in ways.values()}:
            some = {t: self.rows_for(t, way, (rows or {}).get(t)) for t, way in ways.items() if way.top_k == top_k}
            pooled = [example for scored in some.values() for example in scored.examples]
            started = time.monotonic()
            routes = self.routes(some, afresh=known is None)
            routing = time.monotonic() - started
            answered = iter(zip(routes, self.replies(pooled, routes, top_k, known or {}), strict=True))
            seconds = time.monotonic() - started
            for task, scored in some.items():
                own = self.routed(task, ways[task], scored, list(islice(answered, len(scored.examples))))
                share = len(scored.examples) / len(pooled)
                fact = replace(own.score, seconds=round(share * seconds, 3))
                found[task] = replace(own, score=fact, routing_seconds=share * routing)
        return {task: found[task] for task in ways}

    def replies(
        self, examples: list[Example], routes: list[Route], top_k: int, known: Known
    ) -> list[tuple[str, str | None]]:
        """Each answer with the task that gave it. Only those that are not `known` are computed."""
        routes = list(map(best_guess, routes))
        chosen = [route.tasks[0] if route.chosen_task else None for route in routes]
        texts = [
            known.get((task, e)) if task and top_k == 1 else None for task, e in zip(chosen, examples, strict=True)
        ]
        new = [row for row, text in enumerate(texts) if text is None]
        replies = respond(self.loaded, [examples[row] for row in new], [routes[row] for row in new], top_k)
        for row, reply in zip(new, replies, strict=True):
            texts[row], chosen[row] = reply.prediction, chosen[row] or reply.task
        return [(text or "", task) for text, task in zip(texts, chosen, strict=True)]

    def routed(
        self, task: str, way: Way, scored: Scored, answered: list[tuple[Route, tuple[str, str | None]]]
    ) -> Measured:
        run, card = self.run, self.run.cards[task]
        routes, replies = zip(*answered, strict=True)
        answers = Answers(scored.examples, *map(list, zip(*replies, strict=True)))
        before = run.shown(task, way.asking, -2) if len(run.stages) > 1 else None
        is_as_before = before and (before.answers, before.code) == (answers.digest, run.todays_code)
        like = before if before and is_as_before else score_of(card.task, answers.examples, answers.predictions)
        alone = percent_right([route.nearest_label for route in routes], scored.examples) if card.form.labels else None
        right = percent_in_task(task, card.form.labels, routes, answers)
        alike = sorted({each for route in routes if route.chosen_task and len(route.tasks) > 1 for each in route.tasks})
        return Measured(
            self.fact(task, way, scored, answers, like, right_task=right, router_alone=alone), answers, 0, alike
        )

    def known_answers(self) -> Known:
        """By modules that are as they were: with their task named, and with none at the stage before.

        They come from the run's files alone, so that a resumed command computes just what an unbroken one does.
        """
        run, known = self.run, Known()
        is_unchanged = len(run.stages) > 1 and not run.shares_weights
        for task in run.cards if run.has_router else ():
            is_alike = self.loaded.votes(task) == self.loaded.votes(task, is_named=False)
            for fact in (is_unchanged and run.shown(task, ROUTED, -2), is_alike and run.shown(task)):
                if fact and (fact.code, fact.way.top_k) == (run.todays_code, 1) and (answers := run.answers(fact)):
                    rows = zip(answers.sent_to, answers.examples, answers.predictions, strict=True)
                    known |= {(sent_to or task, example): text for sent_to, example, text in rows}
        return known
