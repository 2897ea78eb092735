"""Find an input's task, which the paper has to be told.

When a task is learnt, we note where its inputs lie among the frozen backbone's features: a mean for each label, and
the covariance around those means. A task with open answers counts as one label. A new input goes to the nearest by
Mahalanobis distance (Wang et al. 2023, "EPI"), and between like labels their own adapters help to decide. That needs
no stored examples and no training, and it does not depend on the order of the tasks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adapter import plugged_in
from data import Example, Task, batches, stable_hash, tokenize
from evaluate import Learnt
from gpt2 import GPT2, chunks, pack
from plumbing.devices import limits
from plumbing.errors import NoRoom

DEPTHS = (1 / 12, 4 / 12, 8 / 12)  # the shares of the blocks after which states are taken
N_TOKENS, N_TEXTS, N_PER_LABEL = 64, 500, 200  # to read of a text, and to measure of an open task and of a label
TO_SPHERE = 0.01  # how far the covariance is shrunk, since so few texts cannot fix one of 2,304 x 2,304
SHRINKAGE = 0.1  # the same, where a task has only one mean at one depth: see unpack()
N_CANDIDATES = 3  # the labels that the adapters decide between
ANGLE_WEIGHT = 300  # of a label's cosine, against its log probability under its adapters
SHARPNESS = 5  # for the confidence: a label's odds fall as this power of its squared distance
OFF_SPAN = 0.01  # and in that distance, this is the weight of the directions in which no two labels differ
# A question says much about the task, but a user need not give one. So a task has statistics for either case.
VIEWS: dict[str, Callable[[Example], str]] = {
    "context": lambda example: example.context,
    "question_and_context": lambda example: f"{example.question} {example.context}".lstrip(),
}


@torch.no_grad()
def mean_states(model: GPT2, texts: Sequence[str]) -> Tensor:
    """Each text's mean state at each of the depths, with no adapters plugged in. (texts, depths, C)"""
    # The state at position 0 is huge whatever the token, so EOS takes that place and is left out of the mean.
    sequences = [(model.eos, *tokenize(model, text)[:N_TOKENS]) for text in texts]
    distinct = sorted(set(sequences), key=lambda sequence: (len(sequence), sequence))
    depths, means = [round(share * len(model.h)) for share in DEPTHS], list[Tensor]()
    for chunk in chunks([len(sequence) for sequence in distinct], limits(model.device).batch_cells):
        lengths = [len(sequence) - 1 for sequence in distinct[chunk]]
        batch = pack([list(sequence) for sequence in distinct[chunk]], lengths, model.device)
        every_token = replace(batch, outputs=torch.arange(len(batch.tokens), device=model.device))
        states = [model.wte(batch.tokens) + model.wpe(batch.positions)]  # each (T, C)
        with plugged_in(model, None):
            for block in model.h[: max(depths)]:
                states.append(block(states[-1], every_token, None, 0.0))
        chosen = torch.stack([states[depth] for depth in depths], 1)  # (T, depths, C)
        means += [of_text.mean(0) for of_text in chosen[batch.outputs].split(lengths)]
    by_sequence = dict(zip(distinct, means, strict=True))
    return torch.stack([by_sequence[sequence] for sequence in sequences]).cpu()


def route_statistics(model: GPT2, task: Task) -> dict[str, Tensor]:
    """What is stored beside a task's adapters. They are not parameters: nothing here is trained."""
    groups: dict[int, list[Example]] = {}  # by the label's place in task.labels
    for example in task.examples:
        groups.setdefault(task.labels.index(example.answers[0]) if task.labels else -1, []).append(example)
    found, most = {"labels": torch.tensor(list(groups)).float()}, N_PER_LABEL if task.labels else N_TEXTS
    for view, text_of in VIEWS.items():
        if view == "context" or any(example.question for example in task.examples):  # or else the two are one
            texts = [sorted(set(map(text_of, group)), key=stable_hash)[:most] for group in groups.values()]
            x = mean_states(model, [text for some in texts for text in some]).flatten(1).split(list(map(len, texts)))
            spread = torch.cat([rows - rows.mean(0) for rows in x])  # (texts, F), with F = depths * C
            lower = torch.ones(spread.size(1), spread.size(1), dtype=torch.bool).tril()
            found[f"{view}.means"] = torch.stack([rows.mean(0) for rows in x])  # (labels, F)
            found[f"{view}.triangle"] = (spread.T @ spread / len(spread))[lower]  # the covariance is symmetric
    return found


