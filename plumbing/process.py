"""The running process: its errors, messages and signals."""

import ctypes
import io
import os
import platform
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none


class UserError(Exception):
    """Something that the user can put right. The message says what, where and how."""


class BadArgument(UserError, TypeError):
    """A call from Python that cannot be meant."""


class NoRoom(UserError):
    """A question that is too long for the model."""


class Diverged(UserError):
    """A loss that is not finite."""


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def say(message: str, end: str = "\n") -> None:
    with suppress(OSError):  # a terminal that has hung up must not keep a checkpoint from being saved
        print(message, end=end, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def listed(texts: Iterable[str], most: int = 5, width: int = 40) -> str:
    """A few of a user's texts, for a message."""
    shown = [repr(text if len(text) <= width else text[: width - 3] + "...") for text in texts]
    return ", ".join(shown[:most]) + ", ..." * (len(shown) > most)


@contextmanager
def on_stop_signal(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> Iterator[None]:
    signals = [signal.SIGINT, signal.SIGTERM]
    if HANG_UP and signal.getsignal(HANG_UP) != signal.SIG_IGN:  # as it is under nohup
        signals.append(HANG_UP)
    signals = signals if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, old_handler in before.items():
            signal.signal(number, old_handler)


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Hold back Ctrl-C, SIGTERM or SIGHUP until the block ends, and note it in the list. A second acts at once."""
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if received and number != HANG_UP:  # which both the terminal and the shell may send
            raise Stopped(number)
        received.append(number)

    with on_stop_signal(note):
        yield received
    if received:
        raise Stopped(received[0])


def is_out_of_memory(error: Exception) -> bool:
    """torch raises a RuntimeError, whose words differ by device and system."""
    words = "out of memory|not enough memory|can't allocate memory|bad_alloc"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(re.search(words, str(error))))


@contextmanager
def explained() -> Iterator[None]:
    """Whatever the system refuses becomes a UserError. Our own faults keep their traceback."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"{error}. Check the path, its permissions and the free space, then try again.") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "There is too little memory. Close other programs, and the same command carries on. "
            "Or use another --device, or a smaller --batch-size or --model."
        ) from error


@contextmanager
def command() -> Iterator[None]:
    """Wraps a script's main(), so that it ends with a message and an exit status, not a traceback."""

    def stop(number: int, frame: FrameType | None) -> None:
        raise Stopped(number)

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    keep_freed_memory()
    try:
        with on_stop_signal(stop), explained():
            yield
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does, which is no fault
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        sys.exit(141)
    except UserError as error:
        say(f"error: {error}")
        sys.exit(2)
    except Stopped as stopped:
        say("\nStopped. The same command carries on from here.")
        sys.exit(128 + stopped.signal_number)


def keep_freed_memory() -> None:
    """By default glibc hands large tensors back to the system, and each step pays to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mapped_blocks = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(most_mapped_blocks, 0)


def release_freed_memory() -> None:
    """What training or scoring has freed is in pieces that the other cannot use, and would come on top of its own."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cache_home() -> Path:
    """The project's folder in the user's cache directory."""
    if os.environ.get("XDG_CACHE_HOME"):
        base = Path(os.environ["XDG_CACHE_HOME"])
    else:
        base = Path.home() / {"win32": "AppData/Local", "darwin": "Library/Caches"}.get(sys.platform, ".cache")
    return base / "lifelong-gpt"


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
        self.work, self.quiet = 0, quiet  # a quiet one says nothing about work that is soon over
        self.losses: list[Any] = []  # since the last line, which shows their mean. Only then is one read from a GPU

    def update(self, done: int, work: int = 1, loss: Any = None) -> None:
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
        say(f"\r{line:<72}" if self.live else line, end)
        self.shown, self.losses = now, []
