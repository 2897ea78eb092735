"""Finding and reading a training command's data, so that a fault shows before the model is even loaded."""

from app.commands.options import TrainOptions
from app.store.run import Run
from app.tasks.builtin import CORPORA
from app.tasks.names import same_name
from app.tasks.own import OwnSource
from plumbing.console import say
from plumbing.errors import UserError


def check_data(run: Run, options: TrainOptions) -> None:
    for task in options.tasks:
        if task not in CORPORA:
            find_own_files(run, task, options)
    for task in run.weights.unfinished(options.tasks, options.redo):
        run.source(task, options.sample).check(task, "train", options.split)


def find_own_files(run: Run, task: str, options: TrainOptions) -> None:
    """Tell the run where a user's task has its files, unless they would take the place of another task's."""
    for other in [*run.weights.tasks(), *(path.stem for path in run.folder.glob("checkpoints/*.safetensors"))]:
        if other != task and same_name(other, task):
            raise UserError(f"{run.folder} has a task {other}, so none can be called {task}. Use NAME=FILE.")
    finished, before = task in run.weights.tasks() and task not in options.redo, run.places.own.get(task)
    files, columns = options.files.get(task), options.columns
    if before and (finished or not (files or columns)):  # a finished task ignores --columns, which may be another's
        columns = before.columns
    if not (files := files or (before.files if before else None)):
        if finished:
            return
        raise UserError(
            f"{task!r} is no file, no task whose files {run.folder} knows, and none of {', '.join(CORPORA)}. "
            "Check the spelling, or use NAME=FILE."
        )
    part = [int(task.rpartition("-")[2]), options.parts] if options.parts else None
    labels = options.own.labels
    if before and (finished or task not in options.files):
        part, labels = part or before.part, before.labels if finished else labels
    if finished and before and (kept := [split for split in before.files if split not in files]):
        # Held out of the training file instead, such a split would be rows that the task has been taught.
        say(f"{task}: still using {' and '.join(before.files[split] for split in kept)}, as when it was trained")
        files = before.files | files
    source = OwnSource(files, columns, labels, options.own.metric, part=part)
    moved = finished and (not before or (files["train"], part) != (before.files["train"], before.part))
    if moved and source.fingerprint() != run.weights.record(task).fingerprint:
        data = files["train"] + " in these parts" * bool(part)
        raise UserError(
            f"{run.folder} has learnt a task {task} from other data than {data}. "
            f"Give the new one another name with NAME=FILE, or to replace the old, {run.weights.how_to_retrain(task)}."
        )
    if finished and before and files != before.files:  # it will be scored on a file that has not been looked at
        source.check(task, "train", options.split)
    run.places.own[task] = source
