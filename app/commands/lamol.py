"""lamol.py's command: its recipes, the files of its replay, and its one call of `lifelong`."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from app.commands.answering import decoding_progress
from app.commands.flags import lamol_flags
from app.commands.options import TrainOptions
from app.commands.stream import Stream, learn_tasks
from app.commands.summary import print_ending
from app.store.checkpoint import Checkpoint
from app.store.logs import read_replay, replay_path, save_replay
from app.store.record import ReplayCount
from data import Task
from evaluate import Learnt
from lamol import PAPER, Earlier, LamolRecipe, Replayed, all_at_once, fast_recipe, lifelong
from plumbing.process import command


def choose_recipe(options: TrainOptions, task: Task, n_examples: int) -> LamolRecipe:
    is_alone = options.method != "multitask"
    recipe = PAPER if options.recipe == "paper" else fast_recipe(task.name, n_examples, is_alone)
    return options.overrides.apply(recipe if options.method == "lamol" else replace(recipe, lm_weight=0.0, gamma=0.0))


def n_replayed(stream: Stream) -> dict[str, int]:
    return {task.name: round(recipe.gamma * len(task.examples)) for task, recipe in stream.tasks(LamolRecipe)}


def has_replay(stream: Stream, checkpoint: Checkpoint) -> bool:
    """Only a checkpoint can vouch that the file was made for these settings and weights."""
    return checkpoint.resumable and replay_path(stream.run.folder, checkpoint.task).exists()


def keep(stream: Stream, task: str, replay: Iterable[Replayed]) -> list[Replayed]:
    """A resumed stage reads its replay back from the file, and then none is made."""
    run, checkpoint, wanted = stream.run, stream.checkpoint(task), n_replayed(stream)[task]
    if not has_replay(stream, checkpoint):
        if not checkpoint.resumable:  # one that --redo gave up must never be resumed with these examples
            checkpoint.path.unlink(missing_ok=True)
        started = time.monotonic()
        with decoding_progress(run.model, wanted):
            save_replay(replay_path(run.folder, task), any(map(run.is_private, run.records)), replay)
        run.places.replay_seconds[task] = round(time.monotonic() - started, 1)
        run.places.save()
    kept = read_replay(replay_path(run.folder, task))
    by_task = dict(sorted(Counter(example.task for example in kept).items()))
    stream.replayed[task] = ReplayCount(wanted, len(kept), by_task)
    counts = "".join(f", {count} {name}" for name, count in by_task.items())
    print(f"{task}: replaying {len(kept)} of {wanted} examples{counts}")
    return kept


def will_draw(stream: Stream, tasks: Sequence[tuple[Task, LamolRecipe]]) -> bool:
    """Whether real examples are still to be drawn. Only then does the stream need the earlier tasks' data."""
    if not any(recipe.real for _, recipe in tasks):
        return False
    # Not stream.checkpoint(), which would keep it: `lifelong` may take the tasks in another order.
    first = stream.run.checkpoint([stream.stages[0][0].record], stream.options.redo)
    return any(recipe.real and n_replayed(stream)[task.name] for task, recipe in tasks[has_replay(stream, first) :])


def start_learning(stream: Stream) -> Iterator[list[Learnt]]:
    run, seed, tasks = stream.run, stream.options.seed, stream.tasks(LamolRecipe)
    if stream.options.method == "multitask":
        yield all_at_once(run.model, tasks, seed, stream.checkpoint_of)
        return
    needs_data = will_draw(stream, tasks)
    earlier = [
        Earlier(task, record.form, record.longest or 0, run.examples(task, "train")[0] if needs_data else ())
        for task, record in run.records.items()
    ]
    for learnt in lifelong(run.model, tasks, seed, stream.checkpoint_of, earlier, partial(keep, stream)):
        yield [learnt]


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        print_ending(learn_tasks(lamol_flags(argv), choose_recipe, start_learning))  # see `python lamol.py --help`
