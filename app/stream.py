"""The command of train.py and lamol.py. Starting, resuming and adding a task are all this one path."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from app.bounds import check_bounds
from app.effects import as_it_will_run, begun_with, check_effects, choose_vote, held_settings
from app.evidence import check_retention, check_routing, keep_unnamed_answers
from app.flags import TaskRequest, TrainOptions, lamol_flags, train_flags
from app.inputs import Data, data_of_finished, data_to_train_on, unfinished
from app.journal import RunJournal
from app.method.calling import learn_by
from app.method.rehearsal import can_resume, get_to_know, rehearse
from app.plan import Plan, estimate_time, follow_weights, plan_stage, rows_to_keep, tell_what_changes, trained_otherwise
from app.run.backbone import Backbone, hardware
from app.run.facts import Command, Way
from app.run.folder import Run, locked
from app.run.older import to_teach
from app.run.results import opened, save
from app.run.sources import Sources
from app.run.texts import Rows
from app.score import Scorer
from app.storing import Storer
from app.summary import Notes, print_ending
from app.unseen import Unseen
from app.workers import help_leader, sharing_out
from evaluate import Learnt
from plumbing.console import say
from plumbing.errors import CannotScore, Diverged, UserError
from plumbing.probe import pick_device
from plumbing.process import explained, release_freed_memory
from plumbing.torchrun import workers
from speed import forget_transposes


class Stream:
    """The tasks that a command has to learn. Making it reads and checks all of them, and writes nothing."""

    def __init__(self, options: TrainOptions, device: torch.device) -> None:
        method = options.training.method
        self.run = run = Run(options.out, method, [each.name for each in options.tasks if each.is_redo])
        stopped, trained = run.stopped_command()
        self.is_repeated = stopped == options.digest
        # What this very command trained before it was stopped is not redone once more.
        run.redo = [task for task in run.redo if not (self.is_repeated and task in trained)]
        run.check_settings()
        requests = [replace(each, is_redo=each.name in run.redo) for each in options.tasks]
        self.sources = sources = Sources(run, options.data_dir)
        new = unfinished(run, [each.name for each in requests])
        sample = options.training.sample
        self.finished = [(each, data_of_finished(sources, each, sample)) for each in requests if each.name not in new]
        data = data_to_train_on(sources, [each for each in requests if each.name in new], sample, self.is_repeated)
        begun = begun_with(run, data)
        check_bounds(method, held_settings(method, begun))
        self.options = options = replace(options, training=replace(options.training, vote=choose_vote(run, begun)))

        self.backbone = Backbone(run, options.model, device)
        self.model = self.backbone.model
        together = [data] if data and method.is_all_at_once else [[each] for each in data]
        stages = [plan_stage(self.backbone, stage, options.training) for stage in together]
        plans = [plan for stage in stages for plan in stage]
        try:
            tasks = [(plan.task, plan.card.settings.recipe) for plan in plans]
            self.habits = get_to_know(method, self.model, tasks, options.training.overrides.chosen(method))
        except Diverged as error:  # before any weight has moved, so the rate is not the cause
            raise UserError(f"{error} Check the loss in {method.path}, and the weights of --model.") from None
        check_effects(options, plans, self.habits, begun)
        stages = [[as_it_will_run(plan, method, self.habits) for plan in stage] for stage in stages]
        self.plans = {plan.task.name: plan for stage in stages for plan in stage}
        self.tasks = [(to_teach(self.model, p.task, p.card.form), p.card.settings.recipe) for p in self.plans.values()]
        if self.habits.shares_weights and not run.weights.tasks():
            run.use_one_file({})
        self.unseen = Unseen(sources)
        follow_weights(self.unseen, list(self.plans.values()), self.habits)
        self.journal = RunJournal(run, self.model, stages, self.habits)
        self.notes = Notes()
        self.scorer = Scorer(self.unseen, self.model, self.notes)

    def earlier(self) -> list[Learnt]:
        """In the order of the stream. A task that is redone is no longer among them."""
        run, method = self.run, self.run.method
        earlier = [self.journal.earlier.lazy(task) for task in run.cards if task not in self.plans and self.plans]
        is_as_written = not method.stamp and run.shares_weights == method.trains_the_model  # and its tests vouch for it
        if earlier and not is_as_written and not rehearse(can_resume, method, self.model, self.tasks):
            raise UserError(
                f"{run.folder} cannot be resumed, since {method.module.__file__} would then learn otherwise than in "
                "one command. Keep all that a later task needs in the Learnt that you yield, and take it from "
                "`earlier`, as in `adapters = earlier[-1].adapters if earlier else None`. Or give --out another folder."
            )
        if not method.stamp and any(getattr(recipe, "real", False) for _, recipe in self.tasks):
            for learnt in earlier:  # one that was learnt without --real has kept none, and is now trained on again
                vars(learnt)["examples"] = learnt.examples or self.sources.training_examples(learnt.name)
        return earlier

    def announce(self) -> None:
        """Refuse what would fail in a later task, and say what is to come."""
        for task, plan in self.plans.items():
            if task in self.run.cards:
                tell_what_changes(self.run.cards[task], plan.card)
            if not self.journal.goes_on_from_earlier:
                self.journal.checkpoint(task)
        if self.plans:
            say(f"Training on {hardware(self.model.device)}")
        if self.plans and not self.options.device and torch.backends.mps.is_available():
            say("This Mac also has a GPU. To try it, add --device mps")
        for plan in self.plans.values():
            if plan.data.own and self.habits.trains:
                estimate_time(self.model, plan)

    def skip(self, request: TaskRequest, data: Data | None) -> None:
        """If a finished task's files are named, and still have what it was taught, it is scored on their rows."""
        run, task = self.run, request.name
        card, cure = run.cards[task], run.weights.how_to_retrain(task)
        changed = ", ".join(trained_otherwise(run, request, data, self.options.training))
        remark = changed and self.notes.add(task, f"trained with {changed}. To train it again, {cure}")
        print(f"{task}: already learnt, so skipped" + (remark and f". It was {remark}"))
        if card.code != run.code[0]:
            remark = f"the code has changed since it was trained. To train it with today's code, {cure}"
            print(f"  {self.notes.add(task, remark)}")
        with suppress(CannotScore):  # since the run has rows of its own
            if data and self.sources.is_as_taught(task, data.source):
                for split, rows in rows_to_keep(data).items():
                    if isinstance(rows, Rows):
                        run.keep(task, card.sha256, split, rows)
                if (place := replace(data.place, weights=card.sha256)) != run.place(task):
                    run.facts.add(place)
            if data:
                self.sources.tell_labels_in_no_part(task, data.source)

    def way_of(self, task: str) -> Way:
        """A task that the command does not name is scored as it was before."""
        options = self.options
        if all(task != request.name for request in options.tasks):
            return self.run.way_of(task)
        return Way(options.split, options.top_k or self.run.cards[task].settings.recipe.top_k, options.rows)

    def score(self, tasks: Sequence[str], is_last: bool) -> None:
        """One stage. Where tasks share weights, learning one has moved those of all."""
        run, scorer = self.run, self.scorer
        forget_transposes()
        release_freed_memory()
        scorer.next_stage()
        for task in list(run.cards) if run.shares_weights else tasks:
            scorer.ensure(task, self.way_of(task))
        if is_last:
            check_retention(scorer)
            with suppress(CannotScore):  # weights that no longer fit the code, as scoring them has told
                check_routing(scorer)
        if not any(task in run.cards for task in run.redo):
            scorer.score_unnamed()
        if is_last:
            with suppress(CannotScore):
                keep_unnamed_answers(scorer)
        save(run)
        scorer.next_stage()
        release_freed_memory()

    def learn(self) -> None:
        run, earlier = self.run, self.earlier()
        with opened(run):
            self.announce()
            called = run.method.called or run.called
            if called != run.called or (self.plans and not self.is_repeated):
                run.facts.add(Command("", "", self.options.digest, called))
            for request, data in self.finished:
                self.skip(request, data)
            if run.cards:  # which a stopped command may have left unscored
                self.score([task for task in run.cards if task not in self.plans], is_last=not self.plans)
            storer, to_learn = Storer(self.backbone, self.plans, self.journal, self.unseen), dict(self.plans)
            try:
                seed = self.options.training.seed
                for learnt in (
                    learn_by(run.method, self.model, self.tasks, seed, earlier, self.journal) if to_learn else ()
                ):
                    if stored := storer.store(learnt):
                        to_learn = {task: plan for task, plan in to_learn.items() if task not in stored}
                        self.score(stored, is_last=not to_learn)
                        storer.began = time.monotonic()
            except Diverged as error:
                plan = to_learn.get(self.journal.task) or next(iter(to_learn.values()))
                raise UserError(f"{error} {advice_on_divergence(run, plan)}") from None
            if run.stopped_command()[0]:
                run.facts.add(Command())