def unpack(stored: Mapping[str, Tensor], view: str, used: slice) -> tuple[Tensor, Tensor]:
    """A task's means, and the lower triangle of its covariance, for the `used` features."""
    if "labels" not in stored:  # files may also hold a single mean and a whole covariance, for the middle depth alone
        return stored[f"{view}.mean"][None], stored[f"{view}.covariance"].tril()
    view = view if f"{view}.means" in stored else "context"
    means = stored[f"{view}.means"]
    lower = torch.ones(means.size(1), means.size(1), dtype=torch.bool).tril()
    return means[:, used], torch.zeros(lower.shape).masked_scatter(lower, stored[f"{view}.triangle"])[used, used]


class Router:
    def __init__(self, model: GPT2, by_task: Mapping[str, Mapping[str, Tensor]], context_only: bool = False) -> None:
        self.model, self.tasks, self.context_only = model, sorted(by_task), context_only
        self.labels = [(task, int(label)) for task in self.tasks for label in by_task[task].get("labels", [-1])]
        self.is_closed = torch.tensor([place >= 0 for _, place in self.labels])
        C, is_whole = model.config.n_embd, all("labels" in stored for stored in by_task.values())
        self.used: slice = slice(None) if is_whole else slice(C, 2 * C)  # the features that every task has
        shrinkage = TO_SPHERE if is_whole else SHRINKAGE
        self.whiteners, self.means = {}, {}
        for view in VIEWS:
            means, pooled = [], torch.zeros((), dtype=torch.double)
            for task in self.tasks:
                of_task, covariance = unpack(by_task[task], view, self.used)
                means.append(of_task)
                pooled = pooled + covariance.double() / len(self.tasks)
            identity = torch.eye(len(pooled), dtype=torch.double)
            shrunk = torch.lerp(pooled, identity * pooled.diagonal().mean().clamp(min=1e-9), shrinkage)
            # With covariance = L L^T, the Mahalanobis distance is the plain one after multiplying by L's inverse.
            root = torch.linalg.cholesky(shrunk + shrunk.tril(-1).T)
            self.whiteners[view] = torch.linalg.solve_triangular(root, identity, upper=False).T
            self.means[view] = torch.cat(means).double() @ self.whiteners[view]  # (L, F), over all tasks' labels

    def whitened(self, examples: Sequence[Example]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """For each view: the rows of its examples, their features (rows, F), and the labels' means (L, F)."""
        views = ["context" if self.context_only or not e.question else "question_and_context" for e in examples]
        texts = [VIEWS[view](example) for view, example in zip(views, examples, strict=True)]
        x = mean_states(self.model, texts).flatten(1)[:, self.used].double()
        for view in set(views):
            rows = [row for row in range(len(x)) if views[row] == view]
            yield rows, x[rows] @ self.whiteners[view], self.means[view]

    def measure(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:  # each (examples, L)
        """The distance to each label's mean, and the cosine of the angle to it, seen from the closed labels' centre.

        A new text lies less far out than those that made a mean, so among like labels the distance favours the
        central ones. The angle does not.
        """
        distances, cosines = torch.empty(2, len(examples), len(self.labels), dtype=torch.double)
        for rows, points, means in self.whitened(examples):
            distances[rows], centre = torch.cdist(points, means), means[self.is_closed].mean(0)
            cosines[rows] = F.normalize(points - centre) @ F.normalize(means - centre).T
        return distances, cosines.masked_fill(~self.is_closed, -torch.inf)

    def likeliest(self, distances: Tensor, cosines: Tensor) -> Tensor:  # (examples,)
        """An open task if it is nearest, and otherwise the closed label at the smallest angle."""
        nearest = distances.argmin(1)
        return torch.where(self.is_closed[nearest], cosines.argmax(1), nearest)

    def __call__(self, examples: Sequence[Example]) -> list[tuple[str, float]]:
        """By the router alone: each example's task, and the distance to it."""
        distances, cosines = self.measure(examples)
        columns = self.likeliest(distances, cosines).tolist()
        return [(self.labels[column][0], float(row[column])) for column, row in zip(columns, distances, strict=True)]

    def log_probs(self, examples: Sequence[Example]) -> Tensor:  # (examples, L)
        """Only ratios of distances count, so an input that is no nearer to one label than to most has no favourite.

        Most of a distance is the text's wording, which lies off the span of the means and is the same for every label.
        "None of these" is one more candidate, at half the mean squared distance.
        """
        squares = torch.empty(len(examples), len(self.labels), dtype=torch.double)
        for rows, points, means in self.whitened(examples):
            span = torch.linalg.qr((means[1:] - means[0]).T).Q  # (F, L - 1)
            within, whole = torch.cdist(points @ span, means @ span), torch.cdist(points, means)
            squares[rows] = torch.lerp(within.square(), whole.square(), OFF_SPAN).clamp(min=1e-12)
        candidates = torch.cat([squares, squares.mean(1, keepdim=True) / 2], 1)
        return (-SHARPNESS * candidates.log()).log_softmax(1)[:, :-1]


@torch.no_grad()
def answer_log_probs(model: GPT2, learnt: Learnt, examples: Sequence[Example]) -> Tensor:  # (examples,)
    """How likely a task finds each example's first answer: a label as a whole, and an open answer per token."""
    form, encoded, found = learnt.form, {}, torch.full((len(examples),), -torch.inf, dtype=torch.double)
    for row, example in enumerate(examples):
        with suppress(NoRoom):
            encoded[row] = form.encode(model, example)
    rows = sorted(encoded, key=lambda row: len(encoded[row].prompt))
    with plugged_in(model, learnt.adapters):
        parts = batches([encoded[row] for row in rows], model.device)
        losses = iter([x for batch, y in parts for x in F.cross_entropy(model(batch), y, reduction="none").tolist()])
    for row in rows:
        found[row] = -sum(next(losses) for _ in encoded[row].answer) / (1 if form.labels else len(encoded[row].answer))
    return found


class Choice(NamedTuple):
    task: str
    label: str | None  # None if the task's answers are open
    distance: float
    nearest_label: str | None  # what the router alone would have said


def decide(router: Router, learnt: Callable[[str], Learnt], examples: Sequence[Example]) -> list[Choice]:
    """Of the router's likeliest labels, the one that it and the label's own adapters find likeliest together."""

    @cache
    def label_of(column: int) -> str | None:
        task, place = router.labels[column]
        return learnt(task).form.labels[place] if place >= 0 else None

    distances, cosines = router.measure(examples)
    priors, candidates = (ANGLE_WEIGHT * cosines).topk(min(N_CANDIDATES, len(router.labels)))  # (examples, 3)
    first = router.likeliest(distances, cosines)
    best, chosen = torch.full_like(priors[:, 0], -torch.inf), first.clone()
    for prior, columns in zip(priors.T, candidates.T, strict=True):
        # An adapter can only lower a score, so a label whose prior is not above the best so far need not be tried.
        worth_trying = (router.is_closed[first] & (prior > best)).nonzero()[:, 0].tolist()
        for task in router.tasks:
            if rows := [row for row in worth_trying if router.labels[columns[row]][0] == task]:
                asked = [replace(examples[row], answers=(label_of(int(columns[row])) or "",)) for row in rows]
                scores = prior[rows] + answer_log_probs(router.model, learnt(task), asked)
                chosen[rows] = torch.where(scores > best[rows], columns[rows], chosen[rows])
                best[rows] = torch.maximum(scores, best[rows])
    return [
        Choice(router.labels[column][0], label_of(column), float(row[column]), label_of(alone))
        for column, alone, row in zip(chosen.tolist(), first.tolist(), distances, strict=True)
    ]


def confidences(model: GPT2, router: Router | None, learnt: Learnt, answered: Sequence[Example]) -> list[float]:
    """The probability that the router gives to each answer's label, times that which the model gives to the answer."""
    log_probs = answer_log_probs(model, learnt, answered)
    if router and len(router.labels) > 1:  # a ratio needs two
        own = {place: column for column, (task, place) in enumerate(router.labels) if task == learnt.name}
        for row, prior in enumerate(router.log_probs(answered)):
            place = learnt.form.labels.index(answered[row].answers[0]) if learnt.form.labels else -1
            log_probs[row] += prior[own[place]] if place in own else prior[list(own.values())].min()  # it has no mean
    return log_probs.exp().tolist()
