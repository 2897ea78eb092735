"""Messages and progress, on standard error."""

import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

from torch import Tensor


def printable(text: str) -> str:
    """A control character in a user's text would act on the terminal."""
    return re.sub(r"[\0-\10\13-\37\177-\237]", lambda found: ascii(found[0])[1:-1], text)


def say(message: str, start: str = "", end: str = "\n") -> None:
    with suppress(OSError):  # a terminal that has hung up must not keep a checkpoint from being saved
        print(start + printable(message), end=end, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def listed(texts: Iterable[str], most: int = 5, width: int = 40) -> str:
    """A few of a user's texts, for a message."""
    shown = [repr(text if len(text) <= width else text[: width - 3] + "...") for text in texts]
    return ", ".join(shown[:most]) + ", ..." * (len(shown) > most)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}"


class Progress:
    """A line on standard error: redrawn in place on a terminal, and written now and then in a log."""

    def __init__(self, label: str, total: int, unit: str, quiet: bool = False) -> None:
        self.label, self.total, self.unit = label, total, unit
        self.first: tuple[int, float] | None = None  # the first count and its time, since work may be resumed
        self.live = sys.stderr.isatty()
        self.started = self.shown = time.monotonic()
        self.work = 0.0
        self.quiet = quiet  # a quiet one says nothing about work that is soon over
        self.losses: list[Tensor] = []  # since the last line, which shows their mean. Only then is one read from a GPU

    def update(self, done: int, work: float = 1, loss: Tensor | None = None) -> None:
        self.work += work
        self.losses += [] if loss is None else [loss]
        now = time.monotonic()
        first_done, first_time = self.first = self.first or (done, now)
        closing = done == self.total and (self.shown > self.started or not self.quiet)
        if not closing and now - self.shown < (1 if self.live else 15):
            return
        elapsed = max(now - self.started, 1e-6)
        parts = [f"{self.label} {done}/{self.total or '?'}"]
        if self.losses:
            parts.append(f"loss {sum(self.losses) / len(self.losses):.3f}")
        parts.append(f"{self.work / elapsed:.0f} {self.unit}/s")
        if self.total and done > first_done:
            parts.append(f"{clock((now - first_time) / (done - first_done) * (self.total - done))} left")
        line = "  ".join(parts)
        end = "" if self.live and done != self.total else "\n"
        say(f"{line:<72}" if self.live else line, "\r" * self.live, end)
        self.shown = now
        self.losses = []
