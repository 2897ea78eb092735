"""Which runs and scores can be compared, and the measures of forgetting."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean

from app.method.settings import spelt
from app.report.runs import Entry, Results, Score, StageScore
from app.run.backbone import Hardware
from app.run.older import is_same_design
from app.tasks.builtin import CORPORA
from lamol import LamolRecipe
from plumbing.errors import UserError

Group = list[Results]  # runs that differ only in their seed, their draw, or the order of their tasks
Matrix = list[dict[str, float]]  # for each stage, the score of every task that has been learnt so far


def forgetting(matrix: Matrix) -> float | None:
    """The mean fall of the earlier tasks, from their best score before the last stage to their final one."""
    *before, final = matrix
    falls = [max(stage[task] for stage in before if task in stage) - final[task] for task in earlier_tasks(matrix)]
    return mean(falls) if falls else None


def backward_transfer(matrix: Matrix) -> float | None:
    """The mean change of the earlier tasks, from their score when just learnt to their final one."""
    *before, final = matrix
    changes = [final[task] - next(stage[task] for stage in before if task in stage) for task in earlier_tasks(matrix)]
    return mean(changes) if changes else None


def earlier_tasks(matrix: Matrix) -> list[str]:
    return list(matrix[-2]) if len(matrix) > 1 else []


def headline(scores: Mapping[str, Score | StageScore]) -> dict[str, float]:
    """Each task's first metric."""
    return {task: next(iter(score.percents.values())) for task, score in scores.items()}


def is_rescored(run: Results) -> bool:
    """Whether edited code has scored the last stage, and not the ones before."""
    return any(entry.rescored_by for entry in run.entries.values())


def score_matrix(run: Results) -> Matrix:
    """The final scores alone if the stages cannot be compared: one is missing, or was scored otherwise."""
    stages = run.named.stages
    setups = {(task, score.way, score.examples) for stage in stages for task, score in stage.items()}
    so_far = [set(run.tasks[:end]) for end in range(1, len(run.tasks) + 1)]
    if list(map(set, stages)) != so_far or len(setups) > len(run.tasks) or is_rescored(run):
        return [headline(run.named.scores)]
    # A task is followed along the stream by the metric that it was first scored by, which every later stage has too.
    metrics = {task: next(iter(score.percents)) for stage in stages[::-1] for task, score in stage.items()}
    return [{task: score.percents[metrics[task]] for task, score in stage.items()} for stage in stages]


def routed_matrix(run: Results) -> Matrix:
    """With no task named. It has only the stages that were scored as the last one was."""
    stages = run.routed.stages if run.is_all_routed else []
    stages = stages[-1:] if is_rescored(run) else stages
    setups = [{(task, score.way, score.examples) for task, score in stage.items()} for stage in stages]
    return [headline(stage) for stage, used in zip(stages, setups, strict=True) if used <= setups[-1]]


def routed_curve(run: Results) -> dict[int, float]:
    """Tasks learnt -> the mean of their scores with no task named."""
    return {len(stage): mean(stage.values()) for stage in routed_matrix(run)}


def routed_forgetting(run: Results) -> float | None:
    return forgetting(matrix) if len(matrix := routed_matrix(run)) == len(run.tasks) else None


def other_metric(run: Results, task: str) -> str | None:
    """The metric that leads a built-in task's stored scores, if it is not the one that stands beside the paper's."""
    first = run.named.scores[task].metric
    return first if task in CORPORA and first != CORPORA[task].metrics[0] else None


def caveats(run: Results, task: str) -> dict[str, str]:
    """Why a task's score cannot stand beside the paper's: a short mark for each reason, and the reason."""
    score = run.named.scores[task]
    entry = run.entries[task]
    metric = other_metric(run, task)
    origins = {score.data.origin, entry.trained_on.origin}
    limit = entry.settings.limit
    rows = score.way.rows
    split = score.way.split
    reasons = {
        ("sample", "the sample is model-labelled, so these scores are not the paper's"): "sample" in origins,
        ("custom data", "the data is not the published data"): "custom" in origins,
        (f"limit {limit}", f"about {limit} examples of each split"): limit,
        (f"{rows} rows", f"scored on about {rows} examples"): rows,
        (split, f"scored on the {split} split"): split != "test",
        (f"{task} by {metric}", f"scored by {metric}, which is not the paper's metric; evaluate.py adds that"): metric,
    }
    return dict(reason for reason, holds in reasons.items() if holds)


def description(run: Results, with_data: bool) -> dict[str, object]:
    """All that makes a run what it is, but for its seed, its order and its draw."""

    def of_task(task: str, entry: Entry) -> object:
        settings = entry.settings.stored() | dict.fromkeys(
            ["seed", "draw", *(() if with_data else entry.settings.by_data)]
        )
        data = (entry.trained_on.sha256, run.named.scores[task].data.sha256) if with_data else None
        routed_by = run.routed.scores[task].code if task in run.routed.scores else None
        return settings, data, entry.code, entry.added_code, entry.rescored_by, routed_by

    return {task: of_task(task, entry) for task, entry in run.entries.items()}


def machines_of(runs: Iterable[Results]) -> set[Hardware]:
    return {entry.hardware for run in runs for entry in run.entries.values() if entry.hardware}


