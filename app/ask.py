"""ask.py's command, with its three ways in and out: one input, lines of standard input, and a file."""

import codecs
import csv
import io
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, cast

from app.answer import LoadedRun, Reply, as_example, reply_to
from app.flags import ask_flags
from app.report.markup import spreadsheet_cell
from app.run.backbone import Backbone
from app.run.facts import Place
from app.run.folder import Run
from app.tasks.columns import Columns, account, read_entries
from app.tasks.records import MAX_FIELD_CHARACTERS
from plumbing.console import printable, say, warn
from plumbing.errors import BadArgument, BadFile, UserError
from plumbing.files import atomic, json_line
from plumbing.probe import pick_device
from plumbing.process import command, explained

Replier = Callable[[Sequence[tuple[str, str]]], list[Reply]]  # takes contexts with their questions
RUN_FILES = (
    "run.json",
    "results.json",
    "facts.jsonl",
    "**/*.safetensors",
    "predictions/*",
    "replay/*",
    "curves/*",
    "rows/*",
)
RESULT_COLUMNS = {"task", "prediction"}
DELIMITERS = {".csv": ",", ".tsv": "\t"}


@explained()
def load_run(
    folder: str | Path, model: str | None = None, device: str | None = None, method: str | Path | None = None
) -> LoadedRun:
    """`model` says where the backbone is, if the run cannot find it, and `method` where its method's file is."""
    if not isinstance(folder, str | os.PathLike):
        raise BadArgument(f"folder is the path of a run, not {folder!r}")
    run = Run(Path(os.path.expanduser(folder)), verify=False, method_file=str(method) if method else None)
    run.require()
    return LoadedRun(run, Backbone(run, model, pick_device(device)).model)


def tell_route(reply: Reply) -> None:
    if reply.distance is not None:
        say(f"task: {reply.task}, at a distance of {reply.distance:.1f}")


def shown(text: str, reply: Reply, confidence: bool) -> str:
    """Unless it is asked for, the confidence stays off standard output, which programs read."""
    if reply.confidence is None:
        return printable(text)
    if not confidence:
        say(f"confidence {reply.confidence:.4f}")
    return printable(text) + f"\tconfidence {reply.confidence:.4f}" * confidence


def answer_one(replier: Replier, context: str, confidence: bool) -> None:
    [reply] = replier([(context, "")])
    tell_route(reply)
    if reply.prediction is None:
        raise UserError(f"There is no answer: {reply.reason}.")
    if reply.is_far:
        warn("this input is far from every label that was taught, so the answer may be a guess")
    print(shown(reply.prediction, reply, confidence))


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


def answer_lines(replier: Replier, confidence: bool) -> None:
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
            if reply.prediction is None and reply.reason != Reply.reason:
                warn(f"line {number} has no answer: {reply.reason}")
            print(shown(" ".join((reply.prediction or "").splitlines()), reply, confidence))


def with_reply(fields: dict[str, Any], reply: Reply, confidence: bool) -> dict[str, Any]:
    """A row's own field keeps its value under another name if ours would replace it."""
    added: dict[str, Any] = {"task": reply.task, "prediction": reply.prediction}
    added |= {} if reply.distance is None else {"distance": round(reply.distance, 2)}
    added |= {"confidence": reply.confidence and float(f"{reply.confidence:.6g}")} if confidence else {}
    row = {}
    for name, value in fields.items():
        free = name
        while free in (*Reply._fields, *added) or (free != name and free in fields):
            free = f"input_{free}"
        row[free] = value
    return row | added


def table_lines(rows: Callable[[], Iterator[dict[str, Any]]], delimiter: str) -> Iterator[bytes]:
    """The rows are made twice, which takes less memory than keeping them until all their columns are known."""
    names = list(dict.fromkeys(name for row in rows() for name in row))
    yield codecs.BOM_UTF8  # which Excel needs to see UTF-8
    lines: Iterator[list[Any]] = ([row.get(name) for name in names] for row in rows())
    for cells in chain([names], lines):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(map(spreadsheet_cell, cells))
        yield text.getvalue().encode(errors="backslashreplace")


def is_stream(out: Path) -> bool:
    """A pipe or a device can only be written to."""
    return out.exists() and (not out.is_file() or out.parts[:2] in (("/", "proc"), ("/", "dev")))


