"""Finding and reading a training command's data, so that a fault shows before the model is even loaded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from app.commands.flags import TaskRequest
from app.store.checkpoint import checkpoint_path, stopped_training
from app.store.manifest import TaskFiles
from app.store.record import OwnOptions, Training
from app.store.run import Run
from app.tasks.builtin import CORPORA
from app.tasks.names import same_name
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from app.tasks.source import Source
from plumbing.console import listed, say
from plumbing.errors import UserError


@dataclass(frozen=True)
class Data:
    """What a task is about to be trained on."""

    request: TaskRequest
    source: Source
    stopped: Training | None  # the training that this command would resume
    place: TaskFiles | None = None  # these two are for a user's task
    own: OwnOptions | None = None


def check_name(run: Run, task: str) -> None:
    for other in [*run.weights.tasks(), *(path.stem for path in run.folder.glob("checkpoints/*.safetensors"))]:
        if other != task and same_name(other, task):
            raise UserError(f"{run.folder} has a task {other}, so none can be called {task}. Use NAME=FILE.")


def follow_finished(run: Run, request: TaskRequest) -> None:
    """Tell the run where a finished task has its files now, unless they are another task's."""
    task = request.name
    before = run.manifest.own.get(task)
    if not (files := request.files or (before.files if before else None)):
        return
    if before and (kept := [split for split in before.files if split not in files]):
        say(f"{task}: still using {' and '.join(before.files[split] for split in kept)}, as when it was trained")
        files = before.files | files
    # It ignores --columns, which may be meant for another task.
    place = replace(before, files=files) if before else TaskFiles(files, request.columns)
    place = replace(place, part=request.part or place.part)
    if place == before:
        return
    record = run.records[task]
    source = run.data.own_task(task, place)
    is_recut = before and before.part != place.part
    has_moved = not before or files["train"] != before.files["train"]
    if is_recut or (has_moved and source.fingerprint != record.fingerprint):
        data = files["train"] + " in these parts" * bool(place.part)
        raise UserError(
            f"{run.folder} has learnt a task {task} from other data than {data}. "
            f"Give the new one another name with NAME=FILE, or to replace the old, {run.weights.how_to_retrain(task)}."
        )
    source.check(task, "train", request.split)  # it will be scored on a file that has not been looked at
    run.manifest.own[task] = place


def own_data(run: Run, request: TaskRequest, stopped: Training | None, to_train: Collection[str]) -> Data:
    """Whatever this command leaves open stays as it was for that task."""
    task = request.name
    record = run.records.get(task)
    is_under_way = checkpoint_path(run.folder, task).exists() or not record
    before = (run.manifest.pending.get(task) if is_under_way else None) or run.manifest.own.get(task)
    if request.files:
        columns = request.columns or (before.columns if before and before.files == request.files else {})
        place = TaskFiles(request.files, columns, request.part)
    elif before:
        place = TaskFiles(before.files, request.columns or before.columns, request.part or before.part)
    else:
        raise UserError(
            f"{task!r} is no file, no task whose files {run.folder} knows, and none of {', '.join(CORPORA)}. "
            "Check the spelling, or use NAME=FILE."
        )
    earlier = stopped or record
    own = earlier.settings.own.updated(request.own) if earlier and earlier.settings.own else request.own
    files = OwnFiles(place.files, place.columns, own.labels, wants_dev=request.split == "dev")
    if stopped:
        files = replace(files, held_out=stopped.held_out, reading=stopped.reading)
    elif record and request.start_from == task and record.taught is None:
        files = replace(files, reading=0)  # without digests of what its weights have seen, only their old split is safe
    other_parts = run.data.other_parts(task, place, leaving=to_train)
    source = OwnTask(run.data.read_once(files), own.metric, place.part, other_parts=other_parts)
    return Data(request, source, stopped, place, own)


def check_parts(run: Run, data: dict[str, Data]) -> None:
    """Parts that were cut in another way would share labels with the new ones, and still count in the mean."""
    new: dict[str, set[str]] = {}  # by the name that the parts share
    for task, each in data.items():
        if each.place and each.place.part:
            new.setdefault(task.rpartition("-")[0], set()).update(each.source.grading(task).labels)
    for task, place in run.manifest.own.items():
        is_sibling = place.part and task not in data and task.rpartition("-")[0] in new
        record = run.records.get(task) if is_sibling else None
        if record and (shared := sorted(new[task.rpartition("-")[0]].intersection(record.form.labels))):
            cure = "" if run.shares_weights else f", or delete {run.weights.path(task)}, or redo all the parts"
            raise UserError(
                f"{task} has learnt {listed(shared)}, which another part would now have too. "
                f"Give --out another folder{cure}."
            )


def data_to_train_on(run: Run, requests: Sequence[TaskRequest], sample: bool, is_repeated: bool) -> dict[str, Data]:
    """For each task that has to be trained. The command `is_repeated` if it is the one that was last stopped."""
    new = run.weights.unfinished([each.name for each in requests], [each.name for each in requests if each.is_redo])
    data = {}
    for request in requests:
        task = request.name
        if task not in CORPORA:
            check_name(run, task)
        if task in new:
            starts_again = request.is_redo and not is_repeated
            stopped = None if starts_again else stopped_training(run.folder, task, request.is_redo)
            if task in CORPORA:
                data[task] = Data(request, run.data.source(task, sample), stopped)
            else:
                data[task] = own_data(run, request, stopped, new)
            data[task].source.check(task, "train", request.split)
        elif task not in CORPORA:
            follow_finished(run, request)
    check_parts(run, data)
    return data