def seeds_of(run: Results) -> tuple[int, ...]:
    return tuple(entry.settings.seed for _, entry in sorted(run.entries.items()))


def draws_of(run: Results) -> tuple[int | None, ...]:
    return tuple(entry.settings.draw for _, entry in sorted(run.entries.items()))


def has_voted(group: Group) -> bool:
    """Whether the router has had a say in the labels."""
    return any(score.adapters_alone is not None for run in group for score in run.named.scores.values())


def went_on_under_edits(run: Results) -> bool:
    """Whether its tasks were not all trained by one version of the code."""
    codes = {(entry.code, entry.added_code) for entry in run.entries.values()}
    return len(codes) > 1 or any("+" in (code or "") for code, _ in codes)


def marks_of(run: Results, with_backbone: bool = True) -> list[str]:
    """One for all that sets the run apart from a full one with the default recipe."""
    marks = [run.backbone] * (with_backbone and run.backbone != "gpt2")
    for task, entry in sorted(run.entries.items()):
        settings = entry.settings
        top_k = run.named.scores[task].way.top_k
        marks += ["real replay"] * (isinstance(settings.recipe, LamolRecipe) and settings.recipe.real)
        marks += [f"{settings.recipe_name} recipe"] * (settings.recipe_name != "fast")
        marks += [f"{entry.steps} steps"] if entry.steps else []
        marks += [f"{task} from {settings.start_from}"] if settings.start_from else []
        marks += [f"top-k {top_k}"] * (top_k > 1) + list(caveats(run, task))
    marks += ["code edited along the stream"] * went_on_under_edits(run) + ["scored by edited code"] * is_rescored(run)
    return list(dict.fromkeys(marks))


def bracketed(marks: Sequence[str]) -> str:
    return f" ({', '.join(marks)})" if marks else ""


def label(run: Results, with_backbone: bool = True) -> str:
    vote = {"vote": True} if has_voted([run]) else {}
    words = (spelt(run.called or run.method, {**e.settings.method_settings, **vote}) for e in run.entries.values())
    return " then ".join(dict.fromkeys(words)) + bracketed(marks_of(run, with_backbone))


def is_repeat(run: Results, other: Results) -> bool:
    """Whether two runs are one experiment, with another seed, another draw or in another order."""
    draws = draws_of(run), draws_of(other)
    is_other_draw = draws[0] != draws[1] and None not in draws[0] + draws[1]
    one, two = (
        (e.backbone_digest, label(e, with_backbone=False), description(e, not is_other_draw)) for e in (run, other)
    )
    if one != two:
        return False
    # With the same seed, draw and order, there is nothing left to differ in but an edit that no digest covers.
    differs = is_other_draw or run.tasks != other.tasks or seeds_of(run) != seeds_of(other)
    return differs and all(is_same_design(run.stored, other.stored, task) for task in run.tasks)


def place_of(run: Results) -> Path:
    """Its folder, or the file that its results were copied to."""
    return run.path.parent if run.path.name == "results.json" else run.path


def check_pool(name: str, pool: Group) -> None:
    for run in pool:
        if {t: s.metric for t, s in run.named.scores.items()} != {t: s.metric for t, s in pool[0].named.scores.items()}:
            raise UserError(f"{run.path} has other tasks or metrics than {pool[0].path}. Take it out of {name}=.")


def group_runs(named: Sequence[tuple[str | None, Group]]) -> dict[str, Group]:
    """By name. Runs that the user has pooled have theirs, and the others are pooled where they repeat each other."""
    paths = [run.path.resolve() for _, pool in named for run in pool]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"{twice[0]} is named twice. Name each run once.")
    groups = repeats_among([run for name, pool in named if not name for run in pool])
    for name, pool in named:
        if name in groups:
            raise UserError(f"Two rows would be called {name}. Give one another name.")
        if name:
            check_pool(name, pool)
            groups[name] = pool
    return dict(sorted(groups.items(), key=lambda item: paths.index(item[1][0].path.resolve())))


def repeats_among(runs: Sequence[Results]) -> dict[str, Group]:
    """Groups that would have the same name are told apart by their folders."""
    groups: list[Group] = []
    for run in runs:
        if fitting := [group for group in groups if all(is_repeat(run, other) for other in group)]:
            fitting[0].append(run)
        else:
            groups.append([run])
    labels = [label(group[0]) for group in groups]
    folders = [place_of(run).name for run in runs]

    def name_of(group: Group) -> str:
        places = [place.name if folders.count(place.name) == 1 else str(place) for place in map(place_of, group)]
        return label(group[0]) + f": {', '.join(places)}" * (labels.count(label(group[0])) > 1)

    return {name_of(group): group for group in groups}


def by_order(groups: dict[str, Group]) -> dict[str, Group]:
    """For all that follows a stream from stage to stage, where different orders cannot be pooled."""
    found: dict[str, Group] = {}
    for name, group in groups.items():
        has_several = any(run.tasks != group[0].tasks for run in group)
        for run in group:
            found.setdefault(name + f"; order {', '.join(run.tasks)}" * has_several, []).append(run)
    return found
