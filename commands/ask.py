"""Answering with a finished run, where the task is named or has to be found. ask.py is the way in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

from commands.metadata import read_form, read_learnt
from data import Example
from evaluate import Learnt, predict
from gpt2 import GPT2
from plumbing.inputs import Reply
from plumbing.model_run import ModelRun
from plumbing.process import UserError
from plumbing.run import Run
from route import Router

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


def baseline_tasks(run: Run, example: Example) -> list[str]:
    """LAMOL has no adapter to choose. Where the question gives the task away, we can still ask as it was taught."""
    questions = {task: metadata["question"] for task, metadata in run.metadata.items()}
    tasks = [task for task in questions if questions[task] == example.question or len(questions) == 1]
    tasks = tasks or [task for task in questions if example.question and questions[task] is None]
    if not tasks and not example.question:
        raise UserError(f"{run.folder} tells its tasks apart by their questions. Give one, or give --task.")
    return tasks


def longest_answers(run: Run) -> str:
    return max(run.metadata, key=lambda task: run.metadata[task]["answer_limit"])


def respond(
    loaded: LoadedRun, examples: Sequence[Example], task: str | None, top_k: int, seed: int | None
) -> list[Reply]:
    """Each task's examples are one batch. Without a seed, top-k draws as it did when the task was scored."""
    run, routes = loaded.run, list[tuple[str | None, float | None]]([(task, None)] * len(examples))
    if examples and not task and isinstance(run, ModelRun):
        routes = [
            (tasks[0] if len(tasks) == 1 else None, None) for tasks in map(partial(baseline_tasks, run), examples)
        ]
    elif examples and not task:
        routes = list(loaded.router(examples))
    predictions: dict[int, str] = {}
    for name in dict.fromkeys(name for name, _ in routes):
        metadata = run.metadata[name or longest_answers(run)]
        rows = [i for i, (chosen, _) in enumerate(routes) if chosen == name]
        if name:
            learnt, rows = (
                loaded.learnt(name),
                [i for i in rows if examples[i].question or not metadata["needs_question"]],
            )
        else:  # with room for any answer, and with nothing else assumed
            form = replace(read_form(metadata), question=None, question_first=False, labels=())
            learnt = Learnt(metadata["task"], form, None)
        draws = metadata["settings"]["seed"] if seed is None else seed
        predictions |= zip(rows, predict(loaded.model, learnt, [examples[i] for i in rows], top_k, draws), strict=True)
    return [Reply(predictions.get(i), *route) for i, route in enumerate(routes)]
