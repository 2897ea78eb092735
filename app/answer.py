"""Answering with a finished run, where the task is named or has to be found."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from app.run.facts import NAMED, PROBE, PROBE_SIZE, ROUTED, ROUTED_PROBE
from app.run.folder import Run
from app.run.older import can_vote, router_of
from app.tasks.builtin import CORPORA
from app.tasks.splits import subset
from data import Example, stable_hash
from evaluate import Learnt, predict
from gpt2 import GPT2, Cache
from plumbing.console import Progress, listed, warn
from plumbing.errors import NoRoom, UserError
from plumbing.process import explained
from route import Router, Verdict, choose_labels, choose_tasks, confidences

BLOCK = 1024  # inputs that are answered at a time
TASKS_IN_MEMORY = 16  # 47 MB each with GPT-2 small, and as much again for a task's own router


class ReplyTuple(NamedTuple):
    prediction: str | None  # None for an input that is empty, or cannot be put to its task
    task: str | None  # None for an empty input, and where LAMOL's question and answer fit no one task
    distance: float | None  # from the mean of the task or its label, if the input was routed


class Reply(ReplyTuple):
    """Programs unpack it into three values, so all else is an attribute."""

    confidence: float | None = None  # from 0 to 1, for a label, or if it was asked for
    is_far: bool = False  # from every label of its task
    reason: str | None = "the input is empty"  # why there is no prediction


Features = dict[tuple[str, int], Tensor]


def router_for(run: Run, model: GPT2, features: Features, tasks: Sequence[str], context_only: bool = False) -> Router:
    router = router_of(model, {task: run.route_statistics(model, task) for task in tasks}, context_only)
    router.features = features
    return router


class LoadedRun:
    """One backbone, and the folder that it reads each task's adapters from. Nothing in the folder is written."""

    def __init__(
        self,
        run: Run,
        model: GPT2,
        in_memory: int = TASKS_IN_MEMORY,
        context_only: bool = False,
        features: Features | None = None,
        read: Callable[[str], Learnt] | None = None,
    ) -> None:
        self.run = run
        self.model = model
        self.context_only = context_only
        self.read_learnt: Callable[[str], Learnt] = lru_cache(in_memory)(read or partial(run.learnt, model))
        self.features = {} if features is None else features  # of the inputs at hand, for all routers
        self.make_router = make_router = partial(router_for, run, model, self.features)
        self.router_of: Callable[[str], Router] = lru_cache(in_memory)(lambda task: make_router([task]))
        self.alike = run.alike
        self.checked: set[str | None] = set()  # the tasks for which an edit of the code has been looked into
        self.lock = threading.Lock()  # the model has only one set of slots, so threads take turns

    @property
    def tasks(self) -> list[str]:
        return list(self.run.cards)

    @property
    def backbone(self) -> str:
        """What load_gpt2() needs to load the stock model."""
        return self.run.model_place

    @explained()
    def learnt(self, task: str) -> Learnt:
        """A task's adapters and form, as `lifelong` yielded them."""
        self.run.require(task)
        return self.read_learnt(task)

    @cached_property
    def router(self) -> Router:
        """Between all tasks."""
        is_alone = len(self.tasks) == 1 and not self.context_only
        return self.router_of(self.tasks[0]) if is_alone else self.make_router(self.tasks, self.context_only)

    @torch.no_grad()
    def by_own_predict(self, tasks: Sequence[str], examples: Sequence[Example]) -> list[str]:
        """A method that answers in its own way is given the tasks that the examples may belong to."""
        method = self.run.method
        hidden = [replace(example, answers=()) for example in examples]
        texts = list(method.module.predict(self.model, list(map(self.learnt, tasks)), hidden)) if examples else []
        if len(texts) != len(examples) or not all(isinstance(text, str) for text in texts):
            raise UserError(f"predict() in {method.path} has to return one text for each example.")
        return texts

    def votes(self, task: str, top_k: int = 1, is_named: bool = True) -> bool:
        """Whether the router has a say in the task's labels."""
        card = self.run.cards[task]
        may_vote = card.form.labels and card.task not in CORPORA and card.settings.vote and self.run.has_router
        return bool(may_vote) and top_k == 1 and can_vote(self.run.route_statistics(self.model, task), is_named)

    def verdicts(self, task: str, examples: Sequence[Example], top_k: int, is_named: bool = True) -> list[Verdict]:
        """Empty, unless the task is answered otherwise than by predict()."""
        if self.run.method.hook("predict"):
            return [Verdict(text) for text in self.by_own_predict([task], examples)]
        if examples and self.votes(task, top_k, is_named):
            return choose_labels(self.model, self.router_of(task), replace(self.learnt(task), name=task), examples)
        return []

    def answer_as(
        self, task: str, examples: Sequence[Example], top_k: int, seed: int | None = None, is_named: bool = True
    ) -> list[str]:
        """Without a seed, top-k draws as it did when the task was scored."""
        seed = self.run.cards[task].settings.seed if seed is None else seed
        with decoding_progress(self.model, len(examples)):
            texts = [verdict.answer for verdict in self.verdicts(task, examples, top_k, is_named)]
            return texts if texts or not examples else predict(self.model, self.learnt(task), examples, top_k, seed)


