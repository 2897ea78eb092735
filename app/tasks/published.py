"""The publishers' file formats, each read into examples."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from app.tasks.columns import read_entries
from app.tasks.spelling import plain_spelling
from data import Example
from plumbing.errors import BadFile
from plumbing.files import read_json, read_text

STARS = ("very negative", "negative", "neutral", "positive", "very positive")


def read_labelled(path: Path, question: str, answers: dict[str, str]) -> Iterator[Example]:
    """Records of a `sentence` and its `label`. `answers` puts each label into words."""
    for entry in read_entries(path, {"question": ""}, advice="Call them sentence and label")[1]:
        label = plain_spelling(" ".join(" ".join(entry.answers).lower().split()), is_older=True)
        if label not in answers or not entry.context:
            raise BadFile(f"{path}, {entry.record.place}: expected a sentence, and a label among {', '.join(answers)}")
        yield Example(entry.context, question, (answers[label],))


def read_sst(path: Path) -> Iterator[Example]:
    return read_labelled(path, "Is this review negative or positive?", {"0": "negative", "1": "positive"})


def read_amazon(path: Path) -> Iterator[Example]:
    question = f"Is this sentence {', '.join(STARS[:-1])}, or {STARS[-1]}?"
    return read_labelled(path, question, {stars: stars for stars in STARS})


def untokenize(text: str) -> str:
    """Undo Penn Treebank tokenisation, so that the text looks like the text that GPT-2 learnt from."""
    words = [word for word in text.split() if word not in ("``", "''", "`")]
    text = " ".join(words).replace("-LRB-", "(").replace("-RRB-", ")").replace(" - ", "-")
    text = re.sub(r" (?=(?:[.,;:!?%)']|\.\.\.|n't|'(?:s|m|d|re|ve|ll))(?: |$))", "", text)
    return re.sub(r"(?<=[($]) ", "", text)


def cased_as_in(context: str, answer: str) -> str:
    match = re.search(re.escape(answer), context, re.IGNORECASE)
    return match.group() if match and answer not in context else answer


def read_srl(path: Path) -> Iterator[Example]:
    """Blocks of: an id and a count of verbs; the sentence; for each verb, a header and its questions."""
    numbered = enumerate(read_text(path).split("\n"), start=1)
    blocks = [list(lines) for filled, lines in groupby(numbered, lambda line: bool(line[1].strip())) if filled]

    number = 0  # of the last line taken

    def take(block: list[tuple[int, str]], n_fields: int, what: str, ends_in_count: bool = False) -> list[str]:
        nonlocal number
        number, line = block.pop(0) if block else (number + 1, "")
        fields = [field.strip() for field in line.strip().split("\t")]
        if len(fields) != n_fields or not fields[-1] or (ends_in_count and not fields[-1].isdecimal()):
            raise BadFile(f"{path}, line {number}: expected {what}")
        return fields

    for block in blocks:
        while block:
            n_verbs = int(take(block, 2, "an id, a tab and a count of verbs", ends_in_count=True)[-1])
            context = untokenize(take(block, 1, "a sentence")[0])
            for _ in range(n_verbs):
                header = take(block, 3, "a position, a verb and a count, parted by tabs", ends_in_count=True)
                for _ in range(int(header[-1])):
                    *slots, _mark, answers = take(block, 9, "seven slots, ? and the answers, parted by tabs")
                    question = untokenize(" ".join(slot for slot in slots if slot != "_")) + "?"
                    spans = tuple(cased_as_in(context, untokenize(answer)) for answer in answers.split("###"))
                    yield Example(context, question, spans)


def read_turn(turn: dict[str, Any], before: list[list[str]]) -> tuple[str, str, list[list[str]]]:
    """One WOZ turn's context and answer, and the state that it leaves behind."""
    acts = ", ".join(act if isinstance(act, str) else ": ".join(act) for act in turn["system_acts"])
    context = (f"{acts} -- " if acts else "") + turn["transcript"].strip()
    pairs: dict[str, list[list[str]]] = {"inform": [], "request": []}
    for belief in turn["belief_state"]:
        if (act := belief["act"].strip().lower()) not in pairs:
            raise ValueError(f"the act {act!r} is neither inform nor request")
        pairs[act] += belief["slots"]
    state, asked = pairs["inform"], pairs["request"]
    changes = ", ".join(f"{slot}: {value}" for slot, value in state if [slot, value] not in before)
    requests = ", ".join(slot for _, slot in asked)
    return context, f"{changes}; {requests}".strip() if changes or requests else "None", state


def read_woz(path: Path) -> Iterator[Example]:
    """A JSON list of dialogues, each a list of turns with the state that the user has reached."""
    dialogues = read_json(path)
    place = "at the top"
    seen = set()
    try:
        for count, dialogue in enumerate(dialogues, start=1):
            place = f"dialogue {count}"
            index = int(dialogue["dialogue_idx"])
            if index in seen:
                raise BadFile(f"{path}, {place}: an earlier dialogue also has the dialogue_idx {index}")
            seen.add(index)
            state: list[list[str]] = []
            for number, turn in enumerate(dialogue["dialogue"]):
                place = f"dialogue {count}, turn {number + 1}"
                context, answer, state = read_turn(turn, state)
                yield Example(context, "What is the change in state?", (answer,), dialogue=index, turn=number)
    except KeyError as error:
        raise BadFile(f"{path}, {place}: the field {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise BadFile(f"{path}, {place}: not laid out as WOZ 2.0's dialogues are ({error})") from None
