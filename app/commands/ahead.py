"""All that is settled about a stream, or refused, before anything is trained."""

from collections.abc import Sequence
from dataclasses import replace

from app.commands.bounds import check_bounds
from app.commands.data_files import Data, data_to_train_on
from app.commands.effects import as_it_will_run, begun_with, check_effects, choose_vote, held_settings
from app.commands.flags import TrainOptions, train_flags
from app.commands.plan import Plan, plan_stage
from app.commands.rehearsal import Habits, get_to_know
from app.store.backbone import Backbone
from app.store.run import Run
from plumbing.errors import Diverged, UserError
from plumbing.probe import pick_device
from plumbing.process import explained


def settled(run: Run, data: Sequence[Data], options: TrainOptions) -> TrainOptions:
    """With the method's settings held to their bounds, and the vote that new tasks get."""
    begun = begun_with(run, data)
    check_bounds(run.method, held_settings(run.method, begun))
    return replace(options, training=replace(options.training, vote=choose_vote(run, begun)))


def plan_stream(backbone: Backbone, data: list[Data], options: TrainOptions) -> tuple[list[list[Plan]], Habits]:
    """The tasks to learn, stage by stage, each with the settings that it will really have."""
    flags, method = options.training, options.training.method
    together = [data] if data and method.name == "multitask" else [[each] for each in data]
    stages = [plan_stage(backbone, stage, flags) for stage in together]
    plans = [plan for stage in stages for plan in stage]
    tasks = [(plan.task, plan.record.settings.recipe) for plan in plans]
    try:
        habits = get_to_know(method, backbone.model, tasks, flags.overrides.chosen(method))
    except Diverged as error:  # before any weight has moved, so the rate is not the cause
        raise UserError(f"{error} Check the loss in {method.path}, and the weights of --model.") from None
    check_effects(options, plans, habits, begun_with(backbone.run, data))
    return [[as_it_will_run(plan, method, habits) for plan in stage] for stage in stages], habits


@explained()
def check_ahead(argv: Sequence[str]) -> None:
    """Refuse what train.py would refuse of a method's settings, and write nothing."""
    options = train_flags(argv)
    run = Run(options.out, options.training.method, options.data_dir)
    data = list(data_to_train_on(run, options.tasks, options.training.sample, is_repeated=False).values())
    options = settled(run, data, options)
    plan_stream(Backbone(run, options.model, pick_device(options.device)), data, options)
