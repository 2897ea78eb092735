"""ask.py's three ways in and out: one input, lines of standard input, and a file."""

import codecs
import io
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple, cast

from plumbing.columns import Columns, account, read_entries
from plumbing.files import BadFile, atomic, json_line
from plumbing.process import UserError, say, warn
from plumbing.records import MAX_FIELD_CHARACTERS


class Reply(NamedTuple):
    prediction: str | None  # None for an empty input, and for one without the question that its task needs
    task: str | None  # None for an empty input, and where LAMOL's question fits no one task
    distance: float | None  # from the task's mean, if the input was routed


Replier = Callable[[Sequence[tuple[str, str]]], list[Reply]]  # takes contexts with their questions


def why_unanswered(reply: Reply) -> str:
    return f"{reply.task} needs a question. Give one with --question" if reply.task else "the input is empty"


def tell_route(reply: Reply) -> None:
    if reply.distance is not None:
        say(f"task: {reply.task}, at a distance of {reply.distance:.1f}")


def answer_one(replier: Replier, context: str) -> None:
    [reply] = replier([(context, "")])
    tell_route(reply)
    if reply.prediction is None:
        raise UserError(f"There is no answer: {why_unanswered(reply)}.")
    print(reply.prediction)


def waiting_lines() -> Iterator[list[str]]:
    """All whole lines that have arrived: one as a person types, and a batch from a file or a fast pipe."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), translate=True)
    rest = ""
    while arrived := cast(io.BufferedReader, sys.stdin.buffer).read1(1 << 16):
        *lines, rest = (rest + decoder.decode(arrived)).split("\n")
        if len(rest) > MAX_FIELD_CHARACTERS:
            raise UserError(f"Standard input has a line of more than {MAX_FIELD_CHARACTERS:,} characters. Shorten it.")
        yield lines
    if rest := rest + decoder.decode(b"", final=True):
        yield [rest.removesuffix("\n")]


def answer_lines(replier: Replier) -> None:
    """A line out for each line in."""
    if sys.stdin.isatty():
        say("Type a context on each line. Ctrl-D ends, or on Windows Ctrl-Z.")
    number = 0
    for lines in waiting_lines():
        for index, line in enumerate(lines, start=number + 1):
            if any(c == "\0" or "\udc80" <= c <= "\udcff" for c in line):
                raise UserError(f"Standard input, line {index}: this is not UTF-8. Convert it, or use --file.")
        for reply in replier([(line, "") for line in lines]):
            number += 1
            tell_route(reply)
            if reply.task and reply.prediction is None:
                warn(f"line {number} has no answer: {why_unanswered(reply)}")
            print(" ".join((reply.prediction or "").splitlines()))


def with_reply(fields: dict[str, Any], reply: Reply) -> dict[str, Any]:
    """A row's own field keeps its value under another name if ours would replace it."""
    added: dict[str, Any] = {"task": reply.task, "prediction": reply.prediction}
    added |= {} if reply.distance is None else {"distance": round(reply.distance, 2)}
    row = {}
    for name, value in fields.items():
        free = name
        while free in Reply._fields or (free != name and free in fields):
            free = f"input_{free}"
        row[free] = value
    return row | added


def answer_file(replier: Replier, path: Path, columns: Columns, out: Path | None) -> None:
    """JSON Lines, one for each row of the file."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path in --file.")
    if out and out.exists() and out.samefile(path):
        raise UserError(f"--out {out} would replace the inputs. Name another file.")
    try:
        columns, entries = read_entries(path, columns, with_answers=False)
    except BadFile as error:
        raise UserError(f"{error}.") from None
    say(account(path, columns, entries))
    with atomic(out) if out else nullcontext(sys.stdout.buffer) as file:  # first, in case it cannot be written
        replies = replier([(entry.context, entry.question) for entry in entries])
        file.writelines(json_line(with_reply(e.record.fields, r)) for e, r in zip(entries, replies, strict=True))
    unanswered: dict[str, list[str]] = {}  # reason -> places
    for entry, reply in zip(entries, replies, strict=True):
        if reply.prediction is None:
            unanswered.setdefault(why_unanswered(reply), []).append(entry.record.place)
    for reason, places in unanswered.items():
        warn(f"{path}: no answer for {len(places):,} row(s), the first at {places[0]}: {reason}")
    if not (answered := [reply for reply in replies if reply.prediction is not None]):
        raise UserError(f"No row of {path} could be answered; the warnings above say why.")
    tasks = Counter(reply.task for reply in answered if reply.task)
    shares = "".join(f", {count:,} as {task}" for task, count in tasks.most_common())
    say(f"Answered {len(answered):,} rows{shares}" + (f". They are in {out}" if out else ""))
