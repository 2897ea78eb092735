"""results.json, which is made from a run's cards and facts. The run never reads it back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace

from app.run.envelope import FORMAT, Json, without_none
from app.run.facts import NAMED, ROUTED, Retained, Routing, Score, Trained
from app.run.folder import Run
from plumbing.files import write_json

MEASURED, CARRIED_OVER = "measured", "carried over"
Scores = Mapping[str, Score]


def how_asked(score: Score) -> Json:
    return {"split": score.way.split, "top_k": score.way.top_k} | ({"rows": score.way.rows} if score.way.rows else {})


def scoring(run: Run, score: Score) -> Json:
    code = {} if score.code == run.cards[score.task].trained_by else {"code": score.code}
    return how_asked(score) | vars(score.data) | dict(score.details) | code


def named_stages(run: Run) -> list[Scores]:
    """After each task, the scores as they stood. One that was measured at a later stage was not known then."""
    numbers = {digest: number for number, digest in enumerate(run.stages)}

    def known_at(task: str, stage: int) -> Score | None:
        def fits(score: Score) -> bool:
            return score.is_shown and score.way.asking == NAMED and numbers.get(score.stage, 0) <= stage

        return run.facts.last(Score, task, run.weights_for(task, NAMED, stage), fits)

    tasks = list(run.cards)
    return [without_none({task: known_at(task, n) for task in tasks[: n + 1]}) for n in range(len(tasks))]


def goes_with(routed: Score, named: Score) -> bool:
    """Two that are shown side by side differ only in whether the task was named."""
    return replace(routed.way, asking=NAMED) == named.way and (routed.code == named.code or not named.replaces)


def routed_stages(run: Run) -> list[Scores]:
    tasks = list(run.cards)
    return [without_none({task: run.shown(task, ROUTED, n) for task in tasks[: n + 1]}) for n in range(len(tasks))]


def status(run: Run, score: Score, after: str, stage: str) -> Json:
    is_measured = score.task == after or score.stage == stage
    return {} if score.way.asking == ROUTED else {"status": MEASURED if is_measured else CARRIED_OVER}


def history(run: Run, stages: list[Scores], now: Scores) -> Json:
    """The scores now, and after each task. A stage names the digest only of other examples than those of now."""
    digests = {task: score.data.sha256 for task, score in now.items()}
    found = []
    for after, stage, scores in zip(run.cards, run.stages, stages, strict=True):
        how = {task: how_asked(score) | status(run, score, after, stage) for task, score in scores.items()}
        for task, score in scores.items():
            how[task] |= {} if score.data.sha256 == digests.get(task) else {"sha256": score.data.sha256}
        if after in scores:
            found.append({"after": after, "scores": {task: s.percents for task, s in scores.items()}, "scoring": how})
    return {
        "scores": {task: score.percents for task, score in now.items()},
        "stages": found,
        "intervals": {task: score.intervals for task, score in now.items()},
        "marks": {task: list(score.marks) for task, score in now.items() if score.marks},
        "scoring": {
            task: scoring(run, s) | status(run, s, list(run.cards)[-1], run.stages[-1]) for task, s in now.items()
        },
    }


def entry(run: Run, task: str, score: Score | None, routing: Routing | None) -> Json:
    card = run.cards[task]
    trained = run.facts.last(Trained, task, card.sha256) or Trained()
    return trained.more | {
        "settings": card.settings.stored(),
        "trained_on": asdict(card.trained_on),
        "replay": card.replay and asdict(card.replay),
        "sha256": card.sha256,
        "times": without_none({**trained.times, "score_seconds": score and score.seconds}),
        "hardware": trained.hardware,
        "size": card.size and without_none(asdict(card.size)),
        "code": card.code,
        "added_code": card.added_code,
        "rescored_by": next((each.code for each in (score, run.shown(task, ROUTED)) if each and each.replaces), None),
        "routed_home": routing and routing.home.get(task),
    }


def given_away(run: Run) -> list[str]:
    """The tasks whose question no other has. Questions that vary count as one, and so does the lack of any."""
    questions = [card.form.question for card in run.cards.values()]
    return [task for task, card in run.cards.items() if questions.count(card.form.question) == 1 < len(questions)]


def results_of(run: Run) -> Json:
    named, routed = named_stages(run), routed_stages(run)
    now = named[-1] if named else {}
    routed_now = {t: score for t in now if (score := run.shown(t, ROUTED)) and goes_with(score, now[t])}
    first = next(iter(run.cards.values()), None)
    stored: Json = {"format": FORMAT, "method": run.method.name}
    stored |= {key: getattr(first, key, "") for key in ("backbone", "backbone_sha256")}
    stored |= {"tasks": list(run.cards)} | history(run, named, now)
    digests = dict(zip(run.cards, run.stages, strict=True))
    for stage in stored["stages"]:
        stage["retained"] = (run.facts.last(Retained, "", digests[stage["after"]]) or Retained()).counts
    stored |= {key: {} for key in ("settings", "trained_on", "replay", "sha256", "times", "hardware")}
    weights = {task: card.sha256 for task, card in run.cards.items()}
    routing = run.facts.last(Routing, fits=lambda routing: routing.tasks == weights)
    for task in run.cards:
        for key, value in without_none(entry(run, task, now.get(task), routing)).items():
            stored.setdefault(key, {})[task] = value
    unnamed = history(run, routed, routed_now)
    unnamed["stages"] = [s for s in unnamed["stages"] if len(s["scores"]) == stored["tasks"].index(s["after"]) + 1]
    rest: Json = {"alike": run.alike, "called": run.called, "given_away": given_away(run)}
    rest["routed"] = unnamed if unnamed["scores"] or unnamed["stages"] else None
    return stored | {key: value for key, value in rest.items() if value}


def save(run: Run) -> None:
    run.save_facts()
    write_json(run.folder / "results.json", results_of(run))


@contextmanager
def opened(run: Run) -> Iterator[None]:
    run.open()
    try:
        yield
    finally:  # what has been measured is kept, however the command ends
        save(run)
