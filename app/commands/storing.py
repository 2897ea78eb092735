"""Putting what a method yields into its run folder."""

import time
from dataclasses import replace

from app.commands.journal import RunJournal, needs_method_flag
from app.commands.plan import (
    Plan,
    needs_question,
)
from app.store.backbone import Backbone
from app.store.hardware import hardware
from app.store.learnt import Tensors, remembered
from app.store.record import OlderForm, Size, TaskRecord, form_in, stored_cut
from app.store.weights import AdapterFiles, ModelFile, n_bytes
from data import Task
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.console import say
from plumbing.errors import UserError
from plumbing.process import deferred_stop
from plumbing.tensors import tensor_digest
from route import route_statistics


def parts_of(model: GPT2) -> set[object]:
    """Its modules and their hooks. A later command builds the stock ones, and no others."""
    return {(name, type(m), len(m._forward_hooks), len(m._forward_pre_hooks)) for name, m in model.named_modules()}


class Storer:
    def __init__(self, backbone: Backbone, plans: dict[str, Plan], journal: RunJournal) -> None:
        self.run = backbone.run
        self.backbone = backbone
        self.model = backbone.model
        self.plans = plans
        self.journal = journal
        self.needs_router = not self.run.shares_weights
        self.stock_parts = parts_of(self.model)
        self.began = time.monotonic()  # when the method last took over
        self.unstored: list[Learnt] = []  # of a stage that has more to come
        self.unscored: list[str] = []

    def record_of(self, learnt: Learnt) -> TaskRecord:
        plan = self.plans[learnt.name]
        form = learnt.form
        if isinstance(plan.record.form, OlderForm):
            form = form_in(vars(form) | stored_cut(plan.record.form))
        checkpoint = self.journal.checkpoint(learnt.name)
        in_blocks, in_all = (sum(w.numel() for w in part.parameters()) for part in (self.model.h, self.model))
        n_steps = checkpoint.n_steps // len(self.journal.stage_of[learnt.name])
        size = Size(len(self.model.h), in_blocks, in_all, steps=n_steps)
        if not self.run.method.stamp and getattr(plan.record.settings.recipe, "real", False):  # kept in their own files
            size = replace(size, kept_bytes=n_bytes(remembered(replace(learnt, memory={}), with_examples=True)))
        record = replace(
            plan.record,
            form=form,
            needs_question=needs_question(plan.task, form),
            code=checkpoint.training.code,
            size=size,
            memory=tuple(learnt.memory) or None,
            longest=learnt.longest or None,
        )
        if record.stage_size:
            encoded = (form.encode(self.model, example) for example in plan.task.examples)
            longest = max(len(example.prompt + example.answer) for example in encoded)
            record = replace(record, longest=longest, replay=self.journal.replayed.get(learnt.name))
        record.check_form()
        return record

    def statistics(self, task: str, learnt: Learnt) -> Tensors:
        taught = self.plans[task].task.examples if task in self.plans else self.run.data.examples(task, "train")[0]
        return route_statistics(self.model, Task(task, taught, learnt.form.labels))

    def why_not_apart(self, learnt: Learnt, is_stock: bool) -> str | None:
        """Why the tasks cannot keep a file each, whatever the rehearsal has shown."""
        if not is_stock:
            return f"Training {learnt.name} changed the backbone"
        if learnt.adapters is None:
            return f"lifelong() yielded no adapters for {learnt.name}"
        return next((f"Training {learnt.name} changed {task}" for task in self.journal.watched.changed()), None)

    def add_to(self, file: ModelFile) -> None:
        method = self.run.method
        file.learnts |= {learnt.name: learnt for learnt in self.unstored}
        if not method.stamp and any(learnt.adapters is not None for learnt in self.unstored):
            raise UserError("lamol.py stores no adapters. Put the method into a file, for --method of train.py.")
        has_choice = len({id(learnt.adapters) for learnt in file.learnts.values()}) > 1
        if (self.needs_router or file.has_router or has_choice) and not method.hook("predict"):
            lacking = [task for task in file.learnts if task not in file.routing]
            file.routing |= {task: self.statistics(task, file.learnts[task]) for task in lacking}

    @deferred_stop()  # or the steps since the last checkpoint would be lost
    def store(self, learnt: Learnt) -> None:
        """Just what was yielded, with its own form. Tasks that were learnt at once are stored with the last of them."""
        self.unstored.append(learnt)
        if len(self.unstored) < len(self.journal.stage_of[learnt.name]):
            return
        run, model, watched = self.run, self.model, self.journal.watched
        if run.method.stamp and parts_of(model) != self.stock_parts:
            raise UserError(
                f"{run.method.path} leaves modules or hooks in the model, where a later command would not find them. "
                "Add them only inside a plugged_in(), and yield after its `with`."
            )
        records = list(map(self.record_of, self.unstored))
        checkpoint = self.journal.checkpoint(learnt.name)
        is_stock = not records[0].stage_size and tensor_digest(model.state_dict()) == self.backbone.digest
        if not run.shares_weights and (reason := self.why_not_apart(learnt, is_stock)):
            if not run.method.stamp:
                raise needs_method_flag(reason)
            say(f"{reason}, so from now on all tasks are scored again after each one")
            live = {task: each for task, each, _ in watched.alive()}
            others = [task for task in run.results.tasks if task != learnt.name]
            run.use_one_file({task: live.get(task) or run.learnt(model, task) for task in others})
        if isinstance(run.weights, AdapterFiles):
            statistics = self.statistics(learnt.name, learnt)
            learnt_at = time.monotonic()
            records = [run.weights.save(model, run.method, records[0], learnt, statistics, run.announce)]
            watched.add(learnt.name, learnt)
        else:
            self.add_to(run.weights)
            learnt_at = time.monotonic()
            records = run.weights.save(model, run.method, records, is_stock, run.announce)
        # The steps and LAMOL's writing have clocks of their own.
        timed = checkpoint.seconds - checkpoint.resumed_seconds + self.journal.replay_seconds
        self.journal.replay_seconds = 0.0
        run.finish(records, checkpoint, max(0.0, learnt_at - self.began - timed), hardware(model.device))
        self.unscored += [record.task for record in records]
        self.unstored = []
