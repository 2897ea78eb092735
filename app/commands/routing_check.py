"""A new task changes no old weight, but it can draw old inputs to itself when no task is named."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

from app.commands.answering import LoadedRun
from app.commands.summary import Notes
from app.store.run import Run
from app.store.texts import read_probe
from plumbing.console import warn
from route import Router

TOO_ALIKE = 0.5  # the share of one task's inputs that go to the other, plus that the other way. Guessing gives 1


def probes_sent_to(run: Run, router: Router, tasks: list[str], context_only: bool = False) -> dict[str, list[str]]:
    probes = {task: read_probe(run.folder, task).examples for task in tasks}
    asked = [replace(e, question="") if context_only else e for probe in probes.values() for e in probe]
    nearest = iter(router(asked))
    return {task: [next(nearest).task for _ in probe] for task, probe in probes.items()}


def are_parts_of_one(run: Run, one: str, other: str) -> bool:
    """Those share no label, so choosing between them is choosing a label."""
    places = [run.manifest.own.get(task) for task in (one, other)]
    return all(place and place.part for place in places) and one.rpartition("-")[0] == other.rpartition("-")[0]


def too_alike(run: Run, sent: dict[str, list[str]]) -> list[list[str]]:
    counts = {task: Counter(tasks) for task, tasks in sent.items()}

    def strays(task: str, other: str) -> float:
        return counts[task][other] / max(1, counts[task][other] + counts[task][task])

    pairs = [(a, b) for a, b in combinations(sorted(sent), 2) if strays(a, b) + strays(b, a) >= TOO_ALIKE]
    return [[a, b] for a, b in pairs if not are_parts_of_one(run, a, b)]


def check_routing(loaded: LoadedRun, notes: Notes, is_new: bool) -> None:
    """Ask every task's probe with no task named. If the last task `is_new`, say what it has changed."""
    run = loaded.run
    tasks = loaded.run.results.tasks
    if not run.has_router or len(tasks) < 2:
        return
    router = loaded.make_router(tasks)
    now = probes_sent_to(run, router, tasks)
    for task, sent in now.items():
        run.results.entries[task].routed_home = sent.count(task)
    before = probes_sent_to(run, loaded.make_router(tasks[:-1]), tasks[:-1]) if is_new else {}
    for task, earlier in before.items():
        if moved := [new for old, new in zip(earlier, now[task], strict=True) if old == task != new]:
            where = " or ".join(sorted(set(moved)))
            change = f"with no task named, {len(moved)} of {len(earlier)} examples asked are now nearer to {where}"
            print(f"  {task}: {notes.add(task, change)}")
    bare = probes_sent_to(run, router, tasks, context_only=True)
    alike = {"question_and_context": too_alike(run, now), "context": too_alike(run, bare)}
    run.results.alike = loaded.alike = {view: pairs for view, pairs in alike.items() if pairs}
    for pair in alike["context"]:
        is_settled = pair not in alike["question_and_context"] and any(run.records[t].needs_question for t in pair)
        if not is_settled and (not is_new or tasks[-1] in pair):
            cure = "--task" if pair in alike["question_and_context"] else "--task or a --question"
            warn(f"{' and '.join(pair)} cannot be told apart by their inputs, so ask.py will need {cure}")
