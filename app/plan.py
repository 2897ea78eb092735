"""From what a command asks for to tasks, recipes and cards. All is read and checked before anything is trained."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from app.flags import TaskRequest, TrainingFlags
from app.inputs import Data
from app.method.rehearsal import Habits
from app.run.backbone import Backbone
from app.run.card import Card, OwnOptions, Settings
from app.run.folder import Run
from app.run.older import cut_as
from app.run.texts import Rows
from app.tasks.builtin import DataFolder
from app.tasks.own_task import OwnTask
from app.tasks.source import load, stamp
from app.tasks.splits import input_key, subset
from app.unseen import Unseen, without
from data import Example, Form, Task, batches, tokenize
from gpt2 import GPT2
from plumbing.console import clock, listed, say, warn
from plumbing.errors import CannotScore, NoRoom, UserError, with_advice
from train import Recipe, form_for, plan_steps

BY_DATA = {"epochs": "epochs", "batch_size": "batch size", "lr": "rate"}  # what a task's data can change in a recipe


@dataclass
class Plan:
    task: Task
    data: Data
    card: Card  # as it is foreseen. The one that is stored has the form that the task was really learnt in
    rows: dict[str, Rows | str]  # its dev and test splits, or why it has none
    adjustments: str = ""  # of the recipe, for this data


def choose_recipe(flags: TrainingFlags, task: Task, n_examples: int) -> Recipe:
    return flags.applied_to(flags.method.recipe(flags.recipe, task, n_examples))


def left_to_data(flags: TrainingFlags) -> list[str]:
    return [name for name in BY_DATA if name not in flags.overrides.chosen(flags.method)]


def adjustments(flags: TrainingFlags, task: Task, n_examples: int, used: Recipe) -> str:
    """Where the size of the data or the length of its texts has changed the recipe, and no flag has overruled that."""
    written, adjusted = (vars(flags.method.recipe(flags.recipe, task, n)) for n in (None, n_examples))
    names = [name for name in left_to_data(flags) if not (name == "epochs" and used.steps)]
    changed = [name for name in names if written[name] != adjusted[name] == getattr(used, name)]
    return ", ".join(f"{BY_DATA[name]} from {written[name]:g} to {adjusted[name]:g}" for name in changed)


def read_task(data: Data, limit: int | None) -> Task:
    name = data.request.name
    examples = load(data.source, name, "train", limit)[0]
    labels = data.source.grading(name).labels
    taught = {example.answers[0] for example in examples}
    if untaught := [label for label in labels if label not in taught]:
        warn(f"{name}: --limit leaves no example of {len(untaught)} label(s), which go untaught: {listed(untaught)}")
    return Task(name, examples, labels, data.own.answer_tokens if data.own else None)


def rows_to_keep(data: Data) -> dict[str, Rows | str]:
    """Only the split that is to be scored has to be there."""
    task, source = data.request.name, data.source
    if isinstance(source, DataFolder) and source.origin(task, "train") != "published":
        source = replace(source, may_download=False)  # since a published file would not belong
    found: dict[str, Rows | str] = {}
    for split in ("dev", "test"):
        try:
            found[split] = Rows.of(source, task, split)
        except UserError as error:
            found[split] = str(error)
    return found


def settings_for(flags: TrainingFlags, request: TaskRequest, recipe: Recipe, own: OwnOptions | None) -> Settings:
    start_from = None if request.start_from == request.name and not request.is_redo else request.start_from
    settings = Settings(flags.recipe, recipe, flags.sample and not own, flags.limit, flags.seed, start_from, own)
    by_data = () if flags.draw is None else tuple(left_to_data(flags))
    return replace(settings, draw=flags.draw, by_data=by_data, method_settings=flags.method.settings, vote=flags.vote)


def as_resumed(data: Data, flags: TrainingFlags, usual: Settings) -> Settings:
    """A stopped task keeps its recipe but for what a flag says, so that a new default strands nobody."""
    begun = data.stopped and data.stopped.settings
    if not begun or data.request.is_redo or (flags.recipe_named and begun.recipe_name != flags.recipe):
        return usual
    recipe = flags.applied_to(begun.recipe_like(usual.recipe))
    kept = replace(usual, recipe_name=begun.recipe_name, recipe=recipe, unused=begun.unused)
    if changed := kept.differences(usual, new_is="by default"):
        say(f"{data.request.name}: keeping the recipe that it was started with: {', '.join(changed)}")
    return kept


def needs_question(task: Task, form: Form) -> bool:
    return form.question is None and all(example.question for example in task.examples)


def foreseen_form(model: GPT2, task: Task, data: Data, recipe: Recipe, scored: Sequence[Example]) -> Form:
    form = replace(form_for(model, task, recipe), gen_first=getattr(recipe, "one_pass", False))
    answers = form.labels or [example.answers[0] for example in task.examples]
    if n_cut := sum(len(tokenize(model, answer)) > form.answer_limit for answer in answers):
        warn(f"cut {n_cut} of {len(answers)} answers to {form.answer_limit} tokens; --answer-tokens sets that length")
    with with_advice("Or lower --answer-tokens.", NoRoom):  # if a question cannot fit, say so before training
        for question in {example.question for example in [*task.examples, *scored]}:
            replace(form, gen_first=hasattr(recipe, "one_pass")).encode(model, Example("", question, ()))
    return cut_as(data.stopped.form, form) if data.stopped else form


def foreseen_card(backbone: Backbone, task: Task, data: Data, settings: Settings) -> Card:
    run, source = backbone.run, data.source
    scored = subset(source.read(task.name, data.request.split), settings.limit)
    form = foreseen_form(backbone.model, task, data, settings.recipe, scored)
    grading = source.grading(task.name)
    card = Card(
        task.name,
        backbone.name,
        backbone.digest,
        settings,
        stamp(source.origin(task.name, "train"), task.examples),
        form,
        grading.metrics,
        needs_question(task, form),
        fingerprint=grading.fingerprint,
        taught=tuple(sorted(set(map(input_key, task.examples)))),
        code=run.code[0],
        added_code=run.code[1],
        method=run.method.stamp,
    )
    if not isinstance(source, OwnTask):
        return card
    if source.data.is_older:
        return replace(card, reading=source.data.reading, taught=None)
    return replace(card, reading=source.data.reading, held_out=source.data.splits_held_out)


def plan_stage(backbone: Backbone, stage: Sequence[Data], flags: TrainingFlags) -> list[Plan]:
    """Tasks that are learnt at once. They share the first one's recipe, but for the place of the question."""
    tasks = [read_task(data, flags.limit) for data in stage]
    size = sum(len(task.examples) for task in tasks)
    flags = replace(flags, vote=stage[0].stopped.settings.vote) if stage[0].stopped else flags
    usual = settings_for(flags, stage[0].request, choose_recipe(flags, tasks[0], size), stage[0].own)
    first = as_resumed(stage[0], flags, usual)
    flags = replace(flags, recipe=first.recipe_name)
    plans = []
    for task, data in zip(tasks, stage, strict=True):
        own = first.recipe if task is tasks[0] else choose_recipe(flags, task, size)
        recipe = replace(first.recipe, question_first=own.question_first)
        card = foreseen_card(backbone, task, data, settings_for(flags, data.request, recipe, data.own))
        plans.append(Plan(task, data, card, rows_to_keep(data), adjustments(flags, task, size, recipe)))
    return plans


