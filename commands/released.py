"""Released functions that nothing here calls any more. plumbing/moved.py hands them to the programs that do."""

import inspect
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from adapter import Adapters, plugged_in
from commands.ask import baseline_tasks
from commands.lamol import choose_recipe as choose_lamol_recipe
from commands.lamol import plan_stage, read_earlier
from commands.metadata import read_adapters, read_form, read_recipe
from commands.tasks import own_settings, task_of, wanted_metadata
from commands.train import choose_recipe, plan_task
from data import Encoded, Example, Form, stable_hash
from evaluate import answer
from gpt2 import GPT2, Cache
from lamol import Earlier, LamolRecipe, draw_examples, encode_replay, fit_all, write_examples
from plumbing.adapter_run import AdapterRun
from plumbing.checkpoint import Checkpoint
from plumbing.devices import seeded
from plumbing.files import read_text, tensor_digest, text_digest
from plumbing.model_run import ModelRun, count_replay
from plumbing.run import Run
from plumbing.stored import Metadata
from preview import estimate_time
from route import N_TEXTS, VIEWS, mean_states, route_statistics
from train import AdapterRecipe, Recipe, fit


def run_card(
    self: Run, task: str, flags: Namespace, recipe: dict[str, Any], trained_on: dict[str, Any], code: str = ""
) -> Metadata:
    return wanted_metadata(self, task, flags, recipe, trained_on) | {"code": code}


def run_overrides(self: Run, task: str, flags: Namespace) -> dict[str, Any]:
    return own_settings(self, task, flags)


def code_digest(definition: type) -> str:
    return text_digest(read_text(Path(inspect.getfile(definition))))


def foresee(model: GPT2, card: Metadata, examples: list[Encoded], passes: float) -> None:
    estimate_time(model, card["task"], examples, read_recipe(card, Recipe), card["answer_limit"], passes)


# From gpt2.py, for a program that runs the blocks itself, or looks into the cache


def columns_filled(cache: Cache) -> int:
    return max(cache.lengths.tolist(), default=0) if cache.has_prompts else 0


def columns_visible(cache: Cache) -> Tensor:
    return torch.arange(cache.width, device=cache.lengths.device) <= cache.lengths.view(-1, 1, 1, 1)


def replace_layers(cache: Cache, store: Tensor) -> None:
    cache.layers = list(store)


def joined_layers(cache: Cache) -> Tensor:
    """The layers become views of the one tensor, so that what is written to it counts."""
    replace_layers(cache, store := torch.stack(cache.layers))
    return store


cache_filled = property(columns_filled, lambda cache, columns: cache.advance())  # after the blocks: filled += S
cache_store = property(joined_layers, replace_layers)
cache_visible = property(columns_visible)


# From route.py

DEPTH = 1 / 3


def features(model: GPT2, texts: Sequence[str]) -> Tensor:
    return mean_states(model, texts)[:, 1]