@contextmanager
def decoding_progress(model: GPT2, n_texts: int) -> Iterator[None]:
    """Count the texts from outside: each batch starts with a cache that is still empty."""
    progress = Progress("  decoded", n_texts, "texts", quiet=True)
    started = [0]

    def count(_model: GPT2, inputs: tuple[object, ...]) -> None:
        for cache in inputs:
            if isinstance(cache, Cache) and not cache.has_prompts:
                progress.update(sum(started), work=started[-1])
                started.append(len(cache.lengths))

    with model.register_forward_pre_hook(count):
        yield
    progress.update(sum(started), work=started[-1])


class Route(NamedTuple):
    """Where an input goes."""

    tasks: tuple[str, ...]  # all that the input could belong to
    distance: float | None = None
    chosen_task: str | None = None  # even if it cannot be told apart from another
    nearest_label: str | None = None  # what the router alone would answer
    any_label: bool = False  # with no task named and no router, the answer is one of all the labels that were seen


def tasks_by_question(run: Run, example: Example) -> tuple[str, ...]:
    """Shared weights need no router. Where the question gives the task away, we can still ask as it was taught."""
    questions = {task: card.form.question for task, card in run.cards.items()}
    tasks = [task for task in questions if questions[task] == example.question or len(questions) == 1]
    varying = [task for task in questions if questions[task] is None]
    tasks = tasks or [task for task in varying if example.question or not run.cards[task].needs_question]
    if not tasks and not example.question and not run.method.hook("predict"):
        raise UserError(f"{run.folder} tells its tasks apart by their questions. Give one, or give --task.")
    return tuple(tasks)


def find_routes(
    loaded: LoadedRun, examples: Sequence[Example], weigh: Callable[..., Tensor] | None = None
) -> list[Route]:
    if not loaded.run.has_router or not examples:
        return [Route(tasks_by_question(loaded.run, example), any_label=True) for example in examples]
    routes = []
    router = loaded.router
    cards = loaded.run.cards
    shortlists = router.shortlists(examples)
    choices = choose_tasks(
        loaded.model, lambda task: replace(loaded.learnt(task), name=task), examples, shortlists, weigh
    )
    for example, (nearest, *_others), (task, _, distance) in zip(examples, shortlists, choices, strict=True):
        twins = {other for pair in loaded.alike.get(router.view_of(example), []) if task in pair for other in pair}
        able = sorted(twin for twin in twins if example.question or not cards[twin].needs_question)
        label = cards[nearest.task].form.labels[nearest.label] if nearest.label >= 0 else None
        routes.append(Route(tuple(able or [task]), distance, task, label))
    return routes