def check_start(run: Run, habits: Habits, known: Mapping[str, Card], card: Card, start: str) -> None:
    """The adapters to copy have to be there by the time that they are needed, and have the same shape."""
    if run.shares_weights or habits.builds_on_earlier:
        raise UserError(f"The tasks of {run.method.name} share their weights already. Leave out --start-from.")
    if start not in known:
        raise UserError(f"{run.folder} will not know {start!r} before {card.task}. Put it first in --tasks.")
    if (theirs := known[start].settings).shape and theirs.shape != card.settings.shape:
        flags = "--recipe {} --widths {} {}".format(theirs.recipe_name, *theirs.shape[0])
        raise UserError(f"{card.task} cannot start from {start}, whose adapters have another shape. Give {flags}.")


def follow_weights(unseen: Unseen, plans: Sequence[Plan], habits: Habits) -> None:
    """Note what each task's weights will have been taught before, since those inputs cannot be scored."""
    known = dict(unseen.run.cards)
    for plan in plans:
        if start := plan.card.settings.start_from:
            check_start(unseen.run, habits, known, plan.card, start)
            plan.card = replace(plan.card, inherited=unseen.inherited(plan.card, [start], known))
        taught = tuple(map(input_key, plan.task.examples))  # which an older task's card goes without
        known[plan.task.name] = unseen.to_come[plan.task.name] = replace(plan.card, taught=taught)
    for plan in plans:  # some rows have to be left
        task, split = plan.task.name, plan.data.request.split
        without(task, split, plan.data.source.read(task, split), unseen.taught_elsewhere(task, plan.card))


