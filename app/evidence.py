"""What a command looks into once, at its end: whether the earlier tasks are retained, and how the router does."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from app.answer import LoadedRun
from app.run.facts import PROBE, PROBE_SIZE, ROUTED, ROUTED_PROBE, Retained, Routing, Way
from app.run.folder import Run
from app.run.sources import whole_name
from app.score import Scorer
from data import Example
from plumbing.console import warn
from plumbing.errors import CannotScore
from route import Router

TOO_ALIKE = 0.5  # the share of one task's inputs that go to the other, plus that the other way. Guessing gives 1
Probes = dict[str, list[Example]]


def retention(scorer: Scorer, from_files: LoadedRun, task: str) -> dict[str, int]:
    """An earlier task's score is carried over on evidence: the same adapter, giving the same answers."""
    run = scorer.run
    if not (probe := run.shown(task, PROBE)) or not (before := run.answers(probe)):
        return {"asked": 0, "same_answers": 0}
    asked, same = len(before.examples), 0
    with suppress(CannotScore):
        now = from_files.answer_as(task, before.examples, top_k=1)
        same = sum(old == new for old, new in zip(before.predictions, now, strict=True))
    if same == asked:
        print(f"  {task} is retained: same backbone, same adapter, same answers to all {same} examples asked")
    else:
        warn(
            f"{task}: " + scorer.notes.add(task, f"{asked - same} of {asked} answers have changed since it was scored")
        )
    if same < asked and probe.code == run.todays_code:  # or else today's code has measured it already
        scorer.ensure(task, run.way_of(task), afresh=True)
    return {"asked": asked, "same_answers": same}


def check_retention(scorer: Scorer) -> None:
    run = scorer.run
    if not run.shares_weights and not run.facts.last(Retained, "", run.stages[-1]):
        from_files = LoadedRun(run, scorer.model, in_memory=1)
        counts = {task: retention(scorer, from_files, task) for task in list(run.cards)[:-1]}
        run.facts.add(Retained("", run.stages[-1], counts))


def probes_of(scorer: Scorer) -> Probes:
    found = {}
    for task in scorer.run.cards:
        with suppress(CannotScore):  # which scoring it has told
            found[task] = scorer.unseen.probe(task, scorer.run.way_of(task)).examples
    return found


def sent_to(router: Router, probes: Probes, context_only: bool = False) -> dict[str, list[str]]:
    nearest = iter(router([replace(e, question="") if context_only else e for probe in probes.values() for e in probe]))
    return {task: [next(nearest).task for _ in probe] for task, probe in probes.items()}


def too_alike(run: Run, sent: dict[str, list[str]]) -> list[list[str]]:
    counts = {task: Counter(tasks) for task, tasks in sent.items()}

    def strays(task: str, other: str) -> float:
        return counts[task][other] / max(1, counts[task][other] + counts[task][task])

    def are_parts_of_one(one: str, other: str) -> bool:
        """Those share no label, so choosing between them is choosing a label."""
        return bool(run.part_of(one) and run.part_of(other)) and whole_name(one) == whole_name(other)

    pairs = [(a, b) for a, b in combinations(sorted(sent), 2) if strays(a, b) + strays(b, a) >= TOO_ALIKE]
    return [[a, b] for a, b in pairs if not are_parts_of_one(a, b)]


def check_routing(scorer: Scorer, afresh: bool = False) -> None:
    """A new task changes no old weight, but it can draw old inputs to itself when no task is named."""
    run, tasks = scorer.run, list(scorer.run.cards)
    weights = {task: card.sha256 for task, card in run.cards.items()}
    last = run.facts.last(Routing) or Routing()
    if not run.has_router or len(tasks) < 2 or (last.tasks == weights and not afresh):
        return
    new = [task for task in tasks if last.tasks.get(task) != weights[task]]
    router, probes = scorer.loaded.make_router(tasks), probes_of(scorer)
    now = sent_to(router, probes)
    for task, sent in now.items():
        if moved := [other for other in sent if other in new and tasks.index(other) > tasks.index(task)]:
            where = " or ".join(sorted(set(moved)))
            change = f"with no task named, {len(moved)} of {len(sent)} examples asked are now nearer to {where}"
            print(f"  {task}: {scorer.notes.add(task, change)}")
    alike = {"question_and_context": too_alike(run, now), "context": too_alike(run, sent_to(router, probes, True))}
    run.facts.add(Routing("", "", weights, alike, {task: sent.count(task) for task, sent in now.items()}))
    scorer.loaded.alike = run.alike
    for pair in alike["context"]:
        is_settled = pair not in alike["question_and_context"] and any(run.cards[t].needs_question for t in pair)
        if not is_settled and (afresh or set(pair) & set(new)):
            cure = "--task" if pair in alike["question_and_context"] else "--task or a --question"
            warn(f"{' and '.join(pair)} cannot be told apart by their inputs, so ask.py will need {cure}")


def keep_unnamed_answers(scorer: Scorer, replaces: bool = False) -> None:
    """A few, for ask.py to compare with after an edit of the code, unless a score has them."""
    run = scorer.run
    scored = {task for task in run.cards if (score := run.shown(task, ROUTED)) and score.way.top_k == 1}
    tasks = [task for task in probes_of(scorer) if task not in scored] if len(run.cards) > 1 else []
    scorer.ensure_routed({task: Way(run.way_of(task).split, 1, PROBE_SIZE, ROUTED_PROBE) for task in tasks}, replaces)
