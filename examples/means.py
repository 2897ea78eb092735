"""No training at all: each distinct answer is a class, and an input gets the one whose mean of features is nearest.

This is the nearest class mean (Mensink et al. 2013) on a frozen model, as in Janson et al. 2022, "A Simple Baseline
that Questions the Use of Pretrained-Models in Continual Learning". They take an image model's last layer. We take the
states after GPT-2's last block, average them over the text, and scale that to a length of 1.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Example, Task, form_of
from evaluate import Learnt
from gpt2 import GPT2
from route import mean_states
from train import AdapterRecipe, Journal


def features(model: GPT2, examples: Sequence[Example]) -> Tensor:  # (examples, C)
    texts = [f"{example.context} {example.question}".rstrip() for example in examples]
    states = mean_states(model, texts, model.config.n_positions - 1, shares=[1.0])  # (examples, 1, C)
    return F.normalize(states[:, 0])


def predict(model: GPT2, tasks: Sequence[Learnt], examples: Sequence[Example]) -> list[str]:
    """`tasks` has the one that is named, or else all that the examples may belong to."""
    answers, means = zip(*(pair for task in tasks for pair in task.memory.items()), strict=True)
    points, centres = features(model, examples), torch.stack(means).cpu()  # a Mac's GPU has no float64
    distances = torch.cdist(points.double(), centres.double())  # (examples, classes)
    return [answers[nearest] for nearest in distances.argmin(1).tolist()]


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, AdapterRecipe]],
    seed: int = 0,
    earlier: Sequence[Learnt] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    for task, _ in tasks:
        classes: dict[str, list[Tensor]] = {}
        for example, row in zip(task.examples, features(model, task.examples), strict=True):
            classes.setdefault(example.answers[0], []).append(row)
        means = {answer: torch.stack(rows).mean(0).to(model.device) for answer, rows in classes.items()}
        yield Learnt(task.name, form_of(model, task), None, means)
