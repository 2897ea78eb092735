"""Choosing among examples: those to hold out, and those that a limit leaves."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from data import Example, stable_hash, units
from plumbing.files import text_digest

MOST_HELD_OUT = 2000  # examples in a split
LAST_DIGITS = {"dev": 0, "test": 1}  # of the hashes of a split's contexts: a tenth each


def folded(text: str) -> str:
    """Texts that differ only in case, spacing or a closing mark are one text."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return text.rstrip(" .!?。") or text


@lru_cache(2**16)  # every stage asks again
def input_key(example: Example) -> str:
    """By this a run knows an input that was taught, and does not have to keep it."""
    return text_digest(ascii((folded(example.context), folded(example.question))))[:16]


def hold_out(
    rows: list[Example], splits: Sequence[str], key: Callable[[str], str] = str, keep_labels: bool = False
) -> dict[str, list[Example]]:
    """Part the rows by a hash of their context's `key`, so that their order does not matter."""
    groups: dict[str, list[Example]] = {}
    for row in rows:
        groups.setdefault(key(row.context), []).append(row)
    hashes = {context: int(text_digest(ascii(context)), 16) for context in groups}
    homes: dict[str, str] = {}
    left = Counter(row.answers[0] for row in rows)  # of each label, for training

    def labels_of(context: str) -> Counter[str]:
        return Counter(row.answers[0] for row in groups[context] if keep_labels)

    def can_go(context: str) -> bool:
        return all(left[label] > count for label, count in labels_of(context).items())

    for split in splits:
        free = sorted(groups.keys() - homes.keys(), key=hashes.__getitem__)
        able = list(filter(can_go, free))
        room = MOST_HELD_OUT
        drawn = [context for context in able if hashes[context] % 10 == LAST_DIGITS[split]]
        for context in filter(can_go, (drawn or able[:1])[: len(free) - 1]):  # a tiny file gives one, and keeps one
            room -= len({row.question for row in groups[context]})
            if room >= 0:
                homes[context] = split
                left.subtract(labels_of(context))
    places = [homes.get(key(row.context), "train") for row in rows]
    return {s: [row for row, place in zip(rows, places, strict=True) if place == s] for s in ("train", *splits)}


def merge_answers(rows: list[Example], by_vote: bool) -> list[Example]:
    """Rows with the same input become one example. All their answers are right, or `by_vote` the commonest."""
    votes: dict[tuple[str, str], Counter[str]] = {}
    for row in rows:
        votes.setdefault((row.context, row.question), Counter()).update(row.answers)
    return [
        Example(*asked, tuple(answer for answer, n in counts.items() if not by_vote or n == max(counts.values())))
        for asked, counts in votes.items()
    ]


def subset(examples: list[Example], size: int | None) -> list[Example]:
    """About `size` examples in whole units, chosen by their text: not by the seed or the file's order."""
    if size is None or size >= len(examples):
        return examples
    chosen: list[int] = []
    for unit in sorted(units(examples), key=lambda unit: stable_hash(*sorted({examples[i].context for i in unit}))):
        if len(chosen) < size:
            chosen += unit
    return [examples[index] for index in sorted(chosen)]
