"""Finding and reading a training command's data, so that a fault shows before the model is even loaded."""

from dataclasses import dataclass, replace

from app.commands.options import TrainOptions
from app.store.checkpoint import checkpoint_path, stopped_training
from app.store.places import OwnPlace
from app.store.record import OwnOptions, TaskRecord, Training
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

    source: Source
    stopped: Training | None  # the training that this command would resume
    place: OwnPlace | None = None  # these two are for a user's task
    own: OwnOptions | None = None


def check_name(run: Run, task: str) -> None:
    for other in [*run.weights.tasks(), *(path.stem for path in run.folder.glob("checkpoints/*.safetensors"))]:
        if other != task and same_name(other, task):
            raise UserError(f"{run.folder} has a task {other}, so none can be called {task}. Use NAME=FILE.")


def part_of(task: str, options: TrainOptions) -> tuple[int, int] | None:
    return (int(task.rpartition("-")[2]), options.parts) if options.parts else None


def follow_finished(run: Run, task: str, options: TrainOptions) -> None:
    """Tell the run where a finished task has its files now, unless they are another task's."""
    before, files = run.places.own.get(task), options.files.get(task)
    if not (files := files or (before.files if before else None)):
        return
    if before and (kept := [split for split in before.files if split not in files]):
        say(f"{task}: still using {' and '.join(before.files[split] for split in kept)}, as when it was trained")
        files = before.files | files
    # It ignores --columns, which may be meant for another task.
    place = replace(before, files=files) if before else OwnPlace(files, options.columns)
    place = replace(place, part=part_of(task, options) or place.part)
    if place == before:
        return
    record, is_recut = run.weights.record(task), before and before.part != place.part
    source, has_moved = run.own_task(place, record), not before or files["train"] != before.files["train"]
    if is_recut or (has_moved and source.fingerprint != record.fingerprint):
        data = files["train"] + " in these parts" * bool(place.part)
        raise UserError(
            f"{run.folder} has learnt a task {task} from other data than {data}. "
            f"Give the new one another name with NAME=FILE, or to replace the old, {run.weights.how_to_retrain(task)}."
        )
    source.check(task, "train", options.split)  # it will be scored on a file that has not been looked at
    run.places.own[task] = place


def former_record(run: Run, task: str) -> TaskRecord | None:
    try:
        return run.weights.record(task) if task in run.weights.tasks() else None
    except UserError:  # a damaged file, which is about to be replaced
        return None


def own_data(run: Run, task: str, options: TrainOptions, stopped: Training | None) -> Data:
    """Whatever this command leaves open stays as it was for that task."""
    record, places = former_record(run, task), run.places
    is_under_way = checkpoint_path(run.folder, task).exists() or not record
    before = (places.pending.get(task) if is_under_way else None) or places.own.get(task)
    if task in options.files:
        columns = options.columns or (before.columns if before and before.files == options.files[task] else {})
        place = OwnPlace(options.files[task], columns, part_of(task, options))
    elif before:
        place = OwnPlace(before.files, options.columns or before.columns, part_of(task, options) or before.part)
    else:
        raise UserError(
            f"{task!r} is no file, no task whose files {run.folder} knows, and none of {', '.join(CORPORA)}. "
            "Check the spelling, or use NAME=FILE."
        )
    earlier = stopped or record
    own = earlier.settings.own.updated(options.own) if earlier and earlier.settings.own else options.own
    files = OwnFiles(place.files, place.columns, own.labels, wants_dev=options.split == "dev")
    continued = record if options.start_from == task else None
    if stopped:
        files = replace(files, held_out=stopped.held_out, is_older=stopped.held_out is None)
    elif continued:  # without digests of what its weights have seen, only their old split is safe
        files = replace(files, is_older=continued.taught is None)
    source = OwnTask(run.read_once(files), own.metric, place.part, taught=(continued.taught or ()) if continued else ())
    return Data(source, stopped, place, own)


def check_parts(run: Run, data: dict[str, Data]) -> None:
    """Parts that were cut in another way would share labels with the new ones, and still count in the mean."""
    new: dict[str, set[str]] = {}  # by the name that the parts share
    for task, each in data.items():
        if each.place and each.place.part:
            new.setdefault(task.rpartition("-")[0], set()).update(each.source.grading(task).labels)
    for task, place in run.places.own.items():
        is_sibling = place.part and task not in data and task.rpartition("-")[0] in new
        record = former_record(run, task) if is_sibling else None
        if record and (shared := sorted(new[task.rpartition("-")[0]].intersection(record.form.labels))):
            cure = "" if run.is_baseline else f", or delete {run.weights.path(task)}, or redo all the parts"
            raise UserError(
                f"{task} has learnt {listed(shared)}, which another part would now have too. "
                f"Give --out another folder{cure}."
            )


def find_data(run: Run, options: TrainOptions) -> dict[str, Data]:
    """For each task that has to be trained."""
    new, data = run.weights.unfinished(options.tasks, options.redo), {}
    for task in options.tasks:
        if task not in CORPORA:
            check_name(run, task)
        if task in new:
            starts_again = task in options.redo and run.places.command != options.digest
            stopped = None if starts_again else stopped_training(run.folder, task, task in options.redo)
            if task in CORPORA:
                data[task] = Data(run.source(task, options.sample), stopped)
            else:
                data[task] = own_data(run, task, options, stopped)
            data[task].source.check(task, "train", options.split)
        elif task not in CORPORA:
            follow_finished(run, task, options)
    check_parts(run, data)
    return data
