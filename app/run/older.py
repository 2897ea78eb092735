"""Files of formats 1 and 2, put into today's terms. No other file knows how those differed.

Their files of tensors are never rewritten. A card that lacks a key is treated as its release would have treated it:

    no question_first          the order of the question is taken from its settings
    no cut_middle              a context that is too long loses its end
    no whole_characters        such a context may be cut inside a character
    no reading, or a lower     a user's files are read by the rules that they were first read by
    no taught                  its inputs are known only while its file gives the same rows
    no code or added_code      the code counts as changed, and the run is pooled only with others that lack the same
    no route.length or reach   the router reads only 64 tokens of a text, and has no say in a named task's label
    one mean and covariance    they come from block 4, and all tasks of that run are routed by that block
    no vote                    the router votes on the labels of a user's task, if the run has a router
    no unused                  its settings may name fields of the recipe that its method took no notice of

They have no facts.jsonl and no rows/. Those come from results.json, run.json and predictions/.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from app.method.method import Method
from app.run.card import BACKBONES, Card, Settings, short
from app.run.envelope import FORMAT, Json, build, check_format, entries_of
from app.run.facts import (
    NAMED,
    PROBE,
    PROBE_SIZE,
    ROUTED,
    Command,
    Fact,
    Place,
    Retained,
    Routing,
    Score,
    Trained,
    Way,
    stage_digest,
)
from app.run.texts import Rows, predictions_name, read_answers
from app.tasks.builtin import CORPORA
from app.tasks.source import DataStamp, stamp
from data import Example, Form, Task, detokenize, tokenize
from gpt2 import GPT2
from plumbing.errors import BadFile, with_advice
from plumbing.files import read_json
from route import TO_SPHERE, Router, states_of, unpack, without_middle

BY_DIGEST = "the model with digest "
DETAILS = ("right_task", "router_alone", "adapters_alone", "left_out", "untaught", "majority")

# Cards and checkpoints.


@dataclass(frozen=True)
class OlderForm(Form):
    """That of a task whose contexts were cut between any two tokens, and not only between characters."""

    cut_middle: bool = False  # or else they lost their end
    whole_characters: bool = False

    def shorten(self, model: GPT2, context: list[int], room: int) -> list[int]:
        return without_middle(context, room) if self.cut_middle else context[:room]


def backbone_of(name: str) -> Json:
    """From the name alone, which was made from the digest."""
    digest = {known: digest for digest, known in BACKBONES.items()}.get(name, name.removeprefix(BY_DIGEST))
    return {"backbone": BACKBONES.get(digest, name), "backbone_sha256": digest}


def without_rows(settings: Json) -> Json:
    """--rows was a setting of the training."""
    return {key: value for key, value in settings.items() if key != "rows"}


def read_card(stored: Json, in_one_file: bool = False) -> Card:
    """Of any format. A task that was begun in an older one keeps its way to cut, also in a file of today's."""
    settings = stored["settings"]
    lacking = {"question_first": settings["question_first"], "gen_first": settings.get("one_pass", False)}
    lacking |= {"reading": 0 if stored.get("held_out") is None else 1, "shares_weights": in_one_file}
    backbone = BACKBONES.get(short(stored["backbone_sha256"]), stored["backbone"])
    card = Card.read(lacking | stored | {"settings": without_rows(settings), "backbone": backbone})
    return card if stored.get("whole_characters") else replace(card, form=build(OlderForm, stored | vars(card.form)))


def todays_checkpoint(task: str, stored: Json) -> Json:
    """It had no card. Its inputs were the digests of its stage's data, and then those of the earlier weights.

    One of LAMOL's is outdated if its steps were fixed, since its replay took the place of new examples.
    """
    if stored["format"] == FORMAT:
        return stored
    inputs = stored["trained_on"] if isinstance(stored["trained_on"], list) else [stored["trained_on"]]
    digests = [each if isinstance(each, str) else each["sha256"] for each in inputs]
    settings = dict(stored["settings"])
    stage, earlier = settings.pop("tasks", [task]), settings.pop("earlier tasks", [])
    unknown: Json = {"question": None, "answer_limit": 0, "labels": None, "metrics": [], "needs_question": False}
    card = stored | unknown | backbone_of(stored["backbone"]) | {"task": task, "settings": settings}
    card["trained_on"] = {"origin": "", "examples": 0, "sha256": digests[0]}
    pairs = [[name, digest] for name, digest in zip([*stage, *earlier], digests, strict=False)]
    begun = {"card": card, "data": pairs[: len(stage)], "after": pairs[len(stage) :]}
    is_outdated = bool(settings.get("steps") and settings.get("gamma") and len(digests) > len(stage))
    return {"fit": 1, "curve": [], "redo": True, "is_outdated": is_outdated} | stored | begun


