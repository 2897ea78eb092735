"""A setting that the user gave takes effect, or is refused before training. The record says what really ran."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from app.flags import TrainOptions
from app.inputs import Data
from app.method.method import Method
from app.method.rehearsal import Habits
from app.plan import Plan
from app.run.card import Settings
from app.run.envelope import without_none
from app.run.folder import Run
from app.run.older import unused_by
from plumbing.console import say, warn
from plumbing.errors import UserError


def begun_with(run: Run, data: Sequence[Data]) -> list[Settings]:
    """Those of the folder's tasks that stay, finished or stopped."""
    finished = [card.settings for task, card in run.cards.items() if task not in run.redo]
    return finished + [each.stopped.settings for each in data if each.stopped]


def held_settings(method: Method, begun: Sequence[Settings]) -> set[str]:
    """Those after the colon that the folder has had from its start."""
    return {key for settings in begun for key, v in settings.method_settings.items() if v == method.settings.get(key)}


def choose_vote(run: Run, begun: Sequence[Settings]) -> bool:
    """Whether the router has a say in the labels of new tasks. A method that is named has to answer by itself."""
    method = run.method
    usual = method.usually_votes
    if method.vote is None:
        votes = [settings.vote for settings in begun or [card.settings for card in run.cards.values()]]
        if (kept := any(votes) if votes else usual) != usual and run.has_router:
            say(f"{run.folder} was begun {'with' if kept else 'without'} the router's vote on labels, and stays so")
        return kept
    if begun and run.has_router and any(settings.vote for settings in begun) != method.vote:
        raise UserError(
            f"{run.folder} was begun with vote={not method.vote}, and a folder keeps its vote. "
            "Leave that setting out, or name another folder."
        )
    return method.vote


def as_it_will_run(plan: Plan, method: Method, habits: Habits) -> Plan:
    """A stopped task goes on without what it began without."""
    if not method.stamp:
        return plan
    begun_without = unused_by(plan.data.stopped.settings, method) if plan.data.stopped else ()
    return replace(plan, card=replace(plan.card, settings=plan.card.settings.without({*habits.unused, *begun_without})))


def why_moot(key: str, plans: Sequence[Plan]) -> str | None:
    """Why a field that the method does read still changes nothing for these tasks."""
    recipes = [vars(plan.card.settings.recipe) for plan in plans]
    if key in ("question_first", "question_twice") and not any(e.question for p in plans for e in p.task.examples):
        return "none of the tasks has questions"
    if key == "question_first" and all(recipe["question_twice"] for recipe in recipes):
        return "the question is put on both sides"
    if needed := {"real": "gamma", "ans_weight": "lm_weight"}.get(key):
        return f"{needed} is 0" if all(recipe.get(needed) == 0 for recipe in recipes) else None
    return None


def why_no_vote(options: TrainOptions, plans: Sequence[Plan], habits: Habits) -> str | None:
    method = options.training.method
    if not habits.needs_router:
        return f"{method.name} has no router"
    if not any(plan.task.labels for plan in plans):
        return "the router votes only on closed labels, and none of the tasks has those"
    if all((options.top_k or plan.card.settings.recipe.top_k) > 1 for plan in plans):
        return "the router does not vote on answers that are drawn with a top-k above 1"
    return None


def without_effect(
    options: TrainOptions, plans: Sequence[Plan], habits: Habits, begun: Sequence[Settings]
) -> dict[str, str | None]:
    """For each thing that the user gave, as they wrote it, the reason why it would change nothing, if there is one."""
    flags, method = options.training, options.training.method
    held = held_settings(method, begun)
    given = without_none(flags.overrides.chosen(method) | ({"top_k": options.top_k} if options.top_k else {}))
    if "epochs" in habits.unused and "steps" not in method.settings:
        given.pop("steps", None)  # it is what a comparison allows each method, also one that trains nothing
    found = {}
    for key in [key for key in given if key not in held]:
        word = key if key in method.settings else "--" + key.replace("_", "-")
        unread = f"{method.name} does not read recipe.{key}" if key in habits.unused else None
        found[word] = unread or (why_moot(key, plans) if given[key] else None)
    if flags.recipe != "fast" and set(vars(method.fast)) <= set(habits.unused):
        found[f"--recipe {flags.recipe}"] = f"{method.name} reads nothing of its recipe"
    if any(plan.card.settings.start_from for plan in plans) and not habits.can_start_from:
        found["--start-from"] = f"{method.name} hands no modules to journal.begin()"
    if method.vote and not begun:
        found["vote=True"] = why_no_vote(options, plans, habits)
    return found


def check_effects(options: TrainOptions, plans: Sequence[Plan], habits: Habits, begun: Sequence[Settings]) -> None:
    flags, method = options.training, options.training.method
    chosen = flags.overrides.chosen(method)
    for key, value in without_none(asdict(flags.overrides)).items():
        if chosen[key] != value:
            warn(f"--{key.replace('_', '-')} is overruled by what follows the colon of --method")
    if not plans or any(plan.data.stopped for plan in plans):  # a command that was stopped has to be able to end
        return
    for word, reason in without_effect(options, plans, habits, begun).items():
        if reason:
            other_way = ", or give epochs after the colon" * (word == "--steps")  # a comparison may have added it
            raise UserError(f"{word} would change nothing, since {reason}. Leave it out{other_way}.")
    if not method.stamp and chosen.get("lm_weight") == 0 and chosen.get("gamma") != 0 and not chosen.get("real"):
        raise UserError(
            "With a lambda of 0 the model never learns to write examples. Add --real or --gamma 0, "
            "which after a colon are real=True and gamma=0."
        )
