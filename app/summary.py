"""The table of scores that each command ends with."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from statistics import mean

from app.flags import command_line
from app.report.compare import caveats
from app.report.runs import Results, Score
from app.run.folder import Run
from app.run.results import CARRIED_OVER, MEASURED, results_of
from app.tasks.builtin import CORPORA
from plumbing.console import clock, printable

UNTAUGHT = "row(s) have a label that was never taught, and count as wrong"


@dataclass
class Notes:
    """What a command has found out for its closing table."""

    measured: set[str] = field(default_factory=set)  # the tasks that it has scored
    remarks: dict[str, list[str]] = field(default_factory=dict)  # by task, what else a reader of its score has to know

    def add(self, task: str, remark: str) -> str:
        if remark not in self.remarks.setdefault(task, []):
            self.remarks[task].append(remark)
        return remark


def majority(score: Score) -> list[str]:
    if score.majority is None:
        return []
    return [f"the majority baseline, always the commonest label, has an em of {score.majority:.2f}"]


def aligned(rows: list[list[str]], sides: str) -> list[str]:
    """Columns that are empty below their heading are left out."""
    columns = [
        [f"{cell:{side}{max(map(len, column))}}" for cell in column]
        for column, side in zip(zip(*rows, strict=True), sides, strict=True)
        if any(column[1:])
    ]
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def score_line(task: str, score: Score, is_named: bool = True) -> str:
    percents = ", ".join(f"{metric} {percent:.2f}" for metric, percent in score.percents.items())
    rows = f"{score.data.examples:,} {score.way.split} examples" + ("" if is_named else ", with no task named")
    return "; ".join([f"{task}: {percents} on {rows}", *majority(score)])


def routed_line(scores: list[Score], n_tasks: int) -> str:
    if len(scores) < n_tasks:
        return "With no task named, not every task could be scored."
    overall = mean(score.main for score in scores)
    n_untaught = sum(score.untaught or 0 for score in scores)
    untaught = f" In it, {n_untaught:,} {UNTAUGHT}." if n_untaught else ""
    return f"With no task named: a mean of {overall:.2f} over {len(scores)} task(s).{untaught}{router_alone(scores)}"


def router_alone(scores: list[Score]) -> str:
    known = [score.router_alone for score in scores if score.router_alone is not None]
    return f" The router alone finds the right label for {mean(known):.2f}%." if len(known) == len(scores) else ""


def score_table(results: Results, measured: Collection[str], remarks: Mapping[str, list[str]]) -> str:
    """`measured` are the tasks that this command has scored, and `remarks` what else a reader has to know of each."""
    rows = [["task", "metric", "score", "95% interval", "paper", "training", ""]]
    notes: dict[str, list[str]] = {}  # note -> the tasks that it is about
    ours, papers = [], []
    for task, entry in results.entries.items():
        if not (score := results.named.scores.get(task)):
            rows.append([task, "", "", "", "", "", "not scored"])
            continue
        seconds = entry.times.train_seconds
        reasons = list(caveats(results, task).values())
        paper = None if reasons or task not in CORPORA else CORPORA[task].paper_scores.get(results.method)
        papers += [paper] if paper else []
        status = (score.status or MEASURED) if task in measured else CARRIED_OVER
        tail = [f"{paper:.2f}" if paper else "", "" if seconds is None else clock(seconds), status]
        for index, (metric, percent) in enumerate(score.percents.items()):
            interval = "{:.1f} to {:.1f}".format(*score.intervals[metric])
            rows.append(["" if index else task, metric, f"{percent:.2f}", interval, *([""] * 3 if index else tail)])
        if score.adapters_alone is not None:
            alone = {"adapters alone, em": score.adapters_alone, "router alone, em": score.router_alone}
            rows += [["", name, f"{percent:.2f}", "", "", "", ""] for name, percent in alone.items()]
        ours.append(score.main)
        if score.left_out:
            reasons.append(
                f"{score.left_out:,} {score.way.split} inputs were left out, since the weights were taught them"
            )
        reasons += [f"{score.untaught:,} {UNTAUGHT}"] if score.untaught else []
        reasons += [f"answers drawn with top-k {score.way.top_k}"] if score.way.top_k > 1 else []
        for note in reasons + majority(score) + remarks.get(task, []):
            notes.setdefault(note, []).append(task)
    if len(ours) > 1:
        paper_mean = f"{mean(papers):.2f}" if len(papers) == len(ours) else ""
        rows.append(["mean", "", f"{mean(ours):.2f}", "", paper_mean, "", ""])
    lines = aligned(rows, "<<>>>><")
    return "\n".join(["", *lines, "", *(f"{', '.join(tasks)}: {note}." for note, tasks in notes.items())])


def results_now(run: Run) -> Results:
    return Results.parse(run.folder / "results.json", results_of(run))


def print_ending(run: Run, notes: Notes) -> None:
    results = results_now(run)
    print(score_table(results, notes.measured, notes.remarks))
    if routed := list(results.routed.scores.values()):
        print(f"In the table, each example's task is named. {routed_line(routed, len(results.tasks))}")
    print(printable(f"The run is in {run.folder}"))
    if not results.tasks:  # an edited lifelong() has yielded none
        return
    last = results.tasks[-1]
    stamp = run.method.stamp
    code = ["--method", run.method.path] if stamp and stamp.hooks and not stamp.is_example else []
    given = ["--context", "TEXT"] + ["--question", "TEXT"] * run.cards[last].needs_question + code
    print(printable(f"Next, ask it: {command_line('ask', run.folder, '--task', last, *given)}"))
    print(printable(f"Or score every task afresh: {command_line('evaluate', run.folder, *code)}"))