def statistics(model: GPT2, examples: Sequence[Example]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for view, text_of in VIEWS.items():
        x = features(model, sorted(set(map(text_of, examples)), key=stable_hash)[:N_TEXTS])
        found |= {f"{view}.mean": x.mean(0), f"{view}.covariance": x.T.cov(correction=0)}
    return found


# From train.py


@dataclass(frozen=True)
class Lesson:
    examples: list[Example]
    encoded: list[Encoded]
    checkpoint: Checkpoint


def make_card(run: AdapterRun, task: str, flags: Namespace, trained_on: dict[str, Any]) -> Metadata:
    return wanted_metadata(run, task, flags, asdict(choose_recipe(flags, task, trained_on["examples"])), trained_on)


def prepare(model: GPT2, run: AdapterRun, task: str, flags: Namespace) -> Lesson:
    plan, checkpoint = plan_task(model, run, task, flags)
    return Lesson(list(plan.task.examples), plan.encoded(model), checkpoint)


def learn(model: GPT2, run: AdapterRun, task: str, flags: Namespace, lesson: Lesson) -> None:
    recipe, seed = choose_recipe(flags, task, len(lesson.examples)), stable_hash(flags.seed, task)
    if lesson.checkpoint.resumable:
        recipe = read_recipe(lesson.checkpoint.metadata, AdapterRecipe)
    stored = route_statistics(model, task_of(task, lesson.examples, lesson.checkpoint.metadata))
    with seeded(seed, model.device):
        adapters = Adapters(model, recipe.widths, recipe.normalize, recipe.up_std)
    adapters.freeze_lowest(recipe.untrained)
    with plugged_in(model, adapters):
        fit(model, lesson.encoded, recipe, seed, lesson.checkpoint)
    if tensor_digest(model.state_dict()) != run.backbone:
        raise RuntimeError(f"training {task} changed the backbone, which has to stay frozen")
    run.save_adapter(adapters.state_dict(), stored, lesson.checkpoint)


# From evaluate.py and ask.py


def select(model: GPT2, run: Run, task: str) -> AbstractContextManager[None]:
    return plugged_in(model, read_adapters(model, run, task))


def answer_as(model: GPT2, card: Metadata, examples: Sequence[Example], top_k: int) -> list[str]:
    form, seed = read_form(card), stable_hash(card["settings"]["seed"], card["task"], "answers")
    return answer(model, form.encode(model, examples), form.answer_limit, top_k, seed, form.labels)


def find_tasks(loaded: Any, examples: Sequence[Example]) -> Sequence[tuple[str | None, float | None]]:
    if not isinstance(loaded.run, ModelRun):
        return loaded.router(examples)
    fitting = [baseline_tasks(loaded.run, example) for example in examples]
    return [(tasks[0] if len(tasks) == 1 else None, None) for tasks in fitting]


def any_task(cards: dict[str, Metadata]) -> Metadata:
    card = max(cards.values(), key=lambda card: card["answer_limit"])
    return card | {"labels": None, "question": None, "settings": card["settings"] | {"question_first": False}}


# From lamol.py


def sampled_examples(model: GPT2, earlier: list[Metadata], n: int, seed: int) -> Iterator[Any]:
    tasks = [Earlier(card["task"], Form(card["question"], False, 0), card["longest"]) for card in earlier]
    return write_examples(model, tasks, n, seed)


def real_examples(model: GPT2, run: ModelRun, earlier: list[Metadata], n: int, seed: int) -> Iterator[Any]:
    return draw_examples(model, [read_earlier(run, card, with_examples=True) for card in earlier], n, seed)


def replay(model: GPT2, run: ModelRun, checkpoint: Checkpoint, recipe: LamolRecipe, n: int, seed: int) -> list[Any]:
    if not run.has_replay(checkpoint):
        earlier = list(run.metadata.values())
        rows = real_examples(model, run, earlier, n, seed) if recipe.real else sampled_examples(model, earlier, n, seed)
        run.save_replay(checkpoint, rows)
    return run.load_replay(checkpoint)


def make_stage_card(
    run: ModelRun, task: str, flags: Namespace, trained_on: dict[str, Any], stage_size: int
) -> Metadata:
    recipe = choose_lamol_recipe(flags, task, stage_size)
    return wanted_metadata(run, task, flags, asdict(recipe), trained_on) | {"stage_size": stage_size}


def prepare_stage(
    model: GPT2, run: ModelRun, tasks: list[str], flags: Namespace
) -> tuple[list[Encoded], list[Metadata]]:
    stage = plan_stage(model, run, tasks, flags)
    return [example for plan in stage for example in plan.encoded(model)], [plan.metadata for plan in stage]


def learn_stage(model: GPT2, run: ModelRun, flags: Namespace, examples: list[Encoded], cards: list[Metadata]) -> None:
    tasks, checkpoint = [card["task"] for card in cards], run.stage_checkpoint(cards, flags.redo)
    recipe, seed = read_recipe(cards[0], LamolRecipe), stable_hash(flags.seed, *tasks)
    if run.tasks and (n := round(recipe.gamma * len(examples))):
        rows = replay(model, run, checkpoint, recipe, n, seed)
        examples = examples + encode_replay(model, rows, recipe.one_pass)
        cards = [card | {"replay": count_replay(card["task"], rows, n)} for card in cards]
    fit_all(model, examples, recipe, seed, checkpoint)
    run.save_model(model, cards, checkpoint)
