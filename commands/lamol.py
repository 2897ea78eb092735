"""lamol.py's command: learn what the run lacks, store the model and the replay, and score every task at every stage."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from commands.evaluate import ensure_routed, ensure_score, load_split
from commands.metadata import read_form
from commands.tasks import (
    Plan,
    adjust,
    advising_a_lower_rate,
    check_inputs,
    curve_for,
    data_now,
    read_task,
    recipe_to_resume,
    task_of,
    wanted_metadata,
)
from gpt2 import GPT2, load_gpt2
from lamol import FAST, MIN_STEPS, PAPER, Earlier, LamolRecipe, all_at_once, lifelong
from plumbing.flags import lamol_flags
from plumbing.model_run import ModelRun, count_replay
from plumbing.process import command
from plumbing.stored import Metadata
from plumbing.table import print_ending
from plumbing.workers import workers
from preview import estimate_time
from train import FAST_BY_TASK

Stage = list[Plan[LamolRecipe]]  # only the upper bound has several tasks in one


def choose_recipe(flags: Namespace, task: str, n_examples: int) -> LamolRecipe:
    recipe = PAPER if flags.recipe == "paper" else FAST
    if recipe is FAST and (rival := FAST_BY_TASK.get(task)):  # to be fair, the adapters' saving and their steps
        recipe = replace(recipe, question_first=rival.question_first)
        if flags.method != "multitask":  # whose tasks all share one schedule
            recipe = replace(recipe, epochs=rival.epochs, batch_size=rival.batch_size)
    if flags.method != "lamol":
        recipe = replace(recipe, lm_weight=0.0, gamma=0.0)
    return adjust(recipe, flags, n_examples, MIN_STEPS)


def plan_stage(model: GPT2, run: ModelRun, tasks: list[str], flags: Namespace) -> Stage:
    loaded, stage = {task: read_task(model, run, task, flags) for task in tasks}, []
    size = sum(len(examples) for examples, *_ in loaded.values())
    recipe, settings = recipe_to_resume(run, tasks[0], flags, choose_recipe(flags, tasks[0], size))
    for task, (examples, trained_on, form) in loaded.items():
        if task != tasks[0]:  # they share a recipe, but for the place of the question
            named = Namespace(**vars(flags) | {"recipe": settings["recipe"]})
            recipe = replace(recipe, question_first=choose_recipe(named, task, size).question_first)
        metadata = wanted_metadata(run, task, flags, settings | asdict(recipe), trained_on) | form
        stage.append(plan := Plan(task_of(task, examples, metadata), recipe, metadata))
        encoded = plan.encoded(model)
        metadata |= {"stage_size": size, "longest": max(len(example.prompt + example.answer) for example in encoded)}
        if run.is_own(task):  # every weight gets a gradient, and every token its logits
            estimate_time(model, task, encoded, recipe, form["answer_limit"], passes=5)
    return stage


def read_earlier(run: ModelRun, metadata: Metadata, with_examples: bool) -> Earlier:
    examples = load_split(run, metadata["task"], "train")[0] if with_examples else []
    return Earlier(metadata["task"], read_form(metadata), metadata["longest"], examples)


def learn_and_store(model: GPT2, run: ModelRun, flags: Namespace, stage: Stage) -> None:
    metadata, tasks = [plan.metadata for plan in stage], [(plan.task, plan.recipe) for plan in stage]
    (task, recipe), checkpoint = tasks[0], run.stage_checkpoint(metadata, flags.redo)
    checkpoint.curve = curve_for(model, run, stage[0])
    n_replayed = round(recipe.gamma * len(task.examples))

    def keep(replay: Iterator[Any]) -> list[Any]:
        """A resumed stage reads its replay back from the file, and then none is made."""
        if not run.has_replay(checkpoint):
            run.save_replay(checkpoint, replay)
        rows = run.load_replay(checkpoint)
        metadata[0] = metadata[0] | {"replay": count_replay(task.name, rows, n_replayed)}
        return rows

    with advising_a_lower_rate(recipe, task.name):
        if len(tasks) > 1:
            all_at_once(model, tasks, flags.seed, checkpoint)
        else:
            with_examples = recipe.real and n_replayed > 0 and not run.has_replay(checkpoint)
            earlier = [read_earlier(run, learnt, with_examples) for learnt in run.metadata.values()]
            next(lifelong(model, tasks, flags.seed, {task.name: checkpoint}, earlier, keep))
    run.save_model(model, metadata, checkpoint)


def score_all(model: GPT2, run: ModelRun, flags: Namespace) -> None:
    """Training moves the weights that every task uses, so every stage has to score them all."""
    with run.results.written_once():
        for task in run.tasks:
            ensure_score(model, run, task, flags.split, flags.top_k)
        if run.tasks and run.results.awaits_stage(run.tasks[-1]):
            run.results.add_stage({})
        ensure_routed(model, run)


def stream(model: GPT2, run: ModelRun, flags: Namespace) -> None:
    new = run.unfinished(flags.tasks, flags.redo)
    names = [new] if new and flags.method == "multitask" else [[task] for task in new]
    stages = [plan_stage(model, run, tasks, flags) for tasks in names]
    for task in flags.tasks:
        if task not in new:
            recipe = choose_recipe(flags, task, run.metadata[task]["stage_size"])
            run.skip(wanted_metadata(run, task, flags, asdict(recipe), data_now(run, task, flags)))
    score_all(model, run, flags)  # whatever a stopped command left unscored, before its weights are gone
    for stage in stages:
        learn_and_store(model, run, flags, stage)
        score_all(model, run, flags)


def main(argv: Sequence[str] | None = None) -> None:
    with command(), workers((flags := lamol_flags(argv)).device) as device:  # see `python lamol.py --help`
        run = ModelRun(flags.out, flags.data_dir, flags.method)
        check_inputs(run, flags)
        model = load_gpt2(run.model_place(flags.model), device)
        with run.open(model):
            stream(model, run, flags)
        print_ending(run)
