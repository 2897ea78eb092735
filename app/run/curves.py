"""A task's learning curve: `curves/TASK.csv`, with a row for each step."""

import csv
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from plumbing.console import say, warn
from plumbing.errors import UserError
from plumbing.files import atomic, read_text

COLUMNS = ("step", "lr", "loss", "dev_loss")
Row = tuple[int, float, Tensor | float, float | None]
N_DEV_LOSSES = 4


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


@dataclass
class Curve:
    path: Path
    dev_loss: Callable[[], float] | None = None
    rows: list[Row] = field(default_factory=list)

    def add(self, step: int, n_steps: int, lr: float, loss: Tensor) -> None:
        is_due = step * N_DEV_LOSSES // n_steps > (step - 1) * N_DEV_LOSSES // n_steps
        self.rows.append((step, lr, loss, self.dev_loss() if self.dev_loss and is_due else None))

    def numbers(self) -> list[Row]:
        self.rows = [(step, lr, float(loss), dev) for step, lr, loss, dev in self.rows]  # only now read from a GPU
        return self.rows

    def save(self) -> None:
        lines = [",".join("" if number is None else f"{number:.8g}" for number in row) for row in self.numbers()]
        text = "\n".join([",".join(COLUMNS), *lines, ""])
        spare = spare_path(self.path)
        try:
            write_text(self.path, text)
            with suppress(OSError):  # that one may be open by now
                spare.unlink()
        except UserError as error:  # a curve is there to be watched, and that must not end the training
            warn(str(error))
            with suppress(UserError):
                write_text(spare, text)
                say(f"Meanwhile, the curve goes to {spare}")


def curve_path(run_folder: Path, task: str) -> Path:
    return run_folder / "curves" / f"{task}.csv"


def spare_path(path: Path) -> Path:
    return path.with_stem(f"{path.stem}+latest")


def read_curve(path: Path) -> dict[str, dict[int, float]]:
    """Column -> step -> value."""
    path = max(filter(Path.exists, [path, spare_path(path)]), key=lambda each: each.stat().st_mtime_ns)
    rows = list(csv.DictReader(read_text(path).splitlines()))
    try:
        return {name: {int(row["step"]): float(row[name]) for row in rows if row[name]} for name in COLUMNS[1:]}
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} does not hold numbers under {','.join(COLUMNS)}. Restore it, or delete it.") from None
