"""The one place where the method's typed values become the metadata that a run stores, and come back from it."""

import json
from collections.abc import Sequence
from dataclasses import fields
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import torch

from adapter import Adapters, plugged_in, restore
from data import Example, Form, Task, form_of, tokenize
from evaluate import Learnt
from gpt2 import GPT2, pack
from plumbing.adapter_run import AdapterRun
from plumbing.corpora import CORPORA
from plumbing.process import listed, warn
from plumbing.run import Run, backbone_name
from plumbing.stored import Metadata, same_design
from train import Recipe

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)


def training_metadata(run: Run, task: str, settings: dict[str, Any], trained_on: dict[str, Any]) -> Metadata:
    """All that decides what a task's training gives, as it will read back from a file."""
    backbone = {"backbone": backbone_name(run.backbone), "backbone_sha256": run.backbone}
    return json.loads(json.dumps({"task": task, "settings": settings, "trained_on": trained_on, "code": ""} | backbone))


def task_form(model: GPT2, examples: Sequence[Example], grading: dict[str, Any], limit: int | None) -> Metadata:
    """How to ask a task and to grade it. This is stored with its weights, so that asking needs no data."""
    form = form_of(model, Task("A task", examples, tuple(grading["labels"] or ()), limit))
    answers = form.labels or [example.answers[0] for example in examples]
    if n_cut := sum(len(tokenize(model, answer)) > form.answer_limit for answer in answers):
        warn(f"cut {n_cut} of {len(answers)} answers to {form.answer_limit} tokens; --answer-tokens sets that length")
    needs_question = form.question is None and all(example.question for example in examples)
    return grading | {"question": form.question, "needs_question": needs_question, "answer_limit": form.answer_limit}


def read_form(metadata: Metadata) -> Form:
    settings, labels = metadata["settings"], tuple(metadata["labels"] or ())
    gen_first = settings.get("one_pass", False)
    return Form(metadata["question"], settings["question_first"], metadata["answer_limit"], labels, gen_first)


def read_recipe(metadata: Metadata, kind: type[AnyRecipe]) -> AnyRecipe:
    """A setting that a file lacks gets its field's default, which has to mean what the code did without it."""
    stored = {field.name: metadata["settings"].get(field.name, field.default) for field in fields(kind)}
    settings: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored.items()}
    return kind(**settings)


def read_metrics(metadata: Metadata) -> Sequence[str]:
    """A built-in task is scored by today's metrics, whenever it was trained."""
    return CORPORA[metadata["task"]].metrics if metadata["task"] in CORPORA else metadata["metrics"]


@torch.no_grad()
def design_of(model: GPT2, widths: tuple[int, int], normalize: bool) -> list[float]:
    """What today's code computes from fixed tokens, with fixed weights in the adapters. So it is one for all seeds."""
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in Adapters(model, widths, normalize).state_dict().items()}
    noise = np.random.RandomState(0).randn(10_007)  # which numpy never changes. A prime, so that no two rows are alike
    tensors = {name: torch.tensor(np.resize(noise / (1, *shape)[-1] ** 0.5, shape)) for name, shape in shapes.items()}
    batch = pack([list(range(1, 9))], [1], model.device)
    x = model.wte(batch.tokens) + model.wpe(batch.positions)
    with plugged_in(model, restore(model, tensors, widths, normalize)):
        for block in model.h:  # not model(), which on a GPU rounds to bfloat16
            x = block(x, batch, None, 0.0)
    return [float(f"{number:.5g}") for number in model.ln_f(x)[0, :8].tolist()]


def check_designs(model: GPT2, run: Run, redo: Sequence[str] = ()) -> None:
    """Adapters load into any code of the same shapes, and would then answer differently without a word."""
    today, changed = cache(partial(design_of, model)), []
    for task, stored in run.metadata.items():
        if "design" in stored and task not in redo:
            now = today(tuple(stored["settings"]["widths"]), stored["settings"]["normalize"])
            changed += [] if same_design(stored["design"], now) else [task]
    if changed:
        warn(
            f"the model's code no longer computes what it did in the training of {listed(changed)}, so answers may "
            "be worse. Undo the edit of adapter.py or gpt2.py, or train again with --redo or in another folder"
        )


def read_adapters(model: GPT2, run: Run, task: str) -> Adapters | None:
    """From the task's file, whose checksum has to hold."""
    if not isinstance(run, AdapterRun):  # LAMOL answers every task with the same weights
        return None
    tensors, metadata = run.load_adapter(task)
    with run.must_fit(task):
        return restore(model, tensors, metadata["settings"]["widths"], metadata["settings"]["normalize"])


def read_learnt(model: GPT2, run: Run, task: str) -> Learnt:
    adapters, metadata = read_adapters(model, run, task), run.metadata[task]
    return Learnt(metadata["task"], read_form(metadata), adapters)