def tell_what_changes(old: Card, new: Card) -> None:
    """--redo goes by this command's flags and today's files, not by those that the task was first trained with."""
    if changed := old.differences(new):
        warn(f"{new.task} is trained again, and not as before. It had {', '.join(changed)}")
    if lost := [label for label in old.form.labels if new.form.labels and label not in new.form.labels]:
        warn(f"{new.task} will no longer know {len(lost)} of its labels: {listed(lost)}")
    elif bool(old.form.labels) != bool(new.form.labels):
        warn(f"{new.task} will now have {'closed labels' if new.form.labels else 'open answers, and no labels'}")


def trained_otherwise(run: Run, request: TaskRequest, data: Data | None, flags: TrainingFlags) -> list[str]:
    """How a finished task was trained, where this command would have done it differently."""
    card = run.cards[task := request.name]
    trained_on, recipe = card.trained_on, flags.applied_to(card.settings.recipe_like(flags.method.fast))
    with suppress(CannotScore):  # data that is gone cannot be compared
        if data:
            examples, trained_on = load(data.source, task, "train", flags.limit)
            if not run.method.is_all_at_once:  # whose recipe is that of all its tasks together
                recipe = choose_recipe(flags, Task(task, examples), len(examples))
    settings = settings_for(flags, request, recipe, card.settings.own and card.settings.own.updated(request.own))
    start_from = card.settings.start_from if request.start_from == task else settings.start_from
    settings = replace(settings, vote=card.settings.vote, start_from=start_from)
    return card.differences(replace(card, settings=settings, trained_on=trained_on))


def estimate_time(model: GPT2, plan: Plan) -> None:
    """From the forward passes of a few steps."""
    form = plan.card.form
    recipe = plan.card.settings.recipe
    # What a whole step costs. With frozen weights, going back is little more than going forward.
    passes = 2.5 if plan.card.settings.shape else 5
    examples = [form.encode(model, example) for example in plan.task.examples]
    steps = plan_steps(examples, replace(recipe, epochs=1, steps=None), seed=0)
    seconds = []
    for step in steps[:5]:
        started = time.monotonic()
        for batch, _ in batches(step, model.device, model.config):
            model(batch).sum().item()  # which waits for a GPU
        seconds.append(time.monotonic() - started)
    n_steps = recipe.steps or len(steps) * recipe.epochs
    about = clock(passes * n_steps * sorted(seconds)[len(seconds) // 2])
    say(f"{plan.task.name}: {n_steps:,} steps, answers of up to {form.answer_limit} tokens, about {about} of training")
