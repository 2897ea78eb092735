"""The commands, from Python. Whatever a user can put right raises UserError.

learn("runs/mine", "sst", "tickets.csv", epochs=2)
run = load_run("runs/mine")
answer(run, ["My card has not come."])   # [Reply(prediction="card_arrival", task="tickets", distance=21.4)]
"""

from pathlib import Path

from ask import answer, load_run
from commands.ask import LoadedRun
from commands.train import learn_tasks
from plumbing.flags import as_words, train_flags
from plumbing.inputs import Reply
from plumbing.process import UserError

__all__ = ["LoadedRun", "Reply", "UserError", "answer", "learn", "load_run"]


def learn(folder: str | Path, *tasks: str | Path, **flags: object) -> dict[str, dict[str, float]]:
    """`python train.py --out FOLDER --tasks TASKS`, with `batch_size=8` for `--batch-size 8`. Returns the scores."""
    return learn_tasks(train_flags(as_words(out=folder, tasks=tasks, **flags))).results["scores"]
