"""Taking on a training command: what it has left to do, and whether the data of its tasks is in order."""

from argparse import Namespace

from plumbing.corpora import CORPORA
from plumbing.files import text_digest
from plumbing.own_tasks import OwnSource
from plumbing.process import UserError
from plumbing.run import Run
from plumbing.task_names import same_name


def accept(run: Run, flags: Namespace) -> None:
    """Find and read the data, so that a fault shows before the model is even loaded."""
    if run.memory["command"] != (command := text_digest(repr(flags))):
        run.memory |= {"command": command, "trained": []}
    # What this very command trained before it was stopped is not redone once more.
    flags.redo = [task for task in flags.redo if task not in run.memory["trained"]]
    for task in filter(run.is_own, flags.tasks):
        accept_own(run, task, flags)
    for task in run.unfinished(flags.tasks, flags.redo):
        run.source(task, flags.sample).check(task, "train", flags.split)


def accept_own(run: Run, task: str, flags: Namespace) -> None:
    """Tell the run where a user's task has its files, unless they would take the place of another task's."""
    for other in [*run.learnt(), *(path.stem for path in run.folder.glob("checkpoints/*.safetensors"))]:
        if other != task and same_name(other, task):
            raise UserError(f"{run.folder} has a task {other}, so none can be called {task}. Use NAME=FILE.")
    finished, before = task in run.learnt() and task not in flags.redo, run.own.get(task)
    files, columns = flags.files.get(task), flags.columns
    if before and (finished or not (files or columns)):  # a finished task ignores --columns, which may be another's
        columns = before.columns
    if not (files := files or (before and before.files)):
        if finished:
            return
        raise UserError(
            f"{task!r} is no file, no task whose files {run.folder} knows, and none of {', '.join(CORPORA)}. "
            "Check the spelling, or use NAME=FILE."
        )
    source = OwnSource(files, columns, flags.labels, flags.metric)
    moved = finished and (not before or files["train"] != before.files["train"])
    if moved and source.fingerprint() != run.read_card(task).get("fingerprint"):
        raise UserError(
            f"{run.folder} has learnt a task {task} from other data than {files['train']}. "
            f"Give the new one another name with NAME=FILE, or to replace the old, {run.how_to_retrain(task)}."
        )
    run.own[task], run.memory["data"][task] = source, {"files": files, "columns": columns}
