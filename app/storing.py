"""Putting what a method yields into its run folder."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from app.journal import RunJournal
from app.method.calling import Tensors, content_of, place_in_memory, state_of
from app.plan import Plan, needs_question
from app.run.backbone import Backbone, hardware
from app.run.card import Card, Size
from app.run.facts import Trained
from app.run.older import cut_as, read_card
from app.run.texts import Rows
from app.run.weights import AdapterFiles, ModelFile
from app.unseen import Unseen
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
    def __init__(self, backbone: Backbone, plans: dict[str, Plan], journal: RunJournal, unseen: Unseen) -> None:
        self.run = backbone.run
        self.backbone = backbone
        self.model = backbone.model
        self.plans = plans
        self.journal = journal
        self.unseen = unseen
        self.stock_parts = parts_of(self.model)
        self.began = time.monotonic()  # when the method last took over
        self.unstored: list[Learnt] = []  # of a stage that has more to come

    def borrowed_by(self, learnt: Learnt) -> dict[str, list[str]]:
        """The tensors in its modules that an earlier task has brought, each with that task and its name there."""
        owners: dict[object, list[str]] = {}
        for task, other in self.journal.earlier.alive():
            if other.adapters is learnt.adapters:  # which it uses, and does not build on
                return {}
            theirs = state_of(other).items()
            owners |= {
                place_in_memory(t): [task, name] for name, t in theirs if name not in self.run.cards[task].borrowed
            }
        return {name: owners[place] for name, t in state_of(learnt).items() if (place := place_in_memory(t)) in owners}

    def card_of(self, learnt: Learnt) -> Card:
        run, model, plan = self.run, self.model, self.plans[learnt.name]
        checkpoint = self.journal.checkpoint(learnt.name)
        in_blocks, in_all = (sum(weight.numel() for weight in part.parameters()) for part in (model.h, model))
        borrowed = self.borrowed_by(learnt)
        owners = [task for task in run.cards if any(task == owner for owner, _ in borrowed.values())]
        card = replace(
            plan.card,
            form=cut_as(plan.card.form, learnt.form),
            needs_question=needs_question(plan.task, learnt.form),
            inherited=self.unseen.inherited(plan.card, owners, run.cards),
            code=checkpoint.begun.card.code,
            size=Size(len(model.h), in_blocks, in_all, steps=checkpoint.n_steps // len(self.unstored)),
            memory=tuple(learnt.memory) or None,
            shares_weights=run.shares_weights,
            builds_on={task: run.cards[task].sha256 for task in owners},
            borrowed=borrowed,
            longest=learnt.longest or None,
            replay=self.journal.replayed.get(learnt.name),
        )
        if read_card(json.loads(json.dumps(card.stored(), default=repr))).form != card.form:
            raise UserError(  # since a later command has to ask it as it was taught
                f"The form of {card.task} would not read back from a file as it is. Edit Form itself, in data.py, "
                "and give it only fields of texts, numbers and tuples of those."
            )
        return card

    def statistics(self, task: str, learnt: Learnt) -> Tensors:
        taught = self.plans[task].task.examples if task in self.plans else self.unseen.sources.training_examples(task)
        card = self.plans[task].card if task in self.plans else self.run.cards[task]
        return route_statistics(self.model, Task(task, taught, learnt.form.labels), card.settings.is_small)

    def why_not_apart(self, learnt: Learnt, is_stock: bool) -> str | None:
        """Why the tasks cannot keep a file each."""
        earlier = self.journal.earlier
        if not is_stock:
            return f"Training {learnt.name} changed the backbone"
        if learnt.adapters is None:
            return f"lifelong() yielded no adapters for {learnt.name}"
        reasons = [f"Training {learnt.name} changed {task}" for task in earlier.changed()]
        reasons += [
            f"{learnt.name} has the modules of {t}" for t, old in earlier.alive() if old.adapters is learnt.adapters
        ]
        return next(iter(reasons), None)

    def add_to(self, file: ModelFile) -> None:
        """Only a choice among modules needs a router. The first task goes by what the rehearsal has shown."""
        file.learnts |= {learnt.name: learnt for learnt in self.unstored}
        n_choices = len({id(learnt.adapters) for learnt in file.learnts.values()})
        is_foreseen = (
            len(file.learnts) == 1 and self.journal.habits.needs_router and self.unstored[0].adapters is not None
        )
        needs_router = (n_choices > 1 or is_foreseen) and not self.run.method.hook("predict")
        tasks = file.learnts.items() if needs_router else ()
        file.routing = {task: file.routing.get(task) or self.statistics(task, learnt) for task, learnt in tasks}

    def announce(self, cards: Sequence[Card], learnt_at: float) -> None:
        """All else of these tasks is written before their weights. Those that were trained together share the time."""
        run, journal = self.run, self.journal
        checkpoint = journal.checkpoint(cards[0].task)
        timed = checkpoint.seconds - checkpoint.resumed_seconds + journal.replay_seconds  # by clocks of their own
        journal.replay_seconds = 0.0
        for card in cards:
            plan, replaying = self.plans[card.task], card.replay and run.facts.last(Trained, card.task)
            times = {
                "train_seconds": round(checkpoint.seconds / len(cards), 1),
                **(replaying.times if replaying else {}),
            }
            times["other_seconds"] = round(max(0.0, learnt_at - self.began - timed) / len(cards), 1)
            for split, rows in plan.rows.items():
                if isinstance(rows, Rows):
                    run.keep(card.task, card.sha256, split, rows)
            run.facts.add(replace(plan.data.place, weights=card.sha256))
            run.facts.add(Trained(card.task, card.sha256, times, asdict(hardware(self.model.device))))
        run.save_facts()

    @deferred_stop()  # or the steps since the last checkpoint would be lost
    def store(self, learnt: Learnt) -> list[str]:
        """Just what was yielded. Returns the tasks stored: those that are learnt at once wait for the last."""
        content_of(learnt)  # which refuses what cannot be stored
        self.unstored.append(learnt)
        if len(self.unstored) < len(self.journal.stage_of[learnt.name]):
            return []
        run, model, earlier = self.run, self.model, self.journal.earlier
        if parts_of(model) != self.stock_parts:
            raise UserError(
                f"{run.method.module.__file__} leaves modules or hooks in the model, where a later command would not "
                "find them. Add them only inside a plugged_in(), and yield after its `with`."
            )
        checkpoint = self.journal.checkpoint(learnt.name)
        is_stock = tensor_digest(model.state_dict()) == self.backbone.digest
        if not run.shares_weights and (reason := self.why_not_apart(learnt, is_stock)):
            say(f"{reason}, so from now on all tasks are scored again after each one")
            run.use_one_file({task: earlier.whole(task) for task in run.cards if task != learnt.name})
        cards = list(map(self.card_of, self.unstored))
        if isinstance(run.weights, AdapterFiles):
            statistics = self.statistics(learnt.name, learnt)
            announce = partial(self.announce, learnt_at=time.monotonic())
            cards = run.weights.save(model, run.method, cards[0], learnt, statistics, announce)
        else:
            self.add_to(run.weights)
            cards = run.weights.save(
                model, run.method, cards, is_stock, partial(self.announce, learnt_at=time.monotonic())
            )
        run.finish(cards)
        earlier.watch(learnt.name, learnt)
        if checkpoint.redo:
            checkpoint.curve.save()
        self.unstored = []
        return [card.task for card in cards]
