"""From answers to marks and percentages: the metrics for users' tasks, beside the paper's, and their intervals."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import regex

from data import Example, units
from evaluate import Score, f1, grade
from plumbing.console import listed

N_WEAKEST = 3  # labels to print


def tokens(text: str) -> Counter[str]:
    """Numbers with their signs, words, and symbols. Only case, a sentence's punctuation and inner hyphens go."""
    unspaced = r"(?=[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}])\X"
    text = regex.sub(unspaced, r" \g<0> ", unicodedata.normalize("NFC", text).lower())  # those count by character
    # Unlike re's, the \w of regex has the combining marks, such as Hindi's vowel signs.
    pattern = r"(?<!\w)[-+]?\.?\d+(?:[.,]\d+)*\b|\w+|(?<!\w)-|-(?!\w)|[^-\w\s\p{Terminal_Punctuation}'\"]"
    return Counter(regex.findall(pattern, text) or text.split())


def golds_for(examples: Sequence[Example], predictions: Sequence[str]) -> list[str]:
    return [text if text in e.answers else e.answers[0] for e, text in zip(examples, predictions, strict=True)]


def by_label(
    examples: Sequence[Example], predictions: Sequence[str], labels: Sequence[str] = ()
) -> dict[str, tuple[float, float, float]]:
    """The precision, recall and F1 of each gold label, and of each of `labels` that was predicted."""
    golds = golds_for(examples, predictions)
    said, gold = Counter(predictions), Counter(golds)
    right = Counter(text for text, answer in zip(predictions, golds, strict=True) if text == answer)
    names = [*gold, *filter(said.get, labels)]
    return {
        n: (right[n] / (said[n] or 1), right[n] / (gold[n] or 1), 2 * right[n] / (said[n] + gold[n])) for n in names
    }


def all_marks(examples: Sequence[Example], predictions: Sequence[str]) -> list[dict[str, float]]:
    """The paper's, and token_f1, to which "-4" is not "4"."""
    return [
        marks | {"token_f1": max(f1(tokens(text), tokens(answer)) for answer in example.answers)}
        for example, text, marks in zip(examples, predictions, grade(examples, predictions), strict=True)
    ]


def summarize(
    examples: Sequence[Example], score: Score, metrics: Sequence[str], labels: Sequence[str] = ()
) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Each metric in percent, with a 95% interval. The bootstrap draws related examples together."""
    predictions = score.predictions
    graded = all_marks(examples, predictions)
    marks = np.array([[metric == "macro_f1" or mark[metric] for metric in metrics] for mark in graded], float)

    def measure(rows: list[int]) -> np.ndarray:
        scores = marks[rows].mean(0)
        if "macro_f1" in metrics:  # a mean over labels, not over examples
            found = by_label([examples[i] for i in rows], [predictions[i] for i in rows], labels)
            scores[metrics.index("macro_f1")] = np.mean([label_f1 for *_, label_f1 in found.values()])
        return 100 * scores

    groups = units(examples)
    rng = np.random.default_rng(0)
    ours = measure(list(range(len(examples))))  # evaluate.py has no percent for the metrics of this file
    scores = np.array([score.percents.get(metric, percent) for metric, percent in zip(metrics, ours, strict=True)])
    have_few = len(groups) * scores * (100 - scores) < 10 * 100**2  # of either outcome, so that draws hardly differ
    n_draws = 1 if have_few.all() else 1000
    draws = ([i for unit in rng.integers(len(groups), size=len(groups)) for i in groups[unit]] for _ in range(n_draws))
    bounds = np.percentile([measure(rows) for rows in draws], [2.5, 97.5], axis=0)
    percents, intervals = {}, {}
    for metric, found, has_few, drawn in zip(metrics, scores, have_few, bounds.T, strict=True):
        percents[metric] = float(found.round(4))
        intervals[metric] = (wilson(found / 100, len(groups)) if has_few else drawn).round(2).tolist()
    return percents, intervals


def unit_marks(
    examples: Sequence[Example], predictions: Sequence[str], metric: str, labels: Sequence[str] = ()
) -> tuple[float, ...]:
    """The sum of the marks in each unit of related examples. Two methods are paired by these."""
    if metric == "macro_f1":
        marks = shares_of_macro_f1(examples, predictions, labels)
    else:
        marks = [mark[metric] for mark in all_marks(examples, predictions)]
    sums = (round(float(sum(marks[row] for row in unit)), 4) for unit in units(examples))
    return tuple(int(total) if total.is_integer() else total for total in sums)  # which are shorter in a file


def shares_of_macro_f1(examples: Sequence[Example], predictions: Sequence[str], labels: Sequence[str]) -> list[float]:
    """It is no mean over examples, so each gets the score plus its own pull on it. That is the delta method."""
    f1s = {label: label_f1 for label, (*_, label_f1) in by_label(examples, predictions, labels).items()}
    pairs = list(zip(predictions, golds_for(examples, predictions), strict=True))
    counts = Counter(label for pair in pairs for label in pair)
    pulls = [sum(((text == gold) - f1s[x]) / counts[x] for x in (text, gold) if x in f1s) for text, gold in pairs]
    return [(sum(f1s.values()) + len(pairs) * pull) / len(f1s) for pull in pulls]


def wilson(rate: float, n: int) -> np.ndarray:
    """The true rates, in percent, from which `rate` of `n` is within 1.96 standard deviations (Wilson 1927)."""
    k = 1.96**2 / n
    centre = rate + k / 2
    radius = np.sqrt(k * rate * (1 - rate) + k**2 / 4)
    return 100 * (np.array([centre - radius, centre + radius]) / (1 + k)).clip(0, 1)


def percent(marks: Iterable[bool]) -> float:
    return round(100 * float(np.mean(list(marks))), 4)


def weakest_labels(examples: Sequence[Example], predictions: Sequence[str], labels: Sequence[str]) -> str:
    """Lines to print. They are not stored, since results.json holds no text from the data."""
    found = by_label(examples, predictions, labels) if labels else {}
    weakest = sorted((label for label in found if found[label][2] < 1), key=lambda label: found[label][2])[:N_WEAKEST]
    form = "\n  weak label {}: precision {:.1%}, recall {:.1%}"
    return "".join(form.format(listed([label]), *found[label][:2]) for label in weakest)