def cut_as(begun: Form, form: Form) -> Form:
    """A stopped task goes on cutting its contexts as it began."""
    return build(OlderForm, vars(begun) | vars(form)) if isinstance(begun, OlderForm) else form


def to_teach(model: GPT2, task: Task, form: Form) -> Task:
    """One that began by cutting their end off is given what that leaves, since lifelong() makes a form of today's."""
    if not isinstance(form, OlderForm) or form.cut_middle:
        return task
    pairs = [(example, form.encode(model, example)) for example in task.examples]
    cut = [replace(e, context=detokenize(model, tokens.context)) if tokens.is_cut else e for e, tokens in pairs]
    return replace(task, examples=cut)


def unused_by(begun: Settings, method: Method) -> tuple[str, ...]:
    """Before that was listed, the examples called form_of(), which got no question_twice."""
    return ("question_twice",) * ("form_for" in method.names_used) if begun.unused is None else begun.unused


# The router's statistics.


def can_vote(statistics: Mapping[str, Tensor], is_named: bool) -> bool:
    """An older task keeps its answers where it is named, and the oldest have no means for their labels."""
    return ("length" if is_named else "labels") in statistics


def router_of(model: GPT2, by_task: Mapping[str, Mapping[str, Tensor]], context_only: bool = False) -> Router:
    return (Router if all("length" in stored for stored in by_task.values()) else OlderRouter)(
        model, by_task, context_only
    )