def opened(out: Path | None) -> AbstractContextManager[BinaryIO]:
    """A file is replaced whole, behind any link."""
    if not out:
        return nullcontext(sys.stdout.buffer)
    return out.open("wb") if is_stream(out) else atomic(out.resolve(), private=True)


def is_replaceable(out: Path) -> bool:
    """Whether a file is empty, or starts as our results do."""
    with out.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        start = file.read(4 * MAX_FIELD_CHARACTERS)
    with suppress(ValueError, RecursionError, csv.Error):
        if start.startswith("{"):
            return json.JSONDecoder().raw_decode(start)[0].keys() >= RESULT_COLUMNS
        headers = (next(csv.reader(io.StringIO(start), delimiter=each), []) for each in DELIMITERS.values())
        return not start.strip() or any(RESULT_COLUMNS.issubset(header) for header in headers)
    return False


def check_out(run: Run, out: Path, inputs: Path) -> None:
    if out.exists() and inputs.exists() and out.samefile(inputs):
        raise UserError(f"--out {out} would replace the inputs. Name another file.")
    places = [fact for fact in run.facts.all if isinstance(fact, Place)]
    needed = [Path(file) for place in places for file in place.files.values()]
    needed += [path for place in places if place.folder for path in Path(place.folder, place.task).glob("*")]
    needed += [path for pattern in RUN_FILES for path in run.folder.glob(pattern)]
    if out.exists() and any(path.exists() and out.samefile(path) for path in needed):
        raise UserError(f"--out {out} would replace a file that {run.folder} needs. Name another file.")
    if out.exists() and not is_stream(out) and not is_replaceable(out):
        raise UserError(f"--out {out} would replace a file that holds no results. Name another file, or delete it.")


def answer_file(replier: Replier, path: Path, columns: Columns, out: Path | None, confidence: bool) -> None:
    """A result for each row of the file."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path in --file.")
    notes: list[str] = []
    try:
        columns, entries = read_entries(path, columns, with_answers=False, notes=notes)
    except BadFile as error:
        raise UserError(f"{error}.") from None
    say(account(path, columns, entries))
    for note in notes:
        warn(f"{path.name}: {note}")
    with opened(out) as file:  # first, in case it cannot be written
        replies = replier([(entry.context, entry.question) for entry in entries])
        confidence = confidence or any(reply.confidence is not None for reply in replies)

        def rows() -> Iterator[dict[str, Any]]:
            return (with_reply(e.record.fields, reply, confidence) for e, reply in zip(entries, replies, strict=True))

        delimiter = DELIMITERS.get(out.suffix.lower()) if out else None
        file.writelines(table_lines(rows, delimiter) if delimiter else map(json_line, rows()))
    unanswered: dict[str | None, list[str]] = {}  # reason -> places
    for entry, reply in zip(entries, replies, strict=True):
        if reply.prediction is None:
            unanswered.setdefault(reply.reason, []).append(entry.record.place)
    for reason, places in unanswered.items():
        warn(f"{path}: no answer for {len(places):,} row(s), the first at {places[0]}: {reason}")
    if not (answered := [reply for reply in replies if reply.prediction is not None]):
        raise UserError(f"No row of {path} could be answered; the warnings above say why.")
    tasks = Counter(reply.task for reply in answered if reply.task)
    shares = "".join(f", {count:,} as {task}" for task, count in tasks.most_common())
    say(f"Answered {len(answered):,} rows{shares}" + (f". They are in {out}" if out else ""))


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        options = ask_flags(argv)  # see `python ask.py --help`
        loaded = load_run(options.run, options.model, options.device, options.method)
        loaded.run.require(*filter(None, [options.task]))

        def reply(inputs: Sequence[tuple[str, str]]) -> list[Reply]:
            asked = [
                as_example(text, question or (options.question if text.strip() else "")) for text, question in inputs
            ]
            return reply_to(loaded, asked, options.task, options.top_k or 1, options.seed, options.confidence)

        if options.out and options.file:
            check_out(loaded.run, options.out, options.file)
        if options.file:
            answer_file(reply, options.file, options.columns, options.out, options.confidence)
        elif options.context is not None:
            answer_one(reply, options.context, options.confidence)
        else:
            answer_lines(reply, options.confidence)
