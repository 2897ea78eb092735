"""From answers to percentages, with their intervals."""

from collections.abc import Iterable, Sequence

import numpy as np

from data import Example, units
from evaluate import by_label, grade
from plumbing.console import listed

N_WEAKEST = 3  # labels to print


def summarize(
    examples: Sequence[Example], predictions: Sequence[str], metrics: Sequence[str], labels: Sequence[str] = ()
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Each metric in percent, with a 95% interval. The bootstrap draws related examples together."""
    marks = np.array([[m == "macro_f1" or mark[m] for m in metrics] for mark in grade(examples, predictions)], float)

    def measure(rows: list[int]) -> np.ndarray:
        scores = marks[rows].mean(0)
        if "macro_f1" in metrics:  # a mean over labels, not over examples
            found = by_label([examples[i] for i in rows], [predictions[i] for i in rows], labels)
            scores[metrics.index("macro_f1")] = np.mean([f1 for *_, f1 in found.values()])
        return 100 * scores

    groups, rng = units(examples), np.random.default_rng(0)
    draws = ([i for unit in rng.integers(len(groups), size=len(groups)) for i in groups[unit]] for _ in range(1000))
    bounds = np.percentile([measure(rows) for rows in draws], [2.5, 97.5], axis=0)
    percents, intervals = {}, {}
    for metric, score, drawn in zip(metrics, measure(list(range(len(examples)))), bounds.T, strict=True):
        # With few of either outcome, the draws hardly differ.
        has_few = len(groups) * score * (100 - score) < 10 * 100**2
        percents[metric] = float(score.round(4))
        intervals[metric] = (wilson(score / 100, len(groups)) if has_few else drawn).round(2).tolist()
    return percents, intervals


def wilson(share: float, n: int) -> np.ndarray:
    """The true shares, in percent, from which `share` of `n` is within 1.96 standard deviations (Wilson 1927)."""
    k = 1.96**2 / n
    centre, radius = share + k / 2, np.sqrt(k * share * (1 - share) + k**2 / 4)
    return 100 * (np.array([centre - radius, centre + radius]) / (1 + k)).clip(0, 1)


def percent(marks: Iterable[bool]) -> float:
    return round(100 * float(np.mean(list(marks))), 4)


def weakest_labels(examples: Sequence[Example], predictions: Sequence[str], labels: Sequence[str]) -> str:
    """Lines to print. They are not stored, since results.json holds no text from the data."""
    found = by_label(examples, predictions, labels) if labels else {}
    weakest = sorted((label for label in found if found[label][2] < 1), key=lambda label: found[label][2])[:N_WEAKEST]
    form = "\n  weak label {}: precision {:.1%}, recall {:.1%}"
    return "".join(form.format(listed([label]), *found[label][:2]) for label in weakest)
