"""From a training command's flags to tasks and recipes. All is read and checked before anything is trained."""

import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Generic

import torch
import torch.nn.functional as F

from commands.metadata import AnyRecipe, read_form, read_recipe, task_form, training_metadata
from data import Encoded, Example, Task, batches, encode_one, stable_hash, units
from gpt2 import GPT2
from plumbing.checkpoint import read_checkpoint
from plumbing.corpora import CORPORA, CannotScore
from plumbing.curves import Curve, curve_path
from plumbing.files import text_digest, with_advice
from plumbing.own_tasks import OwnSource
from plumbing.process import Diverged, NoRoom, UserError, listed, say, warn
from plumbing.products import rounding
from plumbing.run import AnySource, Run
from plumbing.stored import Metadata, differences
from plumbing.task_names import same_name
from train import Recipe

MIN_STEPS, MIN_OWN_STEPS, MIN_BATCH_SIZE = 100, 500, 4  # a built-in task is small only for a quick look


@dataclass(frozen=True)
class Plan(Generic[AnyRecipe]):
    task: Task
    recipe: AnyRecipe
    metadata: Metadata  # to be stored with the weights

    def encoded(self, model: GPT2, examples: Sequence[Example] = ()) -> list[Encoded]:
        """For a look ahead. Unlike training's own encoding, it warns of nothing."""
        form = read_form(self.metadata)
        return [
            encode_one(model, e, form.answer_limit, form.question_first, form.gen_first)
            for e in examples or self.task.examples
        ]


def command_digest(flags: Namespace) -> str:
    """By this a run knows the command that was stopped, also if a release with fewer flags wrote it."""
    later = ("recipe_named", "parts")  # the names of the tasks tell the parts
    given = {name: v for name, v in vars(flags).items() if name not in later and (name, v) != ("start_from", None)}
    return text_digest(repr(Namespace(**given)))


def check_inputs(run: Run, flags: Namespace) -> None:
    """Find and read the data, so that a fault shows before the model is even loaded."""
    if run.memory["command"] != (command := command_digest(flags)):
        run.memory |= {"command": command, "trained": []}
    # What this very command trained before it was stopped is not redone once more.
    flags.redo = [task for task in flags.redo if task not in run.memory["trained"]]
    for task in filter(run.is_own, flags.tasks):
        find_own_files(run, task, flags)
    for task in run.unfinished(flags.tasks, flags.redo):
        run.source(task, flags.sample).check(task, "train", flags.split)


def find_own_files(run: Run, task: str, flags: Namespace) -> None:
    """Tell the run where a user's task has its files, unless they would take the place of another task's."""
    for other in [*run.learnt(), *(path.stem for path in run.folder.glob("checkpoints/*.safetensors"))]:
        if other != task and same_name(other, task):
            raise UserError(f"{run.folder} has a task {other}, so none can be called {task}. Use NAME=FILE.")
    finished, before = task in run.learnt() and task not in flags.redo, run.own.get(task)
    files, columns = flags.files.get(task), flags.columns
    if before and (finished or not (files or columns)):  # a finished task ignores --columns, which may be another's
        columns = before.columns
    if not (files := files or (before and before.files)):
        if finished:
            return
        raise UserError(
            f"{task!r} is no file, no task whose files {run.folder} knows, and none of {', '.join(CORPORA)}. "
            "Check the spelling, or use NAME=FILE."
        )
    part = [int(task.rpartition("-")[2]), flags.parts] if flags.parts else None
    labels = flags.labels
    if before and (finished or task not in flags.files):
        part, labels = part or before.part, before.labels if finished else labels
    if finished and before and (kept := [split for split in before.files if split not in files]):
        # Held out of the training file instead, such a split would be rows that the task has been taught.
        say(f"{task}: still using {' and '.join(before.files[split] for split in kept)}, as when it was trained")
        files = before.files | files
    source = OwnSource(files, columns, labels, flags.metric, part=part)
    moved = finished and (not before or (files["train"], part) != (before.files["train"], before.part))
    if moved and source.fingerprint() != run.read_metadata(task).get("fingerprint"):
        data = files["train"] + " in these parts" * bool(part)
        raise UserError(
            f"{run.folder} has learnt a task {task} from other data than {data}. "
            f"Give the new one another name with NAME=FILE, or to replace the old, {run.how_to_retrain(task)}."
        )
    if finished and before and files != before.files:  # it will be scored on a file that has not been looked at
        source.check(task, "train", flags.split)
    optional = {name: value for name, value in {"labels": labels, "part": part}.items() if value}
    run.own[task], run.memory["data"][task] = source, {"files": files, "columns": columns} | optional


def subset(examples: list[Example], size: int) -> list[Example]:
    """About `size` examples in whole units, chosen by their text: not by the seed or the file's order."""
    chosen: list[int] = []
    for unit in sorted(units(examples), key=lambda unit: stable_hash(*sorted({examples[i].context for i in unit}))):
        if len(chosen) < size:
            chosen += unit
    return [examples[index] for index in sorted(chosen)]


def load(source: AnySource, task: str, split: str, limit: int | None = None) -> tuple[list[Example], dict[str, Any]]:
    """A split's examples, and a description by which a run can tell later whether they have changed."""
    examples = [Example(**row) for row in source.read(task, split)]
    examples = subset(examples, limit) if limit else examples
    return examples, source.describe(task, split, [astuple(example) for example in examples])