def as_any_of(loaded: LoadedRun, tasks: tuple[str, ...]) -> Learnt:
    """How to ask shared weights that are not told the task."""
    forms = {task: card.form for task, card in loaded.run.cards.items()}
    longest = max(forms, key=lambda task: forms[task].answer_limit)
    name = tasks[0] if len(tasks) == 1 else longest
    form = forms[name] if len(tasks) == 1 else replace(forms[name], question=None, question_first=False, labels=())
    if all(forms[task].labels for task in tasks or forms):
        labels = dict.fromkeys(label for other in forms.values() for label in other.labels)
        limit = max(other.answer_limit for other in forms.values() if other.labels)
        form = replace(form, labels=tuple(labels), answer_limit=limit)
    return replace(loaded.learnt(name), form=form)


def why_not(model: GPT2, learnt: Learnt, example: Example, needs_question: bool) -> str | None:
    """Why an example cannot be answered, if it cannot."""
    if needs_question and not example.question:
        return f"{learnt.name} needs a question. Give one with --question"
    try:
        learnt.form.encode(model, replace(example, context=""))
    except NoRoom:
        return "the question is too long for the model. Shorten it, or move most of it into the context"
    return None


def respond_to_group(
    loaded: LoadedRun, examples: list[Example], route: Route, top_k: int, seed: int | None, confidence: bool | None
) -> list[Reply]:
    """To examples that all take this route."""
    model = loaded.model
    cards = loaded.run.cards
    tasks = route.tasks
    is_named = route.distance is None  # and then nothing that is learnt later may change its reply
    replies = [Reply(None, tasks[0] if len(tasks) == 1 else None, None) for _ in examples]
    if len(tasks) > 1 and not route.any_label:
        for reply in replies:
            reply.reason = f"{' and '.join(tasks)} cannot be told apart by their inputs. Name one with --task"
        return replies
    learnt = as_any_of(loaded, tasks) if route.any_label else replace(loaded.learnt(tasks[0]), name=tasks[0])
    for reply, example in zip(replies, examples, strict=True):
        reply.reason = why_not(model, learnt, example, len(tasks) == 1 and cards[tasks[0]].needs_question)
    rows = [row for row, reply in enumerate(replies) if not reply.reason]
    asked = [examples[row] for row in rows]
    answers_itself = loaded.run.method.hook("predict")
    if route.any_label and answers_itself:
        texts = loaded.by_own_predict(tasks or loaded.tasks, asked)
    elif route.any_label:
        with decoding_progress(model, len(asked)):
            texts = predict(model, learnt, asked, top_k, cards[learnt.name].settings.seed if seed is None else seed)
    else:
        texts = loaded.answer_as(tasks[0], asked, top_k, seed, is_named)
    for row, text in zip(rows, texts, strict=True):
        owners = tasks if len(tasks) == 1 else [task for task in tasks if text in cards[task].form.labels]
        replies[row] = Reply(text, owners[0] if len(owners) == 1 else None, None)
        replies[row].reason = None
    if asked and not answers_itself and (confidence or (confidence is None and learnt.form.labels)):
        router = (loaded.router_of(tasks[0]) if is_named else loaded.router) if loaded.run.has_router else None
        answered = [replace(example, answers=(text,)) for example, text in zip(asked, texts, strict=True)]
        far = loaded.router_of(tasks[0]).is_far(asked) if router and learnt.form.labels else [False] * len(asked)
        for row, value, is_far in zip(rows, confidences(model, router, learnt, answered), far, strict=True):
            replies[row].confidence, replies[row].is_far = value, is_far
    return replies


