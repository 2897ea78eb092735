"""Find an input's task, which the paper has to be told.

When a task is learnt, we note where its inputs lie among the frozen backbone's features: a mean and a covariance.
A new input goes to the task with the nearest mean, by Mahalanobis distance (Wang et al. 2023, "EPI"). That needs
no stored examples and no training, and it does not depend on the order of the tasks.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from adapter import plugged_in
from data import Example, stable_hash, tokenize
from gpt2 import GPT2, chunks, pack
from plumbing.devices import tuning

DEPTH = 1 / 3  # the share of the blocks to run. Early features tell kinds of text apart, and cost little
N_TOKENS, N_TEXTS = 64, 500  # to read of a text, and to measure of a task
SHRINKAGE = 0.1  # toward a sphere, since a few hundred texts cannot fix a covariance of 768 x 768
# A question says much about the task, but a user need not give one. So a task has statistics for either case.
VIEWS: dict[str, Callable[[Example], str]] = {
    "context": lambda example: example.context,
    "question_and_context": lambda example: f"{example.question} {example.context}".lstrip(),
}


@torch.no_grad()
def features(model: GPT2, texts: Sequence[str]) -> Tensor:
    """Each text's mean state after an early block, with no adapters plugged in. (texts, C)"""
    # The state at position 0 is huge whatever the token, so EOS takes that place and is left out of the mean.
    sequences = [(model.eos, *tokenize(model, text)[:N_TOKENS]) for text in texts]
    distinct = sorted(set(sequences), key=lambda sequence: (len(sequence), sequence))
    means: list[Tensor] = []
    for chunk in chunks([len(sequence) for sequence in distinct], tuning(model.device).batch_cells):
        lengths = [len(sequence) - 1 for sequence in distinct[chunk]]
        batch = pack([list(sequence) for sequence in distinct[chunk]], lengths, model.device)
        x = model.wte(batch.tokens) + model.wpe(batch.positions)  # (T, C)
        with plugged_in(model, None):
            for block in model.h[: round(DEPTH * len(model.h))]:
                x = block(x, batch, None, 0.0)
        means += [states.mean(0) for states in x[batch.outputs].split(lengths)]
    by_sequence = dict(zip(distinct, means, strict=True))
    return torch.stack([by_sequence[sequence] for sequence in sequences]).cpu()


def statistics(model: GPT2, examples: Sequence[Example]) -> dict[str, Tensor]:
    """What is stored beside a task's adapters. They are not parameters: nothing here is trained."""
    found: dict[str, Tensor] = {}
    measure = cache(partial(features, model))  # without questions, the two views are one
    for view, text_of in VIEWS.items():
        x = measure(tuple(sorted(set(map(text_of, examples)), key=stable_hash)[:N_TEXTS]))
        found |= {f"{view}.mean": x.mean(0), f"{view}.covariance": x.T.cov(correction=0)}  # (C,), (C, C)
    return found


class Router:
    def __init__(self, model: GPT2, by_task: Mapping[str, Mapping[str, Tensor]], context_only: bool = False) -> None:
        self.model, self.tasks, self.context_only = model, sorted(by_task), context_only
        self.mark = "route-context" if context_only else "route"  # for the names of files
        self.whiteners, self.means = {}, {}
        for view in VIEWS:
            pooled = torch.stack([by_task[task][f"{view}.covariance"] for task in self.tasks]).double().mean(0)
            sphere = torch.eye(len(pooled)) * pooled.diagonal().mean().clamp(min=1e-9)
            # With covariance = L L^T, the Mahalanobis distance is the plain one after multiplying by L's inverse.
            self.whiteners[view] = torch.linalg.cholesky(torch.lerp(pooled, sphere.double(), SHRINKAGE)).inverse().T
            self.means[view] = torch.stack([by_task[task][f"{view}.mean"] for task in self.tasks])  # (tasks, C)

    def __call__(self, examples: Sequence[Example]) -> list[tuple[str, float]]:
        """Each example's nearest task, and the distance to it."""
        views = ["context" if self.context_only or not e.question else "question_and_context" for e in examples]
        x = features(self.model, [VIEWS[view](example) for view, example in zip(views, examples, strict=True)])
        choices = []
        for view, row in zip(views, x, strict=True):
            distances = ((row - self.means[view]).double() @ self.whiteners[view]).norm(dim=1)  # (tasks,)
            choices.append((self.tasks[int(distances.argmin())], float(distances.min())))
        return choices
