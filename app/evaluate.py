"""evaluate.py's command: score a run's tasks afresh."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from statistics import mean

from app.evidence import check_routing, keep_unnamed_answers
from app.flags import EvaluateOptions, command_line, evaluate_flags
from app.measure import Measured
from app.run.backbone import Backbone
from app.run.facts import BY_CONTEXT, NAMED, ROUTED, Place, Way
from app.run.folder import Run, locked
from app.run.results import opened
from app.run.sources import Sources, whole_name
from app.run.texts import Rows
from app.run.weights import has_weights
from app.score import Scorer
from app.summary import Notes, aligned, results_now, router_alone, score_line, score_table
from app.tasks.builtin import CORPORA
from app.tasks.names import Files
from app.tasks.splits import subset
from app.unseen import Unseen
from plumbing.console import printable, warn
from plumbing.errors import CannotScore, UserError
from plumbing.probe import pick_device
from plumbing.process import command


@dataclass(frozen=True)
class Request:
    way: Way
    rows: Rows | None = None  # unless they are those that the run keeps
    source: str = "the rows that the run keeps"
    place: Place | None = None  # if they came with the task's training file
    is_of_other_rows: bool = False


def named_tasks(run: Run, options: EvaluateOptions) -> dict[str, Files | None]:
    """The name of a set of labels stands for all its parts."""
    found: dict[str, Files | None] = {}
    for name, files in (options.tasks or dict.fromkeys(run.cards)).items():
        parts = [task for task in run.cards if name not in run.cards and run.part_of(task) and whole_name(task) == name]
        found |= dict.fromkeys(parts or [name], files)
    run.require(*found)
    return found


def request_for(sources: Sources, task: str, files: Files | None, options: EvaluateOptions) -> Request:
    run, card = sources.run, sources.run.cards[task]
    usual = run.way_of(task)
    most = options.rows if isinstance(options.rows, int) else None if options.rows else usual.rows
    asking = BY_CONTEXT if options.context_only else ROUTED if options.route else NAMED
    way = Way(options.split or usual.split, options.top_k or usual.top_k, most, asking)
    if files:
        before = run.place(task) or Place()
        place = Place(task, card.sha256, files, options.columns or before.columns, before.part)
        source = sources.named(task, place, way.split)
        rows, has_training = sources.rows(task, source, way.split), bool(source.splits["train"])
        for warning in [*source.data.warnings, *(source.data.misfits(way.split) if has_training else ())]:
            warn(f"{task}: {warning}")
        sources.tell_labels_in_no_part(task, source)
        kind = "that are held out of" if has_training and way.split not in files else "of"
        text = f"the rows {kind} {files.get(way.split, files['train'])}"
        request = Request(way, rows, text, place if has_training else None)
    elif options.data_dir and task in CORPORA:
        folder = sources.built_in(task, sample=False)
        place = Place(task, card.sha256, folder=str(folder.folder))
        request = Request(way, Rows.of(folder, task, way.split), f"the rows of {folder.path(task, way.split)}", place)
    else:
        request = Request(way)
    return replace(request, is_of_other_rows=way.rows != usual.rows or has_other_rows(run, task, request))


def has_other_rows(run: Run, task: str, request: Request) -> bool:
    """Than those that the run keeps, which may be only as many as were ever scored."""
    if not request.rows or not (kept := run.kept(task, request.way.split)):
        return False
    named, limit = request.rows, run.cards[task].settings.limit
    if not (limit or kept.most):
        return named.stamp.sha256 != kept.stamp.sha256
    return subset(subset(named.examples, limit), kept.most) != subset(subset(kept.examples, limit), kept.most)


def enter(scorer: Scorer, request: Request, found: Measured, replaces: bool) -> Measured:
    """A score that is asked for in another way than the one in results.json is kept beside that."""
    run, task = scorer.run, found.score.task
    usual = run.way_of(task)
    is_usual = replace(request.way, asking=NAMED) == usual and not request.is_of_other_rows
    if replaces or (is_usual and request.way.asking != BY_CONTEXT):
        if request.rows:
            run.keep(task, run.cards[task].sha256, request.way.split, request.rows)
        if request.place and request.place != run.place(task):
            run.facts.add(request.place)
        if request.way.asking == ROUTED and not is_usual:  # the two are shown side by side
            scorer.ensure(task, replace(request.way, asking=NAMED), replaces=True)
        fact = scorer.settle(found, is_new=True, replaces=replaces)
    else:
        scorer.add(fact := scorer.judged(found.score, False, of_other_rows=request.is_of_other_rows), found.answers)
        scorer.notes.add(task, "shown here only; results.json keeps the run's own score")
    if fact.way.asking:
        scorer.notes.add(task, "with no task named" + ', and stored in results.json under "routed"' * fact.is_shown)
    elif fact.is_shown or is_usual:
        scorer.ensure_probe(task, afresh=True, replaces=replaces)
    scorer.notes.add(task, f"scored on {request.source}")
    scorer.tell_guesses(found)
    print(score_line(task, scorer.as_shown(fact), fact.way.asking == NAMED) + scorer.weakest(found))
    return replace(found, score=fact)


def rescore(scorer: Scorer, options: EvaluateOptions, requests: dict[str, Request]) -> dict[str, Measured]:
    found = {}
    if options.context_only:
        scorer.run.route_statistics(scorer.model, next(iter(requests)))  # shared weights have none, and say so
    if options.route:
        rows = {task: request.rows for task, request in requests.items() if request.rows}
        routed = scorer.measure_routed({task: request.way for task, request in requests.items()}, rows)
        return {task: enter(scorer, requests[task], each, options.replace) for task, each in routed.items()}
    for task, request in requests.items():
        try:
            found[task] = enter(scorer, request, scorer.measure(task, request.way, request.rows), options.replace)
        except CannotScore as error:
            if request != Request(scorer.run.way_of(task)):  # or else there is the stored score
                raise
            warn(f"{task} cannot be scored afresh. {error}")
    if found and all(each.score.is_shown for each in found.values()):
        with suppress(CannotScore):
            check_routing(scorer, afresh=True)
            keep_unnamed_answers(scorer, options.replace and len(found) == len(scorer.run.cards))
    return found


def routing_table(scorer: Scorer, found: dict[str, Measured]) -> list[str]:
    """Where the examples of each task were sent.

    Without a router, only a label shows that. So a task gets no row if it has written answers that are no task's label,
    and a label that several tasks have is right for each of them, whichever column counts it.
    """
    tasks, sent = list(scorer.run.cards), {task: each.answers.sent_to for task, each in found.items()}
    shown = {task: scorer.as_shown(each.score) for task, each in found.items()}
    right = {task: score.right_task for task, score in shown.items() if score.right_task is not None}
    if not right:
        return []
    rows = [["from \\ to", *tasks, "right"]]
    rows += [[task, *(f"{sent[task].count(other):,}" for other in tasks), f"{right[task]:.2f}%"] for task in right]
    rows += [["mean", *[""] * len(tasks), f"{mean(right.values()):.2f}%"]]
    return ["", *aligned(rows, "<" + ">" * (len(tasks) + 1))]


def routing_line(scorer: Scorer, found: dict[str, Measured]) -> str:
    routing = sum(each.routing_seconds for each in found.values())
    answering = sum(each.score.seconds or 0 for each in found.values()) - routing
    times = f"Routing took {routing:.1f} s, and answering {max(answering, 0):.1f} s."
    return times + router_alone([scorer.as_shown(each.score) for each in found.values()])


def print_rescored(scorer: Scorer, options: EvaluateOptions, tasks: Sequence[str], found: dict[str, Measured]) -> None:
    run, shown = scorer.run, results_now(scorer.run)
    shown.named.scores.update({task: scorer.as_shown(each.score) for task, each in found.items()})
    print(score_table(shown, found, scorer.notes.remarks))
    if options.route and found:
        print(*routing_table(scorer, found), "", routing_line(scorer, found), sep="\n")
    if unscored := [task for task in tasks if task not in shown.named.scores]:
        raise UserError(f"{', '.join(unscored)} could not be scored; the warnings above say why.")
    if not found:
        raise UserError("No task could be scored afresh, so the stored scores stay. The warnings above say why.")
    print(printable(f"The run is in {run.folder}, and its answers are in {run.folder / 'predictions'}"))
    another_way = ["--split", "dev"] if options.top_k else ["--top-k", "20"]
    another_way += ["--method", options.method] if options.method else []
    print(printable(f"Next, score it another way: {command_line('evaluate', run.folder, *another_way)}"))


def main(argv: Sequence[str] | None = None) -> None:
    with command():
        options = evaluate_flags(argv)  # see `python evaluate.py --help`
        with locked(options.run) if has_weights(options.run) else nullcontext():  # a lock would make a folder
            run = Run(options.run, method_file=options.method)
            tasks, sources = named_tasks(run, options), Sources(run, options.data_dir)
            requests = {task: request_for(sources, task, files, options) for task, files in tasks.items()}
            model = Backbone(run, options.model, pick_device(options.device)).model
            scorer = Scorer(Unseen(sources), model, Notes(), options.context_only)
            with opened(run):
                found = rescore(scorer, options, requests)
        print_rescored(scorer, options, list(tasks), found)
