"""Answer new inputs with a finished run: `python ask.py RUN --context TEXT`, `--file INPUTS`, or standard input."""

import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from commands.ask import LoadedRun, Route, find_routes, respond
from commands.metadata import check_designs
from data import Example
from gpt2 import load_gpt2
from plumbing.devices import pick_device
from plumbing.flags import ask_flags
from plumbing.inputs import Reply, answer_file, answer_lines, answer_one
from plumbing.model_run import existing_run
from plumbing.moved import forwarding
from plumbing.process import BadArgument, command, explained

__getattr__ = forwarding(__name__)  # names that have moved out of this file
Input = str | tuple[str, str] | Mapping[str, Any]


@explained()
def load_run(folder: str | Path, model: str | None = None, device: str | None = None) -> LoadedRun:
    """Open a run of train.py or lamol.py. `model` says where the backbone is, if the run cannot find it."""
    if not isinstance(folder, str | os.PathLike):
        raise BadArgument(f"folder is the path of a run, not {folder!r}")
    run = existing_run(Path(os.path.expanduser(folder)), None)
    run.require()
    backbone = load_gpt2(run.model_place(model), pick_device(device))
    run.read(backbone)
    check_designs(backbone, run)
    return LoadedRun(backbone, run)


def as_example(given: Any, index: int) -> Example | None:
    """None for an empty input. A lone question is the context."""
    if isinstance(given, Mapping):
        parts = [given.get(key) for key in ("context", "question") if key in given] or [given]
    else:
        parts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if given is None or not all(isinstance(part, str | None) for part in parts):
        raise BadArgument(
            f"inputs[{index}] is {given!r:.80}. Give a text, a pair of context and question, "
            'or a dict with the keys "context" and "question"'
        )
    texts = [part.strip() for part in parts if part and part.strip()]
    return Example(texts[0], "".join(texts[1:]), ()) if texts else None


def reply_to(
    loaded: LoadedRun, inputs: Iterable[Input], task: str | None, top_k: int, seed: int | None, confidence: bool
) -> list[Reply]:
    given = [as_example(one, index) for index, one in enumerate(inputs)]
    examples = list(filter(None, given))
    routes = [Route((task,))] * len(examples) if task else find_routes(loaded, examples)
    replies = iter(respond(loaded, examples, routes, top_k, seed, confidence))
    return [next(replies) if example else Reply(None, None, None) for example in given]


@explained()
def answer(
    loaded: LoadedRun,
    inputs: Sequence[Input],
    task: str | None = None,
    top_k: int = 1,
    seed: int | None = None,
    confidence: bool = False,
) -> list[Reply]:
    """A reply to each input, in order. Without a `seed`, top-k draws anew at every call."""
    if not isinstance(loaded, LoadedRun):
        raise BadArgument(f"loaded is what load_run() returns, not {loaded!r:.80}")
    if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
        raise BadArgument("inputs is a list; for one input, write [input]")
    if not isinstance(top_k, Integral) or top_k < 1:
        raise BadArgument(f"top_k is a whole number above 0, where 1 is greedy, not {top_k!r}")
    if task is not None:
        loaded.run.require(task)
    return reply_to(loaded, inputs, task, top_k, secrets.randbits(64) if seed is None else seed, confidence)


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        flags = ask_flags(argv)  # see `python ask.py --help`
        loaded = load_run(flags.run, flags.model, flags.device)
        loaded.run.require(*filter(None, [flags.task]))

        def reply(inputs: Sequence[tuple[str, str]]) -> list[Reply]:
            asked = [(context, question or (flags.question if context.strip() else "")) for context, question in inputs]
            return reply_to(loaded, asked, flags.task, flags.top_k or 1, flags.seed, flags.confidence)

        if flags.file:
            answer_file(reply, flags.file, flags.columns, flags.out, flags.confidence)
        elif flags.context is not None:
            answer_one(reply, flags.context)
        else:
            answer_lines(reply)


if __name__ == "__main__":
    main()