def advice_on_divergence(run: Run, plan: Plan) -> str:
    """The rate has to be lowered in the place that it came from."""
    task, settings, method = plan.task.name, plan.card.settings, run.method
    lr = f"{settings.recipe.lr / 4:g}"
    if "lr" in (settings.unused or ()):
        return f"Lower the rate in {method.path}, and add --redo {task}."
    if "lr" not in method.settings:
        in_comparison = f", or in a comparison lr={lr} after the colon" if method.path else ""
        return f"Try --lr {lr} --redo {task}{in_comparison}."
    is_fixed = run.cards.keys() - {task}  # a folder has one set of settings
    return f"Try lr={lr} after the method's colon, with {'another --out' if is_fixed else f'--redo {task}'}."


def learn_stream(script: str, argv: Sequence[str] | None) -> Run:
    options = train_flags(argv) if script == "train" else lamol_flags(argv)
    method = options.training.method
    with explained(), workers(options.device, help_leader) as device, locked(options.out), sharing_out(method):
        stream = Stream(options, device)
        stream.learn()
    print_ending(stream.run, stream.notes)
    return stream.run


@explained()
def check_ahead(argv: Sequence[str]) -> None:
    """Refuse what train.py would refuse of a method's settings."""
    options = train_flags(argv)
    Stream(options, pick_device(options.device))
