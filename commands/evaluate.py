"""evaluate.py's command: a run's scores, when they are measured and when they are carried over."""

import time
from argparse import Namespace
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np

from commands.ask import LoadedRun, find_routes, respond
from commands.metadata import check_designs, read_learnt, read_metrics
from commands.tasks import load, subset
from data import Example, units
from evaluate import by_label, grade, predict
from gpt2 import GPT2, load_gpt2
from plumbing.adapter_run import AdapterRun
from plumbing.corpora import CannotScore
from plumbing.devices import pick_device
from plumbing.flags import command_line, evaluate_flags
from plumbing.model_run import existing_run
from plumbing.process import UserError, command, listed, release_freed_memory, warn
from plumbing.results import Score
from plumbing.run import Run
from plumbing.table import routed_line, routing_table, score_line, score_table
from route import Router

N_WEAKEST = 3  # labels to print
PROBE_SIZE = 16  # examples of each task that are asked again after every later task


def load_split(run: Run, task: str, split: str, download: bool = True) -> tuple[list[Example], dict[str, Any]]:
    """A finished task is scored on the kind and amount of data that it was trained with."""
    settings = run.metadata[task]["settings"]
    return load(run.source(task, settings["sample"], download), task, split, settings["limit"])


def ask(model: GPT2, run: Run, tasks: Sequence[str], examples: Sequence[Example], top_k: int = 1) -> list[str]:
    """Answer each example as its task: one backbone, and one batch for each task's adapters."""
    predictions: dict[int, str] = {}
    for task in dict.fromkeys(tasks):
        rows = [row for row in range(len(tasks)) if tasks[row] == task]
        some, seed = [examples[row] for row in rows], run.metadata[task]["settings"]["seed"]
        predictions |= zip(rows, predict(model, read_learnt(model, run, task), some, top_k, seed), strict=True)
    return [predictions[row] for row in range(len(tasks))]


def score(
    model: GPT2, run: Run, task: str, split: str, top_k: int, router: Router | None = None, routed: bool = False
) -> Score:
    """If `routed`, or with a router, the model is not told the task, and answers as it would in ask.py."""
    examples, scored_on = load_split(run, task, split)
    labels, started = run.metadata[task]["labels"] or [], time.monotonic()
    scoring, routing = {"split": split, "top_k": top_k, **scored_on}, None
    if router or routed:
        loaded = LoadedRun(model, run)
        if router:
            loaded.router = router
        routes = find_routes(loaded, examples)
        seconds, replies = time.monotonic() - started, respond(loaded, examples, routes, top_k)
        predictions, tasks = [reply.prediction or "" for reply in replies], [reply.task for reply in replies]
        routing = {"to": tasks, "seconds": seconds, "mark": router.mark if router else "route"}
        scoring["right_task"] = percent(chosen == task for chosen in tasks)
        if any(nearest := [route.nearest_label for route in routes]) and labels:
            scoring["router_alone"] = percent(label in e.answers for label, e in zip(nearest, examples, strict=True))
    else:
        predictions = ask(model, run, [task] * len(examples), examples, top_k)
    run.save_predictions(task, split, top_k, map(asdict, examples), predictions, routing)
    release_freed_memory()
    if labels:  # the commonest in training comes first
        scoring["majority"] = percent(labels[0] in example.answers for example in examples)
    summary = summarize(examples, predictions, read_metrics(run.metadata[task]), labels)
    weakest = weakest_labels(examples, predictions, labels) if labels else ""
    seconds = round(time.monotonic() - started, 1)
    return summary | {"scoring": scoring, "routing": routing, "seconds": seconds, "weakest": weakest}


def summarize(
    examples: Sequence[Example], predictions: Sequence[str], metrics: Sequence[str], labels: Sequence[str] = ()
) -> dict[str, dict]:
    """Each metric in percent, with a 95% bootstrap interval that draws related examples together."""
    marks = np.array([[m == "macro_f1" or mark[m] for m in metrics] for mark in grade(examples, predictions)], float)

    def measure(rows: list[int]) -> np.ndarray:
        scores = marks[rows].mean(0)
        if "macro_f1" in metrics:  # a mean over labels, not over examples
            found = by_label([examples[i] for i in rows], [predictions[i] for i in rows], labels)
            scores[metrics.index("macro_f1")] = np.mean([f1 for *_, f1 in found.values()])
        return 100 * scores

    groups, rng = units(examples), np.random.default_rng(0)
    draws = ([i for unit in rng.integers(len(groups), size=len(groups)) for i in groups[unit]] for _ in range(1000))
    bounds = np.percentile([measure(rows) for rows in draws], [2.5, 97.5], axis=0)
    return {
        "scores": dict(zip(metrics, measure(list(range(len(examples)))).round(4).tolist(), strict=True)),
        "intervals": dict(zip(metrics, bounds.T.round(2).tolist(), strict=True)),
    }


def percent(marks: Iterable[bool]) -> float:
    return round(100 * float(np.mean(list(marks))), 4)


def weakest_labels(examples: Sequence[Example], predictions: Sequence[str], labels: Sequence[str]) -> str:
    """Lines to print. They are not stored, since results.json holds no text from the data."""
    found = by_label(examples, predictions, labels)
    weakest = sorted((label for label in found if found[label][2] < 1), key=lambda label: found[label][2])[:N_WEAKEST]
    form = "\n  weak label {}: precision {:.1%}, recall {:.1%}"
    return "".join(form.format(listed([label]), *found[label][:2]) for label in weakest)