def own_settings(run: Run, task: str, flags: Namespace) -> dict[str, Any]:
    """The flags that are for users' own tasks alone."""
    return {name: getattr(flags, name) for name in ("labels", "metric", "answer_tokens") if run.is_own(task)}


def read_task(model: GPT2, run: Run, task: str, flags: Namespace) -> tuple[list[Example], dict[str, Any], Metadata]:
    """A task's training examples, their description, and how the task is to be asked."""
    source = run.source(task, flags.sample)
    examples, trained_on = load(source, task, "train", flags.limit)
    form = task_form(model, examples, source.grading(task), own_settings(run, task, flags).get("answer_tokens"))
    taught = {example.answers[0] for example in examples}
    if untaught := [label for label in form["labels"] or () if label not in taught]:
        warn(f"{task}: --limit leaves no example of {len(untaught)} label(s), which go untaught: {listed(untaught)}")
    scored = load(source, task, flags.split, flags.limit)[0]
    with with_advice("Or lower --answer-tokens.", NoRoom):  # if a question cannot fit, say so before training
        for question in {example.question for example in [*examples, *scored]}:
            encode_one(model, Example("", question, ()), form["answer_limit"], False, run.method != "adapters")
    return examples, trained_on, form


def data_now(run: Run, task: str, flags: Namespace) -> dict[str, Any]:
    """The description of the data that this command would train a finished task on."""
    try:
        return load(run.source(task, flags.sample, may_download=False), task, "train", flags.limit)[1]
    except CannotScore:  # data that is gone cannot be compared
        return run.metadata[task]["trained_on"]


def with_flags(recipe: AnyRecipe, flags: Namespace) -> AnyRecipe:
    """Each flag overrides the setting of its name."""
    given = {name: getattr(flags, name, None) for name in asdict(recipe) if name != "top_k"}  # k changes no weight
    return replace(recipe, **{name: value for name, value in given.items() if value is not None})


def for_small_data(recipe: AnyRecipe, n_examples: int, min_steps: int) -> AnyRecipe:
    """Give few examples enough steps: first smaller ones, and then more epochs."""
    batch_size = min(recipe.batch_size, max(MIN_BATCH_SIZE, n_examples * recipe.epochs // min_steps))
    epochs = max(recipe.epochs, math.ceil(min_steps / max(1, n_examples / batch_size)))
    return replace(recipe, batch_size=batch_size, epochs=epochs)


def adjust(recipe: AnyRecipe, flags: Namespace, n_examples: int, min_steps: int) -> AnyRecipe:
    return with_flags(for_small_data(recipe, n_examples, min_steps) if flags.recipe == "fast" else recipe, flags)


def wanted_metadata(
    run: Run, task: str, flags: Namespace, recipe: dict[str, Any], trained_on: dict[str, Any]
) -> Metadata:
    sample = flags.sample and not run.is_own(task)
    settings = {"recipe": flags.recipe, "sample": sample, "limit": flags.limit, "seed": flags.seed}
    if (start := getattr(flags, "start_from", None)) not in (None, task):
        settings["start_from"] = start
    return training_metadata(run, task, settings | recipe | own_settings(run, task, flags), trained_on)


def recipe_to_resume(run: Run, task: str, flags: Namespace, recipe: AnyRecipe) -> tuple[AnyRecipe, dict[str, Any]]:
    """A stopped task keeps its recipe but for what a flag says, so that a new default strands nobody.

    Returns the recipe, and the same as settings, with its name.
    """
    name, path = flags.recipe, run.checkpoint_path(task)
    stopped = read_checkpoint(path, task)[1] if path.exists() and task not in flags.redo else None
    if stopped and (stopped["settings"]["recipe"] == name or not flags.recipe_named):
        usual = training_metadata(run, task, {"recipe": name} | asdict(recipe), stopped["trained_on"])
        name, recipe = stopped["settings"]["recipe"], with_flags(read_recipe(stopped, type(recipe)), flags)
        kept = training_metadata(run, task, {"recipe": name} | asdict(recipe), stopped["trained_on"])
        if changed := differences(kept, usual, new_is="by default"):
            say(f"{task}: keeping the recipe that it was started with: {changed}")
    return recipe, {"recipe": name} | asdict(recipe)


def curve_for(model: GPT2, run: Run, plan: Plan[AnyRecipe]) -> Curve:
    """The dev sample is small enough for its four forward passes to cost about 1.5% of the training."""
    task, size = plan.task.name, min(max(len(plan.task.examples) * plan.recipe.epochs // 150, 1), 128)
    is_published = plan.metadata["trained_on"]["origin"] == "published"  # or else its dev file would not belong
    try:
        source = run.source(task, plan.metadata["settings"]["sample"], may_download=is_published)
        dev = plan.encoded(model, load(source, task, "dev", size)[0][:size])
    except UserError as error:
        say(f"{task}: its curve will have no dev loss. {error}")
        return Curve(curve_path(run.folder, task))

    @torch.no_grad()
    @rounding()
    def dev_loss() -> float:
        losses = [F.cross_entropy(model(batch), y, reduction="none") for batch, y in batches(dev, model.device)]
        return torch.cat(losses).mean().item()

    return Curve(curve_path(run.folder, task), dev_loss)


def task_of(name: str, examples: list[Example], metadata: Metadata) -> Task:
    form = read_form(metadata)
    return Task(name, examples, form.labels, form.answer_limit)


@contextmanager
def advising_a_lower_rate(recipe: Recipe, task: str) -> Iterator[None]:
    with with_advice(f"Try --lr {recipe.lr / 4:g} --redo {task}.", Diverged):
        yield
