"""Find an input's task, which the paper has to be told, and help a task's adapters to choose among its labels.

When a task is learnt, we note where its inputs lie among the frozen backbone's features: a mean for each label, and
the covariance around those means. A task with open answers counts as one label. A new input goes to the nearest by
Mahalanobis distance (Wang et al. 2023, "EPI"). That needs no stored examples and no training, and it does not depend
on the order of the tasks.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from adapter import plugged_in
from data import Example, Task, batches, stable_hash, tokenize
from evaluate import Learnt, predict
from gpt2 import GPT2, chunks, pack
from plumbing.devices import limits
from plumbing.errors import NoRoom

DEPTHS = (1 / 12, 4 / 12, 8 / 12)  # the shares of the blocks after which states are taken
N_TEXTS, N_PER_LABEL = 500, 200  # to measure of an open task, and of a label
TO_SPHERE = 0.01  # how far the covariance is shrunk, since so few texts cannot fix one of 2,304 x 2,304
N_DIRECTIONS = 256  # that the short form keeps of such a covariance
N_CANDIDATES = 3  # the router's labels that compete with the adapters' own
NEAR_TIE = 0.05  # between tasks, a label competes if its cosine is within this of the best
ANGLE_WEIGHT = 50  # and its cosine, times this, is added to its own adapters' log probability
SHARPNESS = 5  # a label's odds fall as this power of its squared distance
OFF_SPAN = 0.01  # and in that distance, this is the weight of the directions in which no two labels differ
# A question says much about the task, but a user need not give one. So a task has statistics for either case.
VIEWS: dict[str, Callable[[Example], str]] = {
    "context": lambda example: example.context,
    "question_and_context": lambda example: f"{example.question} {example.context}".lstrip(),
}


def without_middle(tokens: list[int], room: int) -> list[int]:
    return tokens if len(tokens) <= room else tokens[: room // 2] + tokens[room // 2 - room :]


def mean_states(model: GPT2, texts: Sequence[str], length: int, shares: Sequence[float] = ()) -> Tensor:
    """Each text's mean state at the DEPTHS, or at other `shares`, with no adapters plugged in. (texts, depths, C)"""
    return states_of(model, [without_middle(tokenize(model, text), length) for text in texts], shares)


@torch.no_grad()
def states_of(model: GPT2, tokenized: Sequence[list[int]], shares: Sequence[float] = ()) -> Tensor:
    # The state at position 0 is huge whatever the token, so EOS takes that place and is left out of the mean.
    sequences = [(model.eos, *tokens) for tokens in tokenized]
    distinct = sorted(set(sequences), key=lambda sequence: (len(sequence), sequence))
    depths = [round(share * len(model.h)) for share in shares or DEPTHS]
    means = list[Tensor]()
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


