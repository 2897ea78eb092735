"""The table of scores that each command ends with."""

from statistics import mean

from plumbing.corpora import CORPORA
from plumbing.flags import command_line
from plumbing.process import clock
from plumbing.results import CARRIED_OVER, Results
from plumbing.run import Run


def caveats(results: Results, task: str) -> dict[str, str]:
    """Why a task's score cannot stand beside the paper's: a short mark for each reason, and the reason."""
    scoring, limit = results["scoring"][task], results["settings"][task]["limit"]
    origins = {scoring["origin"], results["trained_on"][task]["origin"]}
    reasons = {
        ("sample", "the sample is model-labelled, so these scores are not the paper's"): "sample" in origins,
        ("custom data", "the data is not the published data"): "custom" in origins,
        (f"limit {limit}", f"about {limit} examples of each split"): limit,
        (scoring["split"], f"scored on the {scoring['split']} split"): scoring["split"] != "test",
    }
    return dict(reason for reason, holds in reasons.items() if holds)


def score_line(results: Results, task: str) -> str:
    scoring = results["scoring"][task]
    scores = ", ".join(f"{metric} {score:.2f}" for metric, score in results["scores"][task].items())
    return f"{task}: {scores} on {scoring['examples']:,} {scoring['split']} examples"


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
        paper = None if reasons else CORPORA[task].paper_scores.get(results["method"])
        papers += [paper] if paper else []
        status = scoring["status"] if task in results.measured_now else CARRIED_OVER
        tail = [f"{paper:.2f}" if paper else "", "" if seconds is None else clock(seconds), status]
        for index, (metric, score) in enumerate(results["scores"][task].items()):
            interval = "{:.1f} to {:.1f}".format(*results["intervals"][task][metric])
            rows.append(["" if index else task, metric, f"{score:.2f}", interval, *([""] * 3 if index else tail)])
        ours.append(next(iter(results["scores"][task].values())))
        reasons += [f"answers drawn with top-k {scoring['top_k']}"] if scoring["top_k"] > 1 else []
        for note in reasons + ([remarks[task]] if task in remarks else []):
            notes.setdefault(note, []).append(task)
    if len(ours) > 1:
        paper_mean = f"{mean(papers):.2f}" if len(papers) == len(ours) else ""
        rows.append(["mean", "", f"{mean(ours):.2f}", "", paper_mean, "", ""])
    columns = [
        [f"{cell:{align}{max(map(len, column))}}" for cell in column]
        for column, align in zip(zip(*rows, strict=True), "<<>>>><", strict=True)
        if any(column[1:])
    ]
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    return "\n".join(["", *lines, "", *(f"{', '.join(tasks)}: {note}." for note, tasks in notes.items())])


def print_ending(run: Run) -> None:
    print(score_table(run.results, run.remarks))
    print(f"The run is in {run.folder}")
    print(f"Next, score every task afresh: {command_line('evaluate.py', run.folder)}")