class OlderRouter(Router):
    """A length of 0 stands for the first 64 tokens."""

    def __init__(self, model: GPT2, by_task: Mapping[str, Mapping[str, Tensor]], context_only: bool = False) -> None:
        C = model.config.n_embd
        self.is_whole = all("labels" in stored for stored in by_task.values())
        self.used = slice(None) if self.is_whole else slice(C, 2 * C)  # the features that every task has
        super().__init__(model, {task: self.as_today(stored) for task, stored in by_task.items()}, context_only)

    def as_today(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        found = {"labels": torch.tensor([-1.0]), "length": torch.tensor(0.0), **stored}
        for key, tensor in stored.items():
            view, _, part = key.rpartition(".")
            if part == "mean":
                found[f"{view}.means"], covariance = tensor[None], stored[f"{view}.covariance"]
            elif part == "means" and not self.is_whole:
                found[key], covariance = tensor[:, self.used], unpack(stored, view)[1][self.used, self.used]
            else:
                continue
            found[f"{view}.triangle"] = covariance[torch.ones_like(covariance, dtype=torch.bool).tril()]
        return found

    def space(self, view: str, shrinkage: float = TO_SPHERE) -> tuple[Tensor, Tensor]:
        return super().space(view, shrinkage if self.is_whole else 0.1)

    def features_of(self, texts: Sequence[str]) -> Tensor:
        if not self.length and (new := [text for text in texts if (text, 0) not in self.features]):
            states = states_of(self.model, [tokenize(self.model, text)[:64] for text in new])
            self.features.update(zip(((text, 0) for text in new), states, strict=True))
        return super().features_of(texts)[:, self.used]

    def measure(self, examples: Sequence[Example], compare: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """A label is compared with as much of a text as its own mean was made from."""
        lengths = torch.tensor([int(self.by_task[task]["length"]) for task, _ in self.labels])
        found = torch.empty(len(examples), len(self.labels), dtype=torch.double)
        for length in lengths.unique().tolist():
            self.length = length
            found = torch.where(lengths == length, super().measure(examples, compare), found)
        return found


# Results, and saved comparisons.


def todays_results(stored: Json) -> Json:
    if stored["format"] == FORMAT:
        return stored

    def with_rows(history: Json) -> Json:
        def scoring(of_stage: Json) -> Json:
            return {
                task: how | {"rows": stored["settings"][task].get("rows")} for task, how in of_stage["scoring"].items()
            }

        stages = [stage | {"scoring": scoring(stage)} for stage in history["stages"]]
        return history | {"scoring": scoring(history), "stages": stages}

    routed = {"routed": with_rows(stored["routed"])} if "routed" in stored else {}
    settings = {task: without_rows(settings) for task, settings in stored["settings"].items()}
    given_away = [task for task in settings if task in CORPORA and len(settings) > 1]  # it had no word of users' tasks
    lacking = backbone_of(stored["backbone"]) | {"settings": settings, "given_away": given_away}
    return with_rows(stored) | routed | lacking


def is_same_design(one: Json, other: Json, task: str) -> bool:
    """Some results have numbers that their code computed, and no digest of it. A processor moves them very little."""
    pairs = zip(*(stored.get("design", {}).get(task, ()) for stored in (one, other)), strict=False)
    return all(math.isclose(a, b, rel_tol=0.003, abs_tol=0.003) for a, b in pairs)


@dataclass(frozen=True)
class OlderRow:
    """An item of a saved comparison that does not say which model, steps or seed it had, so it is never pooled."""

    name: str
    rows: dict[str, int]  # by task, how many were scored
    stages: list[dict[str, float]]  # with no task named
    named: dict[str, float]
    parameters: int


def older_row(path: Path, number: int, item: Any) -> OlderRow:
    try:
        how, rows = item["scored on"], {task: int(n) for task, n in item["rows"].items()}
        marks = [f"saved in {path.name}", "sample" if how["sample"] else f"draw {how['draw']}"]
        marks += [how["split"]] * (how["split"] != "test")
        stages = [{task: float(stage[task]) for task in list(rows)[:n]} for n, stage in enumerate(item["stages"], 1)]
        named = {task: float(item["named"][task]) for task in rows}
        if not rows or len(stages) != len(rows):
            raise ValueError
        return OlderRow(f"{item['method']} ({', '.join(marks)})", rows, stages, named, int(item["parameters"]))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise BadFile(f"{path}, item {number}: this is not what a comparison has saved") from None


# A folder's facts.


def older_file(path: Path) -> Json:
    """Empty if there is none, or one of today's."""
    if not path.exists():
        return {}
    check_format(path, stored := read_json(path))
    return stored if stored["format"] < FORMAT else {}


def history(folder: Path, cards: Mapping[str, Card]) -> tuple[list[Fact], list[Rows]]:
    """Of a folder that has no facts.jsonl, with the rows of each Kept among them."""
    with with_advice("Move it away and it will be made anew: the weights do not depend on it."):
        manifest, stored = older_file(folder / "run.json"), older_file(folder / "results.json")
        with entries_of(folder / "results.json"):
            past = Past(folder, cards, todays_results(stored) if stored else {"tasks": []})
            measured = list(past.facts())
        with entries_of(folder / "run.json"):
            return [*course(folder, manifest, past), *measured], past.rows


class Past:
    """What a results.json says of the weights that are still there."""

    def __init__(self, folder: Path, cards: Mapping[str, Card], stored: Json) -> None:
        self.folder = folder
        self.stored = stored
        same = [task for task in stored["tasks"] if task in cards and cards[task].sha256 == stored["sha256"][task]]
        self.cards = {task: cards[task] for task in same}
        self.others = {task: card for task, card in cards.items() if task not in same}
        self.weights = [stored["sha256"][task] for task in stored["tasks"]]
        self.rows: list[Rows] = []

    def stage(self, after: str) -> str:
        return stage_digest(self.weights[: self.stored["tasks"].index(after) + 1])

    def trained(self, task: str) -> Trained:
        if task not in self.cards:
            return Trained(task, self.others[task].sha256)
        times = {key: seconds for key, seconds in self.stored["times"][task].items() if key != "score_seconds"}
        more = {"design": design} if (design := self.stored.get("design", {}).get(task)) else {}
        return Trained(task, self.cards[task].sha256, times, self.stored.get("hardware", {}).get(task), more)

    def score(self, task: str, after: str, asking: str, scores: Json) -> Score:
        how, stage, card = scores["scoring"][task], self.stage(after), self.cards[task]
        weights = stage if asking == ROUTED or card.shares_weights else card.sha256
        way, code = Way(how["split"], how["top_k"], how["rows"], asking), how.get("code", card.trained_by)
        return Score(task, weights, way, code=code, stage=stage, percents=dict(scores["scores"][task]), is_shown=True)

    def scores(self, asking: str, history: Json) -> Iterator[Score]:
        """Those of each stage, and then the last ones, of which more is known."""
        for stage in history["stages"]:
            for task in filter(self.cards.get, stage["scores"]):
                how, now = stage["scoring"][task], history["scoring"].get(task, {})
                if how.get("status") != "carried over":
                    data = DataStamp("", 0, how.get("sha256", now.get("sha256", "")))
                    yield replace(self.score(task, stage["after"], asking, stage), data=data)
        for task in filter(self.cards.get, history["scores"]):
            how, score = history["scoring"][task], self.score(task, self.stored["tasks"][-1], asking, history)
            measured = [s["after"] for s in history["stages"] if s["scoring"].get(task, {}).get("status") == "measured"]
            answers = read_answers(self.folder / "predictions" / (file := predictions_name(task, score.way)))
            yield replace(
                score,
                data=build(DataStamp, how),
                stage=self.stage(measured[-1]) if measured and how.get("status") != "measured" else score.stage,
                intervals={metric: history["intervals"][task][metric] for metric in score.percents},
                details={key: how[key] for key in DETAILS if key in how},
                seconds=self.stored["times"][task].get("score_seconds"),
                file=file,
                answers=answers.digest if answers.examples else "",
                replaces=task in self.stored.get("rescored_by", {}),
            )

    def kept(self, named: Score, routed: Score | None) -> Iterator[Fact]:
        """The rows that were scored, and the probe's answers."""
        task, card = named.task, self.cards[named.task]
        examples = list(read_answers(self.folder / "predictions" / named.file).examples)
        if stamp(named.data.origin, examples) == named.data:
            unnamed = read_answers(self.folder / "predictions" / routed.file).examples if routed else []
            untaught = list(unnamed[len(unnamed) - int(routed.details.get("untaught", 0)) :]) if routed else []
            rows = Rows(examples, named.data.origin, untaught, int(named.details.get("left_out", 0)), named.way.rows)
            self.rows.append(rows)
            yield rows.as_kept(task, card.sha256, named.way.split)
        way = Way(named.way.split, 1, PROBE_SIZE, PROBE)
        if (probe := read_answers(self.folder / "predictions" / (file := predictions_name(task, way)))).examples:
            data = stamp(named.data.origin, probe.examples)
            yield Score(task, named.weights, way, data, named.code, file=file, answers=probe.digest, is_shown=True)

    def facts(self) -> Iterator[Fact]:
        if not self.cards:
            return
        stored = self.stored
        named = list(self.scores(NAMED, stored))
        routed = list(self.scores(ROUTED, stored["routed"])) if "routed" in stored else []
        yield from (*named, *routed)
        last_routed = {score.task: score for score in routed if score.file}
        for score in named:
            yield from self.kept(score, last_routed.get(score.task)) if score.file else ()
        yield from (Retained("", self.stage(stage["after"]), stage.get("retained", {})) for stage in stored["stages"])
        yield Routing("", "", stored["sha256"], stored.get("alike", {}), stored.get("routed_home", {}))


def course(folder: Path, manifest: Json, past: Past) -> Iterator[Fact]:
    """From run.json: where the data is, and in the order of the stream, which tasks a stopped command had trained."""

    def found(path: str) -> str:
        """These runs were promised to find their files after a move of the whole project."""
        with suppress(ValueError):  # on Windows, from one drive to another
            beside = os.path.abspath(folder / os.path.relpath(path, manifest.get("folder", folder)))
            return beside if not os.path.exists(path) and os.path.exists(beside) else path
        return path

    def place(task: str, weights: str, entry: Any) -> Place:
        if isinstance(entry, str):
            return Place(task, weights, folder=found(entry))
        files = {"train": entry["files"]["train"]} | entry["files"]
        part = tuple(entry["part"]) if "part" in entry else None
        return Place(task, weights, {split: found(path) for split, path in files.items()}, dict(entry["columns"]), part)

    cards, data, pending = past.cards | past.others, manifest.get("data", {}), manifest.get("pending", {})
    just_stored = {task for task, card in cards.items() if manifest.get("storing", {}).get(task) == card.sha256}
    by_command = {*manifest.get("trained", ()), *just_stored}

    def finished(tasks: Iterable[str]) -> Iterator[Fact]:
        for task in tasks:
            yield past.trained(task)
            if entry := (task in just_stored and pending.get(task)) or data.get(task):
                yield place(task, cards[task].sha256, entry)

    yield from finished(task for task in cards if task not in by_command)
    if manifest or past.cards:
        yield Command("", "", manifest.get("command", ""), past.stored.get("called"))
    yield from finished(task for task in cards if task in by_command)
    yield from (
        place(task, "", entry) for task, entry in (data | pending).items() if task in pending or task not in cards
    )
    yield from (Trained(task, "", {"replay_seconds": s}) for task, s in manifest.get("replay_seconds", {}).items())
