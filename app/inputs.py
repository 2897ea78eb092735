"""Finding and reading a training command's data, so that a fault shows before the model is even loaded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from app.flags import TaskRequest
from app.run.card import Card, OwnOptions
from app.run.checkpoint import checkpoint_path, stopped_card
from app.run.facts import Place
from app.run.folder import Run
from app.run.sources import Sources, whole_name
from app.tasks.builtin import CORPORA
from app.tasks.names import same_name
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from app.tasks.source import Source
from plumbing.console import listed, say
from plumbing.errors import UserError


@dataclass(frozen=True)
class Data:
    """The files that a command has named for a task."""

    request: TaskRequest
    source: Source
    place: Place
    stopped: Card | None = None  # of the training that this command would resume
    own: OwnOptions | None = None  # for a user's task


def check_name(run: Run, task: str) -> None:
    for other in [*run.weights.tasks(), *(path.stem for path in run.folder.glob("checkpoints/*.safetensors"))]:
        if other != task and same_name(other, task):
            raise UserError(f"{run.folder} has a task {other}, so none can be called {task}. Use NAME=FILE.")


def unfinished(run: Run, tasks: Sequence[str]) -> list[str]:
    """Those of a command's tasks that it has to train."""
    new = [task for task in tasks if task not in run.cards]
    way_out = "Give --out another folder."
    for task in filter(run.cards.get, run.redo):
        if run.shares_weights:
            raise UserError(f"{run.folder} has one model for all tasks, so it cannot redo {task}. {way_out}")
        if later := [other for other, card in run.cards.items() if task in card.builds_on]:
            raise UserError(f"{later[0]} builds on the weights of {task}, so that cannot be redone. {way_out}")
    if run.method.is_all_at_once and new and run.cards:
        raise UserError(f"{run.folder} has learnt its tasks all at once, so it cannot add {new[0]}. {way_out}")
    is_in_order = run.method.is_all_at_once or [task for task in [*run.cards, *new] if task in tasks] == list(tasks)
    if not is_in_order and (run.shares_weights or any(card.builds_on for card in run.cards.values())):
        raise UserError(
            f"{run.folder} has learnt {', '.join(run.cards)}, in that order, and order matters to this method. "
            "Name those first and in that order, or give --out another folder."
        )
    return [task for task in tasks if task in new or task in run.redo]


def built_in_data(sources: Sources, request: TaskRequest, sample: bool, may_download: bool = True) -> Data:
    source = sources.built_in(request.name, sample, may_download)
    return Data(request, source, Place(request.name, folder=None if sample else str(source.folder)))


def own_data(sources: Sources, request: TaskRequest, stopped: Card | None, to_train: Collection[str]) -> Data:
    """Whatever this command leaves open stays as it was for that task."""
    run, task = sources.run, request.name
    card = run.cards.get(task)
    before = run.place(task, is_under_way=checkpoint_path(run.folder, task).exists())
    if request.files:
        columns = request.columns or (before.columns if before and before.files == request.files else {})
        place = Place(task, "", request.files, columns, request.part)
    elif before:
        place = Place(task, "", before.files, request.columns or before.columns, request.part or before.part)
        say(f"{task}: reading {' and '.join(place.files.values())}, as it was last read")
    else:
        raise UserError(
            f"{task!r} is no file, no task whose files {run.folder} knows, and none of {', '.join(CORPORA)}. "
            "Check the spelling, or use NAME=FILE."
        )
    earlier = stopped or card
    own = earlier.settings.own.updated(request.own) if earlier and earlier.settings.own else request.own
    files = OwnFiles(place.files, place.columns, own.labels, wants_dev=request.split == "dev")
    if stopped:
        files = replace(files, held_out=stopped.held_out, reading=stopped.reading)
    elif card and request.start_from == task and card.taught is None:
        files = replace(files, reading=0)  # without digests of what its weights have seen, only their old split is safe
    other_parts = sources.other_parts(task, place, leaving=to_train)
    source = OwnTask(sources.read_once(files), own.metric, place.part, other_parts=other_parts)
    return Data(request, source, place, stopped, own)


def check_parts(run: Run, data: Sequence[Data]) -> None:
    """Parts that were cut in another way would share labels with the new ones, and still count in the mean."""
    parts = {each.request.name: each.source.grading(each.request.name).labels for each in data if each.place.part}
    for task, card in run.cards.items():
        new = {label for part, labels in parts.items() if whole_name(part) == whole_name(task) for label in labels}
        if run.part_of(task) and task not in parts and (shared := sorted(new.intersection(card.form.labels))):
            cure = "" if run.shares_weights else f", or delete {run.weights.path(task)}, or redo all the parts"
            raise UserError(
                f"{task} has learnt {listed(shared)}, which another part would now have too. "
                f"Give --out another folder{cure}."
            )


def data_to_train_on(sources: Sources, requests: Sequence[TaskRequest], sample: bool, is_repeated: bool) -> list[Data]:
    """The command `is_repeated` if it is the one that was last stopped."""
    run = sources.run
    new = [request.name for request in requests]
    data = []
    for request in requests:
        task = request.name
        check_name(run, task)
        starts_again = request.is_redo and not is_repeated
        stopped = None if starts_again else stopped_card(run.folder, task, request.is_redo)
        if task in CORPORA:
            data.append(replace(built_in_data(sources, request, sample), stopped=stopped))
        else:
            data.append(own_data(sources, request, stopped, new))
        data[-1].source.check(task, "train", request.split)
    check_parts(run, data)
    return data


def data_of_finished(sources: Sources, request: TaskRequest, sample: bool) -> Data | None:
    """None, unless the command names it. The name of a task is no place for another one's data."""
    run, task = sources.run, request.name
    if task in CORPORA:
        return built_in_data(sources, request, sample, may_download=False)
    if not request.files:
        return None
    before = run.place(task) or Place(columns=request.columns)  # --columns may be meant for another task
    if kept := [path for split, path in before.files.items() if split not in request.files]:
        say(f"{task}: still using {' and '.join(kept)}, as when it was trained")
    place = Place(
        task, run.cards[task].sha256, before.files | request.files, before.columns, request.part or before.part
    )
    source = sources.own(task, place)
    is_recut = before.files and before.part != place.part
    if is_recut or (place.files["train"] != before.files.get("train") and not sources.is_as_taught(task, source)):
        data = place.files["train"] + " in these parts" * bool(place.part)
        raise UserError(
            f"{run.folder} has learnt a task {task} from other data than {data}. "
            f"Give the new one another name with NAME=FILE, or to replace the old, {run.weights.how_to_retrain(task)}."
        )
    if place.files != before.files:
        source.check(task, "train", request.split)  # it will be scored on a file that has not been looked at
    return Data(request, source, place)
