"""Answer new inputs with a finished run: `python ask.py RUN --context TEXT`, `--file INPUTS`, or standard input."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from data import Example
from evaluate import answer_as, ask
from gpt2 import GPT2, load_gpt2
from plumbing.devices import pick_device
from plumbing.flags import ask_flags
from plumbing.inputs import Reply, answer_file, answer_lines, answer_one
from plumbing.model_run import ModelRun, existing_run
from plumbing.process import UserError, command, explained
from plumbing.run import Run
from plumbing.stored import Card
from route import Router


@dataclass
class LoadedRun:
    """One backbone, and the folder that it reads each task's adapters from. Nothing in the folder is written."""

    model: GPT2
    run: Run

    @property
    def tasks(self) -> list[str]:
        return list(self.run.cards)

    @cached_property
    def router(self) -> Router:
        return Router(self.model, self.run.route_statistics())


@explained()
def load_run(folder: str | Path, model: str | None = None, device: str | None = None) -> LoadedRun:
    """Open a run of train.py or lamol.py. `model` says where the backbone is, if the run cannot find it."""
    run = existing_run(Path(folder), None)
    run.require()
    backbone = load_gpt2(run.model_place(model), pick_device(device))
    run.read(backbone)
    return LoadedRun(backbone, run)


def find_tasks(loaded: LoadedRun, examples: Sequence[Example]) -> Sequence[tuple[str | None, float | None]]:
    """Each example's task, and its distance if it was routed."""
    if not isinstance(loaded.run, ModelRun):
        return loaded.router(examples)
    # LAMOL has no adapter to choose. Where the question gives the task away, we can still ask as that task was taught.
    questions = {task: card["question"] for task, card in loaded.run.cards.items()}
    found = []
    for example in examples:
        tasks = [task for task in questions if questions[task] == example.question or len(questions) == 1]
        tasks = tasks or [task for task in questions if example.question and questions[task] is None]
        if not tasks and not example.question:
            raise UserError(f"{loaded.run.folder} tells its tasks apart by their questions. Give one, or give --task.")
        found.append((tasks[0] if len(tasks) == 1 else None, None))
    return found


def any_task(cards: dict[str, Card]) -> Card:
    """How to ask LAMOL when the task is not known: with room for any answer, and with nothing else assumed."""
    card = max(cards.values(), key=lambda card: card["answer_limit"])
    return card | {"labels": None, "question": None, "settings": card["settings"] | {"question_first": False}}


@explained()
def answer(
    loaded: LoadedRun, inputs: Sequence[str | tuple[str, str]], task: str | None = None, top_k: int = 1
) -> list[Reply]:
    """A reply to each input, in order. An input is a context, or a context and a question."""
    if isinstance(inputs, str):
        raise TypeError("inputs is a list; for one text, write [text]")
    model, cards = loaded.model, loaded.run.cards
    if task is not None:
        loaded.run.require(task)
    pairs = [(given, "") if isinstance(given, str) else given for given in inputs]
    parts = [[text.strip() for text in pair if text.strip()] for pair in pairs]  # a lone question is the context
    examples = {i: Example(some[0], "".join(some[1:]), ("",)) for i, some in enumerate(parts) if some}
    chosen = [(task, None)] * len(examples) if task or not examples else find_tasks(loaded, list(examples.values()))
    routes = dict(zip(examples, chosen, strict=True))
    named = {i: name for i, (name, _) in routes.items() if name}
    ready = {i: name for i, name in named.items() if examples[i].question or not cards[name]["needs_question"]}
    texts = ask(model, loaded.run, list(ready.values()), [examples[i] for i in ready], top_k)
    predictions = dict(zip(ready, texts, strict=True))
    if rest := [i for i in routes if i not in named]:
        predictions |= zip(rest, answer_as(model, any_task(cards), [examples[i] for i in rest], top_k), strict=True)
    return [Reply(predictions.get(i), *routes.get(i, (None, None))) for i in range(len(pairs))]


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        flags = ask_flags(argv)  # see `python ask.py --help`
        loaded = load_run(flags.run, flags.model, flags.device)
        loaded.run.require(*filter(None, [flags.task]))

        def reply(inputs: Sequence[tuple[str, str]]) -> list[Reply]:
            asked = [(context, question or (flags.question if context.strip() else "")) for context, question in inputs]
            return answer(loaded, asked, flags.task, flags.top_k or 1)

        if flags.file:
            answer_file(reply, flags.file, flags.columns, flags.out)
        elif flags.context is not None:
            answer_one(reply, flags.context)
        else:
            answer_lines(reply)


if __name__ == "__main__":
    main()