def moments(x: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """From each label's features: their means (labels, F), and the covariance (F, F) around those."""
    spread = torch.cat([rows - rows.mean(0) for rows in x])  # (texts, F), with F = depths * C
    return torch.stack([rows.mean(0) for rows in x]), spread.T @ spread / len(spread)


def short_form(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The features' deviations (F,), and their correlations' largest directions (F, N_DIRECTIONS) in 16 bits.

    A factor times itself has a Cholesky root however it is rounded, which a rounded covariance may not.
    """
    deviations = covariance.diagonal().sqrt()
    sizes, directions = torch.linalg.eigh(covariance / torch.outer(deviations, deviations).clamp(min=1e-20))  # rising
    return deviations, (directions * sizes.clamp(min=0).sqrt())[:, -N_DIRECTIONS:].half().contiguous()


def long_form(deviations: Tensor, factor: Tensor) -> Tensor:  # (F, F)
    """What the factor leaves of a feature's variance goes on the diagonal."""
    correlations = factor.float() @ factor.float().T
    correlations.diagonal().clamp_(min=1)
    return correlations * torch.outer(deviations, deviations)


def root_of(covariance: Tensor, shrinkage: float) -> Tensor:
    """With covariance = R R^T, the Mahalanobis distance is the plain one after dividing by R. Reads the lower half."""
    sphere = torch.eye(len(covariance), dtype=torch.double) * covariance.diagonal().mean().clamp(min=1e-9)
    return torch.linalg.cholesky(torch.lerp(covariance.double(), sphere, shrinkage))


def whitened(x: Tensor, root: Tensor) -> Tensor:  # (rows, F) -> (rows, F)
    return torch.linalg.solve_triangular(root, x.double().T, upper=False).T


def reach(x: Sequence[Tensor], is_short: bool = False) -> Tensor:
    """How far 19 in 20 new texts lie from their nearest label. A fifth of ours stand for those, being left out."""
    means, covariance = moments([rows[torch.arange(len(rows)) % 5 != 1] for rows in x])
    new = torch.cat([rows[1::5] for rows in x])
    root = root_of(long_form(*short_form(covariance)) if is_short else covariance, TO_SPHERE)
    distances = torch.cdist(whitened(new, root), whitened(means, root)).amin(1).float()
    return distances.quantile(0.95) if len(new) else torch.tensor(torch.inf)


def route_statistics(model: GPT2, task: Task, is_short: bool = False) -> dict[str, Tensor]:
    """What is stored beside a task's adapters. They are not parameters: nothing here is trained."""
    groups: dict[int, list[Example]] = {}  # by the label's place in task.labels
    for example in task.examples:
        groups.setdefault(task.labels.index(example.answers[0]) if task.labels else -1, []).append(example)
    most = N_PER_LABEL if task.labels else N_TEXTS
    length = model.config.n_positions - 1  # all that adapters can read
    found = {"labels": torch.tensor(list(groups)).float(), "length": torch.tensor(float(length))}
    for view, text_of in VIEWS.items():
        if view == "context" or any(example.question for example in task.examples):  # or else the two are one
            texts = [sorted(set(map(text_of, group)), key=stable_hash)[:most] for group in groups.values()]
            states = mean_states(model, [text for some in texts for text in some], length)
            x = states.flatten(1).split(list(map(len, texts)))
            found[f"{view}.means"], covariance = moments(x)
            if is_short:
                found[f"{view}.deviations"], found[f"{view}.factor"] = short_form(covariance)
            else:  # it is symmetric
                found[f"{view}.triangle"] = covariance[torch.ones_like(covariance, dtype=torch.bool).tril()]
            if task.labels:
                found[f"{view}.reach"] = reach(x, is_short)
    return found


def unpack(stored: Mapping[str, Tensor], view: str) -> tuple[Tensor, Tensor]:
    """A task's means, and the lower triangle of its covariance."""
    view = view if f"{view}.means" in stored else "context"
    means = stored[f"{view}.means"]
    if f"{view}.triangle" not in stored:
        return means, long_form(stored[f"{view}.deviations"], stored[f"{view}.factor"]).tril()
    lower = torch.ones(means.size(1), means.size(1), dtype=torch.bool).tril()
    return means, torch.zeros(lower.shape).masked_scatter(lower, stored[f"{view}.triangle"])


class Nearest(NamedTuple):
    task: str
    label: int  # its place among the task's labels, or -1 if the answers are open
    distance: float


class Router:
    def __init__(self, model: GPT2, by_task: Mapping[str, Mapping[str, Tensor]], context_only: bool = False) -> None:
        self.model = model
        self.by_task = dict(sorted(by_task.items()))
        self.context_only = context_only
        self.labels = [(task, int(place)) for task, stored in self.by_task.items() for place in stored["labels"]]
        self.is_closed = torch.tensor([place >= 0 for _, place in self.labels])
        self.length = max(int(stored["length"]) for stored in by_task.values())
        self.spaces: dict[str, tuple[Tensor, Tensor]] = {}  # by view
        self.features: dict[tuple[str, int], Tensor] = {}  # by text and length. Routers may share these

    def view_of(self, example: Example) -> str:
        return "context" if self.context_only or not example.question else "question_and_context"

    def space(self, view: str, shrinkage: float = TO_SPHERE) -> tuple[Tensor, Tensor]:
        """The root of the tasks' mean covariance, and all their labels' whitened means (L, F)."""
        means = []
        pooled = torch.zeros((), dtype=torch.double)
        for stored in self.by_task.values():
            of_task, covariance = unpack(stored, view)
            means.append(of_task)
            pooled = pooled + covariance.double() / len(self.by_task)
        root = root_of(pooled, shrinkage)
        return root, whitened(torch.cat(means), root)

    def features_of(self, texts: Sequence[str]) -> Tensor:  # (texts, F)
        if new := [text for text in texts if (text, self.length) not in self.features]:
            for text, states in zip(new, mean_states(self.model, new, self.length), strict=True):
                self.features[text, self.length] = states
        return torch.stack([self.features[text, self.length] for text in texts]).flatten(1)

    def measure(self, examples: Sequence[Example], compare: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """`compare` the examples' whitened features (rows, F) with the labels' means (L, F). Returns (examples, L)."""
        found = torch.empty(len(examples), len(self.labels), dtype=torch.double)
        for view in set(map(self.view_of, examples)):
            rows = [row for row, example in enumerate(examples) if self.view_of(example) == view]
            root, means = self.spaces[view] = self.spaces.get(view) or self.space(view)
            found[rows] = compare(whitened(self.features_of([VIEWS[view](examples[row]) for row in rows]), root), means)
        return found

    def cosines(self, points: Tensor, means: Tensor) -> Tensor:
        """Of the angle between a text and a label, seen from the closed labels' centre."""
        centre = means[self.is_closed].mean(0)
        return (F.normalize(points - centre) @ F.normalize(means - centre).T).masked_fill(~self.is_closed, -torch.inf)

    def shortlists(self, examples: Sequence[Example]) -> list[dict[Nearest, float]]:
        """An open task if it is nearest, and otherwise the closed labels at the smallest angles, with their cosines.

        A new text lies less far out than those that made a mean, so among like labels the distance favours the
        central ones. The angle does not.
        """
        distances, cosines = (self.measure(examples, by) for by in (torch.cdist, self.cosines))  # each (examples, L)
        best = cosines.argsort(dim=1, descending=True, stable=True)[:, :N_CANDIDATES].tolist()
        found = []
        for row, (distance, cosine) in enumerate(zip(distances.tolist(), cosines.tolist(), strict=True)):
            columns = [distance.index(min(distance))]
            if self.labels[columns[0]][1] >= 0:
                columns = [column for column in best[row] if cosine[column] >= cosine[best[row][0]] - NEAR_TIE]
            found.append({Nearest._make([*self.labels[c], distance[c]]): cosine[c] for c in columns})
        return found

    def __call__(self, examples: Sequence[Example]) -> list[Nearest]:
        """What the router would say alone."""
        return [next(iter(shortlist)) for shortlist in self.shortlists(examples)]

    def is_far(self, examples: Sequence[Example]) -> list[bool]:
        """For one task's own router: whether each example lies beyond the reach of all its labels."""
        [stored] = self.by_task.values()
        reaches = [stored.get(f"{self.view_of(e)}.reach", stored.get("context.reach", torch.inf)) for e in examples]
        return (self.measure(examples, torch.cdist).amin(1) > torch.tensor(reaches)).tolist()

    def log_probs(self, examples: Sequence[Example]) -> Tensor:  # (examples, L)
        """Only ratios of distances count, so an input that is no nearer to one label than to most has no favourite.

        "None of these" is one more candidate, at half the mean squared distance.
        """

        def squared_distances(points: Tensor, means: Tensor) -> Tensor:
            """Most of a distance is the wording, which lies off the span of the means and is the same for each."""
            span = torch.linalg.qr((means[1:] - means[0]).T).Q  # (F, L - 1)
            within = torch.cdist(points @ span, means @ span)
            whole = torch.cdist(points, means)
            return torch.lerp(within.square(), whole.square(), OFF_SPAN).clamp(min=1e-12)

        if len(self.labels) == 1:  # a ratio needs two
            return torch.zeros(len(examples), 1, dtype=torch.double)
        squares = self.measure(examples, squared_distances)
        candidates = torch.cat([squares, squares.mean(1, keepdim=True) / 2], 1)
        return (-SHARPNESS * candidates.log()).log_softmax(1)[:, :-1]


@torch.no_grad()
def answer_log_probs(model: GPT2, learnt: Learnt, examples: Sequence[Example]) -> Tensor:  # (examples,)
    """How likely a task finds each example's first answer: a label as a whole, and an open answer per token."""
    form = learnt.form
    encoded = {}
    found = torch.full((len(examples),), -torch.inf, dtype=torch.double)
    for row, example in enumerate(examples):
        with suppress(NoRoom):
            encoded[row] = form.encode(model, example)
    rows = sorted(encoded, key=lambda row: len(encoded[row].prompt))
    with learnt.plugged_in(model, learnt.adapters):
        model.eval()
        parts = batches([encoded[row] for row in rows], model.device)
        losses = iter([x for batch, y in parts for x in F.cross_entropy(model(batch), y, reduction="none").tolist()])
    for row in rows:
        found[row] = -sum(next(losses) for _ in encoded[row].answer) / (1 if form.labels else len(encoded[row].answer))
    return found


def choose_tasks(
    model: GPT2,
    learnt_of: Callable[[str], Learnt],
    examples: Sequence[Example],
    shortlists: list[dict[Nearest, float]],
    weigh: Callable[[GPT2, Learnt, Sequence[Example]], Tensor] | None = None,  # in place of answer_log_probs()
) -> list[Nearest]:
    """Where labels of several tasks nearly tie, each task's adapters say how likely they find their own."""
    scores = [{rival: ANGLE_WEIGHT * cosine for rival, cosine in shortlist.items()} for shortlist in shortlists]
    disputes: dict[str, list[tuple[int, Nearest]]] = {}  # by task, each row in which it has a rival, with its label
    for row, shortlist in enumerate(shortlists):
        for rival in shortlist if len({rival.task for rival in shortlist}) > 1 else ():
            disputes.setdefault(rival.task, []).append((row, rival))
    for task, own in sorted(disputes.items()):
        learnt = learnt_of(task)
        answered = [replace(examples[row], answers=(learnt.form.labels[rival.label],)) for row, rival in own]
        for (row, rival), log_prob in zip(
            own, (weigh or answer_log_probs)(model, learnt, answered).tolist(), strict=True
        ):
            scores[row][rival] += log_prob
    return [max(of_row, key=of_row.__getitem__) for of_row in scores]


def confidences(model: GPT2, router: Router | None, learnt: Learnt, answered: Sequence[Example]) -> list[float]:
    """The probability that the router gives to each answer's label, times that which the model gives to the answer."""
    log_probs = answer_log_probs(model, learnt, answered)
    labels = learnt.form.labels
    if router:
        places = {column: place for column, (task, place) in enumerate(router.labels) if task == learnt.name}
        columns = {labels[place] if labels else None: column for column, place in places.items()}
        for row, prior in enumerate(router.log_probs(answered)):
            column = columns.get(answered[row].answers[0] if labels else None)
            log_probs[row] += prior[list(places)].min() if column is None else prior[column]  # some have no mean
    return log_probs.exp().tolist()


class Verdict(NamedTuple):
    answer: str
    by_adapters: str | None = None  # what each would have said alone, where both had a say
    by_router: str | None = None


def choose_labels(model: GPT2, router: Router, learnt: Learnt, examples: Sequence[Example]) -> list[Verdict]:
    """Where the adapters and the task's own router disagree, the label with the highest confidence wins."""
    labels = [learnt.form.labels[place] for _, place in router.labels]
    said = predict(model, learnt, examples)
    likeliest = router.log_probs(examples).topk(min(N_CANDIDATES, len(labels))).indices.tolist()
    rivals = [
        (row, label)
        for row, columns in enumerate(likeliest)
        if said[row] != labels[columns[0]]
        for label in dict.fromkeys([said[row], *(labels[column] for column in columns)])
    ]
    scores = confidences(model, router, learnt, [replace(examples[row], answers=(label,)) for row, label in rivals])
    best = dict(rivals[i] for i in sorted(range(len(rivals)), key=scores.__getitem__))  # a row's last is its highest
    return [Verdict(best.get(row, said[row]), said[row], labels[columns[0]]) for row, columns in enumerate(likeliest)]


def predict_routed(
    model: GPT2, learnt: Sequence[Learnt], tasks: Sequence[Task], examples: Sequence[Example]
) -> list[str]:
    """All of the above, in memory: the answers with no task named. `tasks` are what `learnt` was taught."""
    by_name = {each.name: each for each in learnt}
    statistics = {task.name: route_statistics(model, task) for task in tasks}
    router = Router(model, statistics)
    chosen = choose_tasks(model, by_name.__getitem__, examples, router.shortlists(examples))
    answers: dict[int, str] = {}
    for name in {nearest.task for nearest in chosen}:
        rows = [row for row, nearest in enumerate(chosen) if nearest.task == name]
        asked = [examples[row] for row in rows]
        if by_name[name].form.labels:
            own_router = Router(model, {name: statistics[name]})
            own_router.features = router.features
            texts = [verdict.answer for verdict in choose_labels(model, own_router, by_name[name], asked)]
        else:
            texts = predict(model, by_name[name], asked)
        answers |= zip(rows, texts, strict=True)
    return [answers[row] for row in range(len(examples))]
