"""Choosing among examples: those to hold out, and those that a limit leaves."""

from collections import Counter
from collections.abc import Sequence

from data import Example, stable_hash, units
from plumbing.files import text_digest

MOST_HELD_OUT = 2000  # examples in a split
LAST_DIGITS = {"dev": 0, "test": 1}  # of the hashes of a split's contexts: a tenth each


def hold_out(rows: list[Example], splits: Sequence[str]) -> dict[str, list[Example]]:
    """Part the rows by a hash of their context, so that neither their order nor more rows move one out of training."""
    sizes = Counter(context for context, _ in {(row.context, row.question) for row in rows})
    hashes = {context: int(text_digest(ascii(context)), 16) for context in sizes}
    homes: dict[str, str] = {}
    for split in splits:
        free = sorted(sizes.keys() - homes.keys(), key=hashes.__getitem__)
        drawn = [context for context in free if hashes[context] % 10 == LAST_DIGITS[split]]
        room = MOST_HELD_OUT
        for context in (drawn or free[:1])[: len(free) - 1]:  # a tiny file still gives one, and keeps one
            room -= sizes[context]
            if room >= 0:
                homes[context] = split
    return {split: [row for row in rows if homes.get(row.context, "train") == split] for split in ("train", *splits)}


def merge_answers(rows: list[Example]) -> list[Example]:
    """Rows with the same input become one example with several right answers."""
    answers: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        answers.setdefault((row.context, row.question), {}).update(dict.fromkeys(row.answers))
    return [Example(context, question, tuple(some)) for (context, question), some in answers.items()]


def subset(examples: list[Example], size: int) -> list[Example]:
    """About `size` examples in whole units, chosen by their text: not by the seed or the file's order."""
    chosen: list[int] = []
    for unit in sorted(units(examples), key=lambda unit: stable_hash(*sorted({examples[i].context for i in unit}))):
        if len(chosen) < size:
            chosen += unit
    return [examples[index] for index in sorted(chosen)]
