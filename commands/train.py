"""train.py's command: learn what the run lacks, store each task, and check that the earlier ones are retained."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from commands.evaluate import check_retention, ensure_routed, ensure_score
from commands.metadata import check_designs, design_of, read_adapters
from commands.tasks import (
    MIN_OWN_STEPS,
    MIN_STEPS,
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
from plumbing.adapter_run import AdapterRun
from plumbing.checkpoint import Checkpoint
from plumbing.corpora import CORPORA
from plumbing.files import tensor_digest
from plumbing.flags import train_flags
from plumbing.process import UserError, command, explained, listed, warn
from plumbing.stored import Metadata, differences
from plumbing.table import print_ending
from plumbing.workers import workers
from preview import estimate_time
from route import route_statistics
from train import FAST, FAST_BY_TASK, PAPER, AdapterRecipe, lifelong


def choose_recipe(flags: Namespace, task: str, n_examples: int) -> AdapterRecipe:
    recipe = PAPER if flags.recipe == "paper" else FAST_BY_TASK.get(task, FAST)
    return adjust(recipe, flags, n_examples, MIN_STEPS if task in CORPORA else MIN_OWN_STEPS)


def tell_what_changes(old: Metadata, new: Metadata) -> None:
    """--redo goes by this command's flags and today's files, not by those that the task was first trained with."""
    if changed := differences(old, new):
        warn(f"{new['task']} is trained again, and not as before. It had {changed}")
    if lost := [label for label in old["labels"] or () if new["labels"] and label not in new["labels"]]:
        warn(f"{new['task']} will no longer know {len(lost)} of its labels: {listed(lost)}")
    elif bool(old["labels"]) != bool(new["labels"]):
        warn(f"{new['task']} will now have {'closed labels' if new['labels'] else 'open answers, and no labels'}")


def plan_task(model: GPT2, run: AdapterRun, task: str, flags: Namespace) -> tuple[Plan[AdapterRecipe], Checkpoint]:
    examples, trained_on, form = read_task(model, run, task, flags)
    recipe, settings = recipe_to_resume(run, task, flags, choose_recipe(flags, task, len(examples)))
    metadata = wanted_metadata(run, task, flags, settings, trained_on) | form
    metadata["design"] = design_of(model, recipe.widths, recipe.normalize)
    plan = Plan(task_of(task, examples, metadata), recipe, metadata)
    if task in run.metadata:
        tell_what_changes(run.metadata[task], metadata)
    if run.is_own(task):  # frozen weights need no gradient, so going back costs little more than going forward
        estimate_time(model, task, plan.encoded(model), recipe, form["answer_limit"], passes=2.5)
    return plan, run.checkpoint(metadata, redo=task in flags.redo)


def check_start(run: AdapterRun, start: str, planned: dict[str, Metadata]) -> None:
    """The adapters to copy have to be there by the time that they are needed, and have the same shape."""
    known = dict(run.metadata)
    for task, metadata in planned.items():
        if task != start and start not in known:
            raise UserError(f"{run.folder} will not know {start!r} before {task}. Put it first in --tasks.")
        known[task] = metadata
        theirs = known[start]["settings"]
        if any(theirs[key] != metadata["settings"][key] for key in ("widths", "normalize")):
            flags = "--recipe {} --widths {} {}".format(theirs["recipe"], *theirs["widths"])
            raise UserError(f"{task} cannot start from {start}, whose adapters have another shape. Give {flags}.")


def learn_and_store(model: GPT2, run: AdapterRun, seed: int, plan: Plan[AdapterRecipe], checkpoint: Checkpoint) -> None:
    name, statistics = plan.task.name, route_statistics(model, plan.task)
    start, checkpoint.curve = plan.metadata["settings"].get("start_from"), curve_for(model, run, plan)
    adapters = read_adapters(model, run, start) if start else None
    with advising_a_lower_rate(plan.recipe, name):
        [learnt] = lifelong(model, [(plan.task, plan.recipe)], seed, {name: checkpoint}, adapters)
    if tensor_digest(model.state_dict()) != run.backbone:
        raise RuntimeError(f"training {name} changed the backbone, which has to stay frozen")
    assert learnt.adapters
    run.save_adapter(learnt.adapters.state_dict(), statistics, checkpoint)


def stream(model: GPT2, run: AdapterRun, flags: Namespace) -> None:
    """Do whatever the run has not finished. Starting, resuming and adding a task are all this one path."""
    # Planned in advance, so that a fault in the last task shows before the first is trained.
    plans = {task: plan_task(model, run, task, flags) for task in run.unfinished(flags.tasks, flags.redo)}
    if flags.start_from:
        check_start(run, flags.start_from, {task: plan.metadata for task, (plan, _) in plans.items()})
    check_designs(model, run, flags.redo)
    for task in flags.tasks:
        if task in plans:
            learn_and_store(model, run, flags.seed, *plans[task])
        else:  # and say so if this command would have trained it differently
            trained_on = data_now(run, task, flags)
            recipe = choose_recipe(flags, task, trained_on["examples"])
            run.skip(wanted_metadata(run, task, flags, asdict(recipe), trained_on))
        with run.results.written_once():
            ensure_score(model, run, task, flags.split, flags.top_k)
            if run.results.awaits_stage(task):
                run.results.add_stage({earlier: check_retention(model, run, earlier) for earlier in run.tasks[:-1]})
            ensure_routed(model, run)


@explained()
def learn_tasks(flags: Namespace) -> AdapterRun:
    with workers(flags.device) as device:
        run = AdapterRun(flags.out, flags.data_dir)
        check_inputs(run, flags)
        model = load_gpt2(run.model_place(flags.model), device)
        with run.open(model, flags.redo):
            stream(model, run, flags)
    return run


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        print_ending(learn_tasks(train_flags(argv)))  # see `python train.py --help`
