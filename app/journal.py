"""The journal that a command hands to `lifelong`: checkpoints, curves, replay, and the tasks that are stored."""

import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from app.answer import decoding_progress
from app.method.calling import Tensors, content_of, state_of
from app.method.rehearsal import Habits
from app.plan import Plan
from app.run.card import ReplayCount
from app.run.checkpoint import Begun, Checkpoint
from app.run.facts import Trained
from app.run.folder import Run
from app.run.texts import is_replayed, read_replay, replay_path, save_replay
from app.tasks.splits import subset
from app.unseen import without
from app.workers import describe_model
from data import Form, batches
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.console import say, warn
from plumbing.errors import UserError
from train import Journal


class Earlier:
    """The finished tasks as the method has them, watched for a change that it makes to one."""

    def __init__(self, run: Run, model: GPT2) -> None:
        self.run = run
        self.model = model
        self.watched: list[tuple[str, weakref.ref[Learnt], object]] = []  # each with its content as it was stored
        self.held: list[Learnt] = []

    def watch(self, task: str, learnt: Learnt) -> Learnt:
        """train.py's own method lets go of its tasks, so that a long stream needs no more memory, and so do we."""
        if not self.run.shares_weights:
            self.watched.append((task, weakref.ref(learnt), content_of(learnt)))
            self.held = [*self.held, learnt] if self.run.method.stamp else [learnt]
        return learnt

    def alive(self) -> Iterator[tuple[str, Learnt]]:
        if self.run.shares_weights:
            return ((task, self.run.learnt(self.model, task)) for task in self.run.cards)
        return ((task, learnt) for task, held, _ in self.watched if (learnt := held()))

    def changed(self) -> list[str]:
        return [task for task, held, content in self.watched if (learnt := held()) and content_of(learnt) != content]

    def whole(self, task: str) -> Learnt:
        """There is only one copy of each at a time, also of the modules that one has from another."""
        return dict(self.alive()).get(task) or self.watch(task, self.run.learnt(self.model, task, self.lend))

    def lend(self, task: str) -> Tensors:
        return state_of(self.whole(task))

    def lazy(self, task: str) -> Learnt:
        """A Learnt whose file is read only when a field is used."""
        card = self.run.cards[task]
        fields = {
            "whole": cached_property(lambda _: self.whole(task)),
            "adapters": cached_property(lambda stored: stored.whole.adapters),
            "memory": cached_property(lambda stored: stored.whole.memory),
            "examples": cached_property(lambda stored: stored.whole.examples),
        }
        learnt: Learnt = object.__new__(type("Stored", (Learnt,), fields))  # since __init__ would set every field
        vars(learnt).update(name=task, form=card.form, longest=card.longest or 0, plugged_in=self.run.method.plugged_in)
        return learnt