def respond(
    loaded: LoadedRun,
    examples: Sequence[Example],
    routes: Sequence[Route],
    top_k: int,
    seed: int | None = None,
    confidence: bool | None = False,  # None is for labels alone
) -> list[Reply]:
    """Each task's examples are one batch."""
    groups: dict[tuple[tuple[str, ...], bool], list[int]] = {}
    for row, route in enumerate(routes):
        groups.setdefault((route.tasks, route.any_label), []).append(row)
    replies = {}
    for rows in groups.values():
        found = respond_to_group(loaded, [examples[row] for row in rows], routes[rows[0]], top_k, seed, confidence)
        for row, reply in zip(rows, found, strict=True):
            replies[row] = Reply(reply.prediction, reply.task, routes[row].distance if reply.task else None)
            vars(replies[row]).update(vars(reply))
    return [replies[row] for row in range(len(examples))]


def best_guess(route: Route) -> Route:
    """Where ask.py would refuse to choose between tasks that are too alike, the router's best choice is scored."""
    return route._replace(tasks=(route.chosen_task,)) if route.chosen_task and len(route.tasks) > 1 else route


def n_changed(loaded: LoadedRun, task: str, is_named: bool) -> int | None:
    """Of a few answers that other code gave. None if there is none to ask again."""
    run = loaded.run
    scores = (run.shown(task, asking) for asking in [ROUTED_PROBE, ROUTED] * (not is_named) + [PROBE, NAMED])
    greedy = [score for score in scores if score and score.way.top_k == 1]
    if (greedy[0].code if greedy else run.cards[task].trained_by) == run.todays_code:
        return 0
    for score in greedy:
        if answers := run.answers(score):
            examples = subset(list(answers.examples), PROBE_SIZE)
            before = dict(zip(answers.examples, answers.predictions, strict=True))
            routes = find_routes(loaded, examples) if ROUTED in score.way.asking else [Route((task,))] * len(examples)
            replies = respond(loaded, examples, list(map(best_guess, routes)), top_k=1)
            return sum(before[e] != (reply.prediction or "") for e, reply in zip(examples, replies, strict=True))
    return None


def look_into_edits(loaded: LoadedRun, named: str | None) -> None:
    """Stored weights load into any code of the same shapes, and may then answer otherwise."""
    if named in loaded.checked:
        return
    loaded.checked.add(named)
    counts = {}
    for task in [named] if named else loaded.tasks:
        with suppress(UserError):  # a damaged task is left until it is used
            counts[task] = n_changed(loaded, task, is_named=bool(named))
    if unknown := [task for task, n in counts.items() if n is None]:
        warn(
            f"the code has changed since {listed(unknown)} was trained, and no stored answers can show if that matters"
        )
    if nearly := [task for task, n in counts.items() if n == 1]:
        warn(f"the code has changed, and one answer of {listed(nearly)} with it. That may be only a near tie")
    if changed := [task for task, n in counts.items() if n and n > 1]:
        warn(
            f"answers may be worse, since the code has changed, and no longer computes what it did for "
            f"{listed(changed)}. Undo the edit, or see what it does with evaluate.py"
        )


def as_example(*parts: str | None) -> Example | None:
    """From a context and a question. None for an empty input, and a lone question is the context."""
    texts = [part.strip() for part in parts if part and part.strip()]
    return Example(texts[0], "".join(texts[1:]), ()) if texts else None


def reply_to(
    loaded: LoadedRun, given: Sequence[Example | None], task: str | None, top_k: int, seed: int | None, confidence: bool
) -> list[Reply]:
    """In blocks, since routing and choosing among labels take memory for each input and label."""
    examples = list(filter(None, given))
    found: list[Reply] = []
    progress = Progress("  answered", len(examples), "inputs", quiet=True)
    for start in range(0, len(examples), BLOCK):
        block = examples[start : start + BLOCK]
        block_seed = stable_hash(seed, start) if start else seed  # or each block would have the same draws
        with loaded.lock:
            look_into_edits(loaded, task)
            loaded.features.clear()
            routes = [Route((task,))] * len(block) if task else find_routes(loaded, block)
            found += respond(loaded, block, routes, top_k, block_seed, confidence or None)
        if len(examples) > BLOCK:
            progress.update(len(found), len(block))
    replies = iter(found)
    return [next(replies) if example else Reply(None, None, None) for example in given]
