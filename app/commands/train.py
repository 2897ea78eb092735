"""train.py's command: its recipes, its checks, and its one call of `lifelong`."""

from collections.abc import Iterator, Sequence

from adapter import Adapters
from app.commands.flags import train_flags
from app.commands.options import TrainOptions
from app.commands.stream import Stream, learn_tasks
from app.commands.summary import print_ending
from app.store.record import TaskRecord
from data import Task
from evaluate import Learnt
from plumbing.console import listed, warn
from plumbing.errors import UserError
from plumbing.process import command
from train import PAPER, AdapterRecipe, fast_recipe, lifelong


def choose_recipe(options: TrainOptions, task: Task, n_examples: int) -> AdapterRecipe:
    return options.overrides.apply(PAPER if options.recipe == "paper" else fast_recipe(task))


def tell_what_changes(old: TaskRecord, new: TaskRecord) -> None:
    """--redo goes by this command's flags and today's files, not by those that the task was first trained with."""
    if changed := old.training.differences(new.training):
        warn(f"{new.task} is trained again, and not as before. It had {changed}")
    if lost := [label for label in old.form.labels if new.form.labels and label not in new.form.labels]:
        warn(f"{new.task} will no longer know {len(lost)} of its labels: {listed(lost)}")
    elif bool(old.form.labels) != bool(new.form.labels):
        warn(f"{new.task} will now have {'closed labels' if new.form.labels else 'open answers, and no labels'}")


def check_start(stream: Stream, start: str) -> None:
    """The adapters to copy have to be there by the time that they are needed, and have the same shape."""
    known = dict(stream.run.records)
    for task, plan in stream.plans.items():
        if plan.record.settings.start_from and start not in known:
            raise UserError(f"{stream.run.folder} will not know {start!r} before {task}. Put it first in --tasks.")
        theirs = known.get(start, plan.record).settings
        known[task] = plan.record
        if theirs.shape and theirs.shape != plan.record.settings.shape:
            flags = "--recipe {} --widths {} {}".format(theirs.recipe_name, *theirs.shape[0])
            raise UserError(f"{task} cannot start from {start}, whose adapters have another shape. Give {flags}.")


def start_learning(stream: Stream) -> Iterator[list[Learnt]]:
    run, options = stream.run, stream.options
    for task, plan in stream.plans.items():
        if task in run.records:
            tell_what_changes(run.records[task], plan.record)
        stream.checkpoint(task)  # one that does not fit is refused before any task is trained
    if options.start_from:
        check_start(stream, options.start_from)

    def start_of(task: str) -> Adapters | None:
        start = stream.plans[task].record.settings.start_from
        return run.learnt(start).adapters if start else None

    tasks = stream.tasks(AdapterRecipe)
    return ([learnt] for learnt in lifelong(run.model, tasks, options.seed, stream.checkpoint_of, start_of))


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        print_ending(learn_tasks(train_flags(argv), choose_recipe, start_learning))  # see `python train.py --help`