def dev_loss(model: GPT2, plan: Plan, form: Form) -> Callable[[], float] | None:
    """The sample is small enough for its four forward passes to cost about 1.5% of the training."""
    task, recipe = plan.task.name, plan.card.settings.recipe
    n_seen = recipe.steps * recipe.batch_size if recipe.steps else len(plan.task.examples) * recipe.epochs
    size = min(max(n_seen // 150, 1), 128)
    try:
        if isinstance(rows := plan.rows["dev"], str):
            raise UserError(rows)
        examples = subset(without(task, "dev", rows.examples, set(plan.card.inherited or ())), size)
        dev = [form.encode(model, example) for example in examples[:size]]
    except UserError as error:
        say(f"{task}: its curve will have no dev loss. {error}")
        return None

    @torch.no_grad()
    def measure() -> float:
        losses = [F.cross_entropy(model(batch), y, reduction="none") for batch, y in batches(dev, model.device)]
        return torch.cat(losses).mean().item()

    return measure


class RunJournal(Journal):
    def __init__(self, run: Run, model: GPT2, stages: Sequence[Sequence[Plan]], habits: Habits) -> None:
        """Only the upper bound has several tasks in a stage."""
        self.run = run
        self.model = model
        self.habits = habits
        self.stage_of = {plan.task.name: stage for stage in stages for plan in stage}
        self.checkpoints: dict[str, Checkpoint] = {}  # by the first task of their stage
        self.replayed: dict[str, ReplayCount] = {}  # by task
        self.task = ""  # the one that is being trained
        self.earlier = Earlier(run, model)
        self.replay_seconds = 0.0  # in this process

    @property
    def goes_on_from_earlier(self) -> bool:
        return self.run.shares_weights or self.habits.builds_on_earlier

    def checkpoint(self, task: str) -> Checkpoint:
        """Made when it is first needed, since it may depend on the weights that came before."""
        run, cards = self.run, [plan.card for plan in self.stage_of[task]]
        if (first := cards[0].task) not in self.checkpoints:
            data = [[card.task, card.trained_on.sha256] for card in cards]
            after = [
                [name, card.sha256] for name, card in run.cards.items() if self.goes_on_from_earlier and name != first
            ]
            private = any(map(run.is_private, cards)) or (self.goes_on_from_earlier and run.has_users_text)
            self.checkpoints[first] = Checkpoint(run.folder, Begun(cards[0], data, after), first in run.redo, private)
        return self.checkpoints[first]

    def begin(self, task: str, form: Form, adapters: nn.Module | None = None) -> None:
        self.task = task
        plan = self.stage_of[task][0]
        self.checkpoint(task).curve.dev_loss = dev_loss(self.model, plan, form)
        self.run.facts.add(*(each.data.place for each in self.stage_of[task]))
        self.run.save_facts()
        if adapters is not None and (start := plan.card.settings.start_from):
            adapters.load_state_dict(state_of(self.run.learnt(self.model, start)))

    def replay(self, examples: Iterable[Any]) -> list[Any]:
        """LAMOL's are written down, and a resumed task reads them back. Any others are simply made again."""
        run, task = self.run, self.task
        checkpoint, plan, path = self.checkpoint(task), self.stage_of[task][0], replay_path(run.folder, task)
        recipe = plan.card.settings.recipe
        wanted = round(getattr(recipe, "gamma", 0) * len(plan.task.examples))
        if not checkpoint.resumable:  # one that --redo gave up must never be resumed with these examples
            checkpoint.path.unlink(missing_ok=True)
        if not checkpoint.resumable or not path.exists():  # only a checkpoint can vouch for the file
            started = time.monotonic()
            with decoding_progress(self.model, wanted):
                made = list(examples)
            if not wanted or not all(map(is_replayed, made)):
                print(f"{task}: replaying {len(made)} examples")
                return made
            save_replay(path, run.has_users_text, made)
            self.replay_seconds += (seconds := time.monotonic() - started)
            run.facts.add(Trained(task, "", {"replay_seconds": round(seconds, 1)}))
            run.save_facts()
        kept = read_replay(path)
        by_task = dict(sorted(Counter(example.task for example in kept).items()))
        self.replayed[task] = ReplayCount(wanted, len(kept), by_task)
        counts = "".join(f", {count} {name}" for name, count in by_task.items())
        print(f"{task}: replaying {len(kept)} of {wanted} examples{counts}")
        if 2 * len(kept) < wanted:
            cause = (
                "the earlier tasks have no more" if getattr(recipe, "real", False) else "the model wrote the rest badly"
            )
            warn(f"{task} replays only {len(kept)} of {wanted} examples, since {cause}. Expect it to forget more")
        return kept

    def announce(self) -> None:
        stage = self.stage_of[self.task]
        names = ", ".join(plan.task.name for plan in stage)
        size = sum(weight.numel() for weight in self.model.parameters() if weight.requires_grad)
        trained = f"{size:,} {'shared' if self.run.shares_weights else 'new'} parameters"
        trained = "the whole model" if all(weight.requires_grad for weight in self.model.parameters()) else trained
        n_examples = sum(len(plan.task.examples) for plan in stage)
        n_examples += self.replayed[self.task].kept if self.task in self.replayed else 0
        recipe = stage[0].card.settings.recipe
        length = f"{recipe.steps * len(stage):,} step(s)" if recipe.steps else f"{recipe.epochs} epoch(s)"
        adjusted = stage[0].adjustments and f"; this data changes the recipe's {stage[0].adjustments}"
        say(f"{names}: training {trained} on {n_examples:,} examples, {length}{adjusted}")

    def steps(self, optimizer: torch.optim.Optimizer, n_steps: int) -> Iterable[int]:
        if not self.task:
            raise UserError("lifelong() has to call journal.begin(task.name, form) before it hands fit() the journal.")
        describe_model(self.model, self.stage_of[self.task][0].card.settings.shape)
        self.announce()
        return self.checkpoint(self.task).steps(self.model, optimizer, n_steps)

    def note(self, loss: Tensor, n_tokens: int) -> None:
        self.checkpoint(self.task).note(loss, n_tokens)

    def read_back(self, learnt: Learnt) -> Learnt:
        is_stored = learnt.name in self.run.cards and learnt.name not in self.run.redo
        return self.earlier.lazy(learnt.name) if is_stored else learnt
