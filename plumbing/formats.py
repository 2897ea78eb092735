"""The publishers' file formats, each read into rows of context, question and answers."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from plumbing.files import BadFile, read_json, read_text

Row = dict[str, Any]
STARS = ("very negative", "negative", "neutral", "positive", "very positive")


def read_sst(path: Path) -> Iterator[Row]:
    """CSV with the columns `label` (0 or 1) and `sentence`."""
    text = read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # spreadsheets differ; the header tells
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
    try:
        header = [name.lower() for name in next(rows, [])]
        if not {"label", "sentence"} <= set(header):
            raise csv.Error("expected the header label,sentence")
        for cells in rows:
            row = dict(zip(header, cells, strict=False))
            if any(cells[len(header) :]):
                raise csv.Error("too many cells; a sentence with a comma needs double quotes around it")
            if row.get("label") not in ("0", "1") or not row.get("sentence"):
                raise csv.Error("expected a label of 0 or 1, and a sentence")
            answer = "positive" if row["label"] == "1" else "negative"
            yield {"context": row["sentence"], "question": "Is this review negative or positive?", "answers": (answer,)}
    except csv.Error as error:
        raise BadFile(f"{path}, line {max(reader.line_num, 1)}: {error}") from None


def untokenize(text: str) -> str:
    """Undo Penn Treebank tokenisation, so that the text looks like the text that GPT-2 learnt from."""
    words = [word for word in text.split() if word not in ("``", "''", "`")]
    text = " ".join(words).replace("-LRB-", "(").replace("-RRB-", ")").replace(" - ", "-")
    text = re.sub(r" (?=(?:[.,;:!?%)']|\.\.\.|n't|'(?:s|m|d|re|ve|ll))(?: |$))", "", text)
    return re.sub(r"(?<=[($]) ", "", text)


def cased_as_in(context: str, answer: str) -> str:
    match = re.search(re.escape(answer), context, re.IGNORECASE)
    return match.group() if match and answer not in context else answer


def read_srl(path: Path) -> Iterator[Row]:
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
                    yield {
                        "context": context,
                        "question": untokenize(" ".join(slot for slot in slots if slot != "_")) + "?",
                        "answers": tuple(cased_as_in(context, untokenize(a)) for a in answers.split("###")),
                    }


def read_turn(turn: Row, before: list[list[str]]) -> tuple[str, str, list[list[str]]]:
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


def read_woz(path: Path) -> Iterator[Row]:
    """A JSON list of dialogues, each a list of turns with the state that the user has reached."""
    dialogues, place, seen = read_json(path), "at the top", set()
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
                question = "What is the change in state?"
                yield {
                    "context": context,
                    "question": question,
                    "answers": (answer,),
                    "dialogue": index,
                    "turn": number,
                }
    except KeyError as error:
        raise BadFile(f"{path}, {place}: the field {error} is missing") from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise BadFile(f"{path}, {place}: not laid out as WOZ 2.0's dialogues are ({error})") from None


def read_amazon(path: Path) -> Iterator[Row]:
    """A JSON list of reviews, each with its `sentence`, and its stars in words as its `label`."""
    reviews, question = read_json(path), f"Is this sentence {', '.join(STARS[:-1])}, or {STARS[-1]}?"
    if not isinstance(reviews, list):
        raise BadFile(f"{path}, at the top: expected a list of reviews")
    for number, review in enumerate(reviews, start=1):
        fields = {key.strip().lower(): value for key, value in review.items()} if isinstance(review, dict) else {}
        label, sentence = str(fields.get("label")).strip().lower(), fields.get("sentence")
        if label not in STARS or not isinstance(sentence, str) or not sentence.strip():
            raise BadFile(f"{path}, review {number}: expected a sentence, and a label among {', '.join(STARS)}")
        yield {"context": sentence.strip(), "question": question, "answers": (label,)}
