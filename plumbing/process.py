"""The running process: its signals, its exit status and its heap."""

import ctypes
import errno
import io
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from plumbing.console import say
from plumbing.errors import UserError, is_out_of_memory

HANG_UP = getattr(signal, "SIGHUP", None)  # Windows has none


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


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


def has_lost_its_reader() -> bool:
    try:
        print(flush=True)
    except OSError:
        return True
    return False


@contextmanager
def explained() -> Iterator[None]:
    """Whatever the system refuses becomes a UserError. Our own faults keep their traceback."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        if error.errno == errno.EINVAL and not error.filename and has_lost_its_reader():  # as Windows puts it
            raise BrokenPipeError from None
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
