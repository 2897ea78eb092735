"""How far one method is from another, and how much of that may be chance. Both come from the same examples and runs.

Two things are drawn: the examples that are scored, and each run's seed, order and training data. Runs that were scored
on the same examples share the first kind of luck, so their spread does not show it.
"""

from collections.abc import Mapping, Sequence
from statistics import mean, variance
from typing import NamedTuple

import numpy as np


class Marks(NamedTuple):
    """Of one task in one run."""

    examples: str  # their digest
    percents: np.ndarray  # one for each unit of related examples. Their mean is the score


Marked = Mapping[str, Marks]  # a run, by task


def t_bound(freedom: float) -> float:
    """Student's t stays within this 95 times in 100. As t = sqrt(freedom) tan(angle), its density is a power of cos."""
    angles, step = np.linspace(np.pi / 20_000, np.pi / 2, 10_000, retstep=True)
    below = np.cumsum(np.cos(angles - step / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(0.95, below / below[-1], angles)))


def by_examples(runs: Sequence[Marked]) -> float:
    """The variance of the mean over these runs and their tasks, if only the examples were drawn anew."""
    sums: dict[tuple[str, str], np.ndarray] = {}
    for run in runs:
        for task, (examples, percents) in run.items():
            sums[task, examples] = sums.get((task, examples), 0) + percents / len(run) / len(runs)
    return float(sum(each.var(ddof=1) / len(each) for each in sums.values()))


def radius(runs: Sequence[Marked], scores: Sequence[float]) -> float:
    """Of the 95% interval around the mean of the runs' `scores`."""
    of_examples = by_examples(runs)
    freedom = float(sum(len(marks.percents) - 1 for marks in runs[0].values()))
    if len(runs) == 1:
        return t_bound(freedom) * of_examples**0.5
    of_runs = variance(scores) / len(runs)
    in_both = (mean(by_examples([run]) for run in runs) - of_examples) / (len(runs) - 1)
    total = of_examples + max(0, of_runs - in_both)
    if of_runs:  # Satterthwaite 1946
        freedom = min(freedom, max(1, (len(runs) - 1) * (total / of_runs) ** 2))
    found = t_bound(freedom) * total**0.5
    return max(found, t_bound(1) * of_runs**0.5) if len(runs) == 2 else found  # where his rule is too bold


def examples_of(run: Marked) -> list[tuple[str, str]]:
    return sorted((task, marks.examples) for task, marks in run.items())


def difference(runs: Sequence[Marked], firsts: Sequence[Marked]) -> tuple[float, float] | None:
    """How far `runs` are above `firsts`, and the radius. None unless each has a partner with the same examples."""
    runs, firsts = (sorted(each, key=examples_of) for each in (runs, firsts))  # and otherwise in the order given
    if not all(runs) or list(map(examples_of, runs)) != list(map(examples_of, firsts)):
        return None
    if any(len(marks.percents) < 2 for run in runs for marks in run.values()):
        return None
    gaps = [
        {task: Marks(examples, percents - first[task].percents) for task, (examples, percents) in run.items()}
        for run, first in zip(runs, firsts, strict=True)
    ]
    scores = [mean(float(marks.percents.mean()) for marks in gap.values()) for gap in gaps]
    return mean(scores), radius(gaps, scores)
