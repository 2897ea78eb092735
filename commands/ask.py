"""Answering with a finished run, where the task is named or has to be found. ask.py is the way in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from commands.metadata import read_form, read_learnt
from data import Example, encode_one
from evaluate import Learnt, predict
from gpt2 import GPT2
from plumbing.inputs import Reply
from plumbing.model_run import ModelRun
from plumbing.process import NoRoom, UserError
from plumbing.run import Run
from route import Router, confidences, decide

TASKS_IN_MEMORY = 16  # 47 MB each, with GPT-2 small


@dataclass
class LoadedRun:
    """One backbone, and the folder that it reads each task's adapters from. Nothing in the folder is written."""

    model: GPT2
    run: Run

    def __post_init__(self) -> None:
        self.learnt: Callable[[str], Learnt] = lru_cache(TASKS_IN_MEMORY)(partial(read_learnt, self.model, self.run))

    @property
    def tasks(self) -> list[str]:
        return list(self.run.metadata)

    @cached_property
    def router(self) -> Router:
        return Router(self.model, self.run.route_statistics())


class Route(NamedTuple):
    """Where an input goes."""

    tasks: tuple[str, ...]  # one, but for a baseline all that the input could belong to
    distance: float | None = None
    label: str | None = None  # the answer, if routing has settled that too
    nearest_label: str | None = None
    any_label: bool = False  # a baseline that is not told the task chooses among all the labels that it has seen


def baseline_tasks(run: Run, example: Example) -> tuple[str, ...]:
    """LAMOL has no adapter to choose. Where the question gives the task away, we can still ask as it was taught."""
    questions = {task: metadata["question"] for task, metadata in run.metadata.items()}
    tasks = [task for task in questions if questions[task] == example.question or len(questions) == 1]
    tasks = tasks or [task for task in questions if example.question and questions[task] is None]
    if not tasks and not example.question:
        raise UserError(f"{run.folder} tells its tasks apart by their questions. Give one, or give --task.")
    return tuple(tasks)


def find_routes(loaded: LoadedRun, examples: Sequence[Example]) -> list[Route]:
    if isinstance(loaded.run, ModelRun) or not examples:
        return [Route(baseline_tasks(loaded.run, example), any_label=True) for example in examples]
    choices = decide(loaded.router, loaded.learnt, examples)
    return [Route((choice.task,), choice.distance, choice.label, choice.nearest_label) for choice in choices]


def way_to_ask(loaded: LoadedRun, tasks: tuple[str, ...], any_label: bool) -> Learnt:
    if not any_label:
        return loaded.learnt(tasks[0])
    forms = {task: read_form(metadata) for task, metadata in loaded.run.metadata.items()}
    longest = max(forms, key=lambda task: forms[task].answer_limit)
    name = tasks[0] if len(tasks) == 1 else longest
    form = forms[name] if len(tasks) == 1 else replace(forms[name], question=None, question_first=False, labels=())
    if all(forms[task].labels for task in tasks or forms):
        labels = dict.fromkeys(label for other in forms.values() for label in other.labels)
        limit = max(other.answer_limit for other in forms.values() if other.labels)
        form = replace(form, labels=tuple(labels), answer_limit=limit)
    return Learnt(name, form, None)


def why_not(model: GPT2, learnt: Learnt, example: Example, needs_question: bool) -> str | None:
    """Why an example cannot be answered, if it cannot."""
    if needs_question and not example.question:
        return f"{learnt.name} needs a question. Give one with --question"
    try:
        encode_one(model, replace(example, context=""), learnt.form.answer_limit, False, learnt.form.gen_first)
    except NoRoom:
        return "the question is too long for the model. Shorten it, or move most of it into the context"
    return None


def respond(
    loaded: LoadedRun,
    examples: Sequence[Example],
    routes: Sequence[Route],
    top_k: int,
    seed: int | None = None,
    with_confidence: bool = False,
) -> list[Reply]:
    """Each task's examples are one batch. Without a seed, top-k draws as it did when the task was scored."""
    model, metadata, replies = loaded.model, loaded.run.metadata, {}
    groups: dict[tuple[tuple[str, ...], bool], list[int]] = {}
    for row, route in enumerate(routes):
        groups.setdefault((route.tasks, route.any_label), []).append(row)
    for (tasks, any_label), rows in groups.items():
        learnt, named = way_to_ask(loaded, tasks, any_label), len(tasks) == 1
        name = tasks[0] if named else learnt.name
        reasons = {i: why_not(model, learnt, examples[i], named and metadata[name]["needs_question"]) for i in rows}
        texts = {i: routes[i].label or "" for i in rows if not reasons[i]}
        undecided = [i for i in texts if not routes[i].label or top_k > 1]
        draws = metadata[name]["settings"]["seed"] if seed is None else seed
        texts |= zip(undecided, predict(model, learnt, [examples[i] for i in undecided], top_k, draws), strict=True)
        for i in rows:
            owners = tasks if named else [task for task in tasks if texts.get(i) in (metadata[task]["labels"] or ())]
            replies[i] = Reply(texts.get(i), owners[0] if len(owners) == 1 else None, routes[i].distance)
            replies[i].reason = reasons[i]
        if with_confidence and texts:
            router = None if isinstance(loaded.run, ModelRun) else loaded.router
            answered = [replace(examples[i], answers=(text,)) for i, text in texts.items()]
            for i, value in zip(texts, confidences(model, router, replace(learnt, name=name), answered), strict=True):
                replies[i].confidence = value
    return [replies[row] for row in range(len(examples))]
