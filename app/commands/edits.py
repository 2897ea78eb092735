"""Stored weights load into any code of the same shapes. After an edit, they are asked again what they once answered."""

from contextlib import nullcontext, suppress

from app.commands.answering import LoadedRun
from app.commands.routing_check import probes_sent_to
from app.store.code import Code
from app.store.results import Score
from app.store.run import Run
from app.store.texts import PROBE_SIZE, predictions_path, read_predictions, read_probe
from app.tasks.metrics import all_marks
from app.tasks.splits import subset
from plumbing.console import listed, warn
from plumbing.errors import UserError

NEAR_TIES = 1  # of a task's answers, which another processor may decide otherwise


def trained_by(run: Run, task: str) -> str:
    return str(Code(run.records[task].code, run.records[task].added_code))


def is_by_other_code(run: Run, task: str, score: Score | None) -> bool:
    return ((score and score.code) or trained_by(run, task)) != str(run.code)


def n_changed(loaded: LoadedRun, task: str) -> int | None:
    """Of a few stored answers. Other marks for any of them count as all. None if there is nothing to ask again."""
    run = loaded.run
    entries, setup = run.results.entries, run.results.setup_of
    in_use = run.records if run.shares_weights else [task]
    if any(each not in entries or entries[each].sha256 != run.records[each].sha256 for each in in_use):
        return None  # the answers are those of other weights
    scored = read_predictions(predictions_path(run.folder, task, setup(task)))
    for stored, marks in zip(scored.marks, all_marks(scored.examples, scored.predictions), strict=True):
        if any(abs(marks.get(name, -1) - mark) > 1e-4 for name, mark in stored.items()):
            return PROBE_SIZE
    examples, predictions, _ = read_probe(run.folder, task)
    if not examples and setup(task).top_k == 1:
        examples = subset(scored.examples, PROBE_SIZE)
        predictions = list(map(dict(zip(scored.examples, scored.predictions, strict=True)).__getitem__, examples))
    if not examples:
        return None
    return sum(old != new.answer for old, new in zip(predictions, loaded.answer_as(task, examples, 1), strict=True))


def n_rerouted(loaded: LoadedRun) -> dict[str, int]:
    """By task, how many more or fewer of its probe's rows the router now sends to it."""
    before = {task: entry.routed_home for task, entry in loaded.run.results.entries.items()}
    if before.keys() != set(loaded.tasks) or None in before.values() or loaded.run.redo:
        return {}
    now = probes_sent_to(loaded.run, loaded.make_router(loaded.tasks), loaded.tasks)
    return {task: abs(now[task].count(task) - (n or 0)) for task, n in before.items()}


def changed_tasks(loaded: LoadedRun, is_strict: bool) -> list[str]:
    """Those that today's code answers otherwise. Unless it `is_strict`, a damaged task is left until it is used."""
    run = loaded.run
    counts: dict[str, int | None] = {}
    for task in [task for task in run.records if task not in run.redo]:
        with nullcontext() if is_strict else suppress(UserError):
            if is_by_other_code(run, task, run.results.named.scores.get(task)):
                counts[task] = n_changed(loaded, task)
    with nullcontext() if is_strict else suppress(UserError):
        rerouted = n_rerouted(loaded) if counts else {}
        counts |= {task: max(n, counts.get(task) or 0) for task, n in rerouted.items() if n}
    if unknown := [task for task, n in counts.items() if n is None]:
        warn(
            f"the code has changed since {listed(unknown)} was trained, and no stored answers can show if that matters"
        )
    if nearly := [task for task, n in counts.items() if n and n <= NEAR_TIES]:
        warn(f"the code has changed, and one answer of {listed(nearly)} with it. That may be only a near tie")
    return [task for task, n in counts.items() if n and n > NEAR_TIES]


def what_changed(run: Run, tasks: list[str]) -> str:
    return (
        f"the code has changed, and no longer computes what it did for {listed(tasks)}. Undo the edit, or accept it "
        f"with --replace of evaluate.py, or to train again, {run.weights.how_to_retrain(' '.join(tasks))}"
    )


def check_code(loaded: LoadedRun, refuse: bool) -> None:
    if changed := changed_tasks(loaded, is_strict=refuse):
        if refuse:
            raise UserError(f"{loaded.run.folder} is left as it is: {what_changed(loaded.run, changed)}.")
        warn(f"answers may be worse, since {what_changed(loaded.run, changed)}")