def record_score(model: GPT2, run: Run, task: str, split: str, top_k: int) -> None:
    """Store a task's score, and a few answers to compare with later. Failing that, the old score stays."""
    try:
        result = score(model, run, task, split, top_k)
        if isinstance(run, AdapterRun):  # no other method could carry a score over
            probe = subset(load_split(run, task, split)[0], PROBE_SIZE)
            run.save_predictions(task, "probe", 1, map(asdict, probe), ask(model, run, [task] * len(probe), probe))
        run.results.add_score(task, result)
        print(score_line(run.results, task) + result["weakest"])
    except CannotScore as error:
        warn(f"{task} cannot be scored afresh. {error}")
        run.results.carry_over(task)


def ensure_score(model: GPT2, run: Run, task: str, split: str, top_k: int | None) -> None:
    """Score a task, unless the stored score is the one that is asked for, and from the data as it is now."""
    top_k = top_k or run.metadata[task]["settings"]["top_k"]
    scored_on: dict[str, Any] = {}
    with suppress(CannotScore):
        _, scored_on = load_split(run, task, split, download=False)
    if not run.results.is_scored(task, split=split, top_k=top_k, **scored_on):
        record_score(model, run, task, split, top_k)


def check_retention(model: GPT2, run: Run, task: str) -> dict[str, int]:
    """Carry an earlier task's score over only on evidence: the same adapter, giving the same answers."""
    (probe, before), same = run.probe(task), 0
    with suppress(CannotScore):
        now = ask(model, run, [task] * len(probe), [Example(**row) for row in probe])
        same = sum(old == new for old, new in zip(before, now, strict=True))
    if probe and same == len(probe) and run.results.is_scored(task):
        print(f"  {task} is retained: same backbone, same adapter, same answers to all {same} examples asked")
        run.results.carry_over(task)
    else:
        if same < len(probe):
            run.remarks[task] = f"{len(probe) - same} of {len(probe)} answers have changed since it was last scored"
            warn(f"{task}: {run.remarks[task]}")
        record_score(model, run, task, *run.results.how_scored(task))
    return {"asked": len(probe), "same_answers": same}


def ensure_routed(model: GPT2, run: Run) -> None:
    """A task in parts is there to be asked with no part named, so each stage of such a run is scored that way too."""
    has_parts = any(run.own[task].part for task in run.tasks if task in run.own)
    missing = [task for task in run.tasks if task not in run.results.routed["scores"]]
    if has_parts and missing and all(map(run.results.is_scored, run.tasks)):
        router = make_router(model, run, context_only=False)
        for task in missing:
            with suppress(CannotScore):  # its data is gone, which scoring it by name has told
                run.results.add_routed(task, score(model, run, task, *run.results.how_scored(task), router, True))
        print(routed_line(run.results))


def make_router(model: GPT2, run: Run, context_only: bool) -> Router | None:
    """A baseline has none, and refuses a flag that needs one."""
    return Router(model, run.route_statistics(), context_only) if isinstance(run, AdapterRun) or context_only else None


def rescore(model: GPT2, run: Run, flags: Namespace) -> dict[str, Score]:
    """Measure the stored scores again. One that is asked for in another way replaces none, and is returned."""
    router = make_router(model, run, flags.context_only) if flags.route else None
    unsaved_scores = {}
    for task in dict.fromkeys(flags.tasks or run.tasks):
        stored = run.results.how_scored(task)
        wanted = (flags.split or stored[0], flags.top_k or stored[1])
        if wanted == stored and not flags.route:
            record_score(model, run, task, *wanted)
        else:
            unsaved_scores[task] = score(model, run, task, *wanted, router, flags.route)
            if wanted == stored and not flags.context_only:
                run.results.add_routed(task, unsaved_scores[task])
    return unsaved_scores


def print_rescored(run: Run, unsaved_scores: dict[str, Score], flags: Namespace) -> None:
    """The `unsaved_scores` are shown in place of the stored ones."""
    for task, unsaved in unsaved_scores.items():
        kept = run.results.routed["scoring"].get(task) is unsaved["scoring"]
        run.results.put(task, unsaved)
        where = (
            'stored in results.json under "routed"'
            if kept
            else "shown here only; results.json keeps the run's own score"
        )
        run.remarks[task] = "with no task named, and " * flags.route + where
        if unsaved["weakest"]:
            print(f"{task}:{unsaved['weakest']}")
    print(score_table(run.results, run.remarks) + (routing_table(run.tasks, unsaved_scores) if flags.route else ""))
    if unscored := [task for task in flags.tasks or run.tasks if not run.results.is_scored(task)]:
        raise UserError(f"{', '.join(unscored)} could not be scored; the warnings above say why.")
    print(f"The run is in {run.folder}, and its answers are in {run.folder / 'predictions'}")
    another_way = ("--split", "dev") if flags.top_k else ("--top-k", 20)
    print(f"Next, score it another way: {command_line('evaluate', run.folder, *another_way)}")


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        flags = evaluate_flags(argv)  # see `python evaluate.py --help`
        run = existing_run(flags.run, flags.data_dir)
        run.require(*flags.tasks)
        model = load_gpt2(run.model_place(flags.model), pick_device(flags.device))
        with run.open(model), run.results.written_once():
            check_designs(model, run)
            unsaved_scores = rescore(model, run, flags)
        print_rescored(run, unsaved_scores, flags)
