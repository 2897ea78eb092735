"""The table of scores that each command ends with."""

from statistics import mean
from typing import Any

from plumbing.corpora import CORPORA
from plumbing.flags import command_line
from plumbing.process import clock
from plumbing.results import CARRIED_OVER, Results, Score
from plumbing.run import Run


def other_metric(results: Results, task: str) -> str | None:
    """The metric that leads a built-in task's stored scores, if it is not the one that stands beside the paper's."""
    first = next(iter(results["scores"][task]))
    return first if task in CORPORA and first != CORPORA[task].metrics[0] else None


def caveats(results: Results, task: str) -> dict[str, str]:
    """Why a task's score cannot stand beside the paper's: a short mark for each reason, and the reason."""
    scoring, limit = results["scoring"][task], results["settings"][task]["limit"]
    metric = other_metric(results, task)
    origins = {scoring["origin"], results["trained_on"][task]["origin"]}
    reasons = {
        ("sample", "the sample is model-labelled, so these scores are not the paper's"): "sample" in origins,
        ("custom data", "the data is not the published data"): "custom" in origins,
        (f"limit {limit}", f"about {limit} examples of each split"): limit,
        (scoring["split"], f"scored on the {scoring['split']} split"): scoring["split"] != "test",
        (f"{task} by {metric}", f"scored by {metric}, which is not the paper's metric; evaluate.py adds that"): metric,
    }
    return dict(reason for reason, holds in reasons.items() if holds)


def majority(scoring: dict[str, Any]) -> str:
    return f"the majority baseline, always the commonest label, has an em of {scoring['majority']:.2f}"


def aligned(rows: list[list[str]], sides: str) -> list[str]:
    """Columns that are empty below their heading are left out."""
    columns = [
        [f"{cell:{side}{max(map(len, column))}}" for cell in column]
        for column, side in zip(zip(*rows, strict=True), sides, strict=True)
        if any(column[1:])
    ]
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def score_line(results: Results, task: str) -> str:
    scoring = results["scoring"][task]
    scores = ", ".join(f"{metric} {score:.2f}" for metric, score in results["scores"][task].items())
    baseline = f"; {majority(scoring)}" if "majority" in scoring else ""
    return f"{task}: {scores} on {scoring['examples']:,} {scoring['split']} examples{baseline}"


def routed_line(results: Results) -> str:
    scores, scoring = results.routed["scores"], results.routed["scoring"]
    if scores.keys() != set(results["tasks"]):
        return "With no task named, not every task could be scored."
    overall = mean(next(iter(metrics.values())) for metrics in scores.values())
    return (
        f"With no task named: a mean of {overall:.2f} over {len(scores)} task(s).{router_alone(list(scoring.values()))}"
    )


def router_alone(scorings: list[dict[str, Any]]) -> str:
    if not all("router_alone" in scoring for scoring in scorings):
        return ""
    return f" The router alone finds the right label for {mean(scoring['router_alone'] for scoring in scorings):.2f}%."


def score_table(results: Results, remarks: dict[str, str]) -> str:
    """`remarks` holds, by task, what else a reader of its score has to know."""
    rows = [["task", "metric", "score", "95% interval", "paper", "training", ""]]
    notes: dict[str, list[str]] = {}  # note -> the tasks that it is about
    ours, papers = [], []
    for task in results["tasks"]:
        if task not in results["scores"]:
            rows.append([task, "", "", "", "", "", "not scored"])
            continue
        scoring, seconds = results["scoring"][task], results["times"][task].get("train_seconds")
        reasons = list(caveats(results, task).values())
        paper = None if reasons or task not in CORPORA else CORPORA[task].paper_scores.get(results["method"])
        papers += [paper] if paper else []
        status = scoring["status"] if task in results.measured_now else CARRIED_OVER
        tail = [f"{paper:.2f}" if paper else "", "" if seconds is None else clock(seconds), status]
        for index, (metric, score) in enumerate(results["scores"][task].items()):
            interval = "{:.1f} to {:.1f}".format(*results["intervals"][task][metric])
            rows.append(["" if index else task, metric, f"{score:.2f}", interval, *([""] * 3 if index else tail)])
        ours.append(next(iter(results["scores"][task].values())))
        reasons += [f"answers drawn with top-k {scoring['top_k']}"] if scoring["top_k"] > 1 else []
        reasons += [majority(scoring)] if "majority" in scoring else []
        for note in reasons + ([remarks[task]] if task in remarks else []):
            notes.setdefault(note, []).append(task)
    if len(ours) > 1:
        paper_mean = f"{mean(papers):.2f}" if len(papers) == len(ours) else ""
        rows.append(["mean", "", f"{mean(ours):.2f}", "", paper_mean, "", ""])
    lines = aligned(rows, "<<>>>><")
    return "\n".join(["", *lines, "", *(f"{', '.join(tasks)}: {note}." for note, tasks in notes.items())])


def routing_table(tasks: list[str], scores: dict[str, Score]) -> str:
    """The confusion between tasks: where the examples of each were sent."""
    sent = {task: score["routing"]["to"] for task, score in scores.items()}
    right = {task: 100 * chosen.count(task) / len(chosen) for task, chosen in sent.items()}
    rows = [["from \\ to", *tasks, "right"]]
    rows += [[task, *(f"{sent[task].count(other):,}" for other in tasks), f"{right[task]:.2f}%"] for task in sent]
    rows += [["mean", *[""] * len(tasks), f"{mean(right.values()):.2f}%"]]
    routing = sum(score["routing"]["seconds"] for score in scores.values())
    answering = sum(score["seconds"] for score in scores.values()) - routing
    times = f"Routing took {routing:.1f} s, and answering {max(answering, 0):.1f} s."
    times += router_alone([score["scoring"] for score in scores.values()])
    return "\n".join(["\n", *aligned(rows, "<" + ">" * (len(tasks) + 1)), "", times])


def print_ending(run: Run) -> None:
    print(score_table(run.results, run.remarks))
    if run.results.routed["scores"]:
        print(f"In the table, each example's task is named. {routed_line(run.results)}")
    print(f"The run is in {run.folder}")
    given = ["--context", "TEXT"] + ["--question", "TEXT"] * run.metadata[run.tasks[-1]]["needs_question"]
    print(f"Next, ask it: {command_line('ask', run.folder, '--task', run.tasks[-1], *given)}")
    print(f"Or score every task afresh: {command_line('evaluate', run.folder)}")
