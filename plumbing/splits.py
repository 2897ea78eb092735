"""Holding rows out of a training file, where no dev or test file comes with it."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from plumbing.files import text_digest
from plumbing.formats import Row

MOST_HELD_OUT = 2000  # examples in a split
LAST_DIGITS = {"dev": 0, "test": 1}  # of the hashes of a split's contexts: a tenth each


def hold_out(rows: list[Row], splits: Sequence[str]) -> dict[str, list[Row]]:
    """Part the rows by a hash of their context, so that neither their order nor more rows move one out of training."""
    sizes = Counter(context for context, _ in {(row["context"], row["question"]) for row in rows})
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
    return {split: [row for row in rows if homes.get(row["context"], "train") == split] for split in ("train", *splits)}


def merge_answers(rows: list[Row]) -> list[Row]:
    """Rows with the same input become one example with several right answers."""
    answers: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        answers.setdefault((row["context"], row["question"]), {}).update(dict.fromkeys(row["answers"]))
    return [{"context": c, "question": q, "answers": tuple(some)} for (c, q), some in answers.items()]


def describe(origin: str, examples: list[Any]) -> dict[str, Any]:
    """Enough for a run to tell later whether the examples have changed."""
    return {"origin": origin, "examples": len(examples), "sha256": text_digest(json.dumps(examples))}
