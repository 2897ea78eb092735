"""No training: as in means.py, an input gets the class of the nearest mean, but a direction counts for less the more
the texts vary along it. This is the kind of classifier that route.py is, on the same features.

See Hayes and Kanan 2020, "Lifelong Machine Learning with Deep Streaming Linear Discriminant Analysis". They update one
covariance for all classes after each example. We add a whole task at a time, which gives the exact one in any order.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from data import Example, Task, form_of
from evaluate import Learnt
from gpt2 import GPT2
from route import mean_states
from train import AdapterRecipe

SHRINKAGE = 0.8  # toward a sphere, since there are fewer texts than features
SCATTER = ""  # its name in a task's memory, which no answer has


def features(model: GPT2, examples: Sequence[Example]) -> Tensor:  # (examples, F), on the CPU
    texts = [f"{example.question} {example.context}".lstrip() for example in examples]
    return mean_states(model, texts, model.config.n_positions - 1).flatten(1)


def lower_half(size: int) -> Tensor:
    """All that has to be kept of a symmetric matrix, and all that cholesky() reads."""
    return torch.ones(size, size, dtype=torch.bool).tril()


def predict(model: GPT2, tasks: Sequence[Learnt], examples: Sequence[Example]) -> list[str]:
    answers, means = zip(*(pair for task in tasks for pair in task.memory.items() if pair[0] != SCATTER), strict=True)
    size = len(means[0])
    scatter = torch.zeros(size, size).masked_scatter(lower_half(size), tasks[0].memory[SCATTER].cpu()).double()
    sphere = torch.eye(size, dtype=torch.double) * scatter.diagonal().mean().clamp(min=1e-9)
    root = torch.linalg.cholesky(scatter.lerp(sphere, SHRINKAGE))  # its scale does not change which mean is nearest
    points, centres = (
        torch.linalg.solve_triangular(root, x.cpu().double().T, upper=False).T
        for x in (features(model, examples), torch.stack(means))
    )
    return [answers[nearest] for nearest in torch.cdist(points, centres).argmin(1).tolist()]


def lifelong(
    model: GPT2, tasks: Iterable[tuple[Task, AdapterRecipe]], seed: int = 0, earlier: Sequence[Learnt] = ()
) -> Iterator[Learnt]:
    scatter = earlier[-1].memory[SCATTER] if earlier else None  # one tensor, which all tasks hold
    for task, _ in tasks:
        x, answers = features(model, task.examples), [example.answers[0] for example in task.examples]
        means = {name: x[[answer == name for answer in answers]].mean(0) for name in dict.fromkeys(answers)}
        spread = x - torch.stack([means[answer] for answer in answers])
        own = (spread.T @ spread)[lower_half(x.size(1))].to(model.device)
        scatter = own if scatter is None else scatter.add_(own)
        memory = {name: mean.to(model.device) for name, mean in means.items()}
        yield Learnt(task.name, form_of(model, task), None, memory | {SCATTER: scatter})
