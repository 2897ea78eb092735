"""The errors that a user can put right."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something that the user can put right. The message says what, where and how."""


class BadArgument(UserError, TypeError):
    """A call from Python that cannot be meant."""


class NoRoom(UserError):
    """A question that is too long for the model."""


class Diverged(UserError):
    """A loss that is not finite."""


class CannotScore(UserError):
    """A task's data is not to be had, or its weights no longer fit the code."""


class BadFile(UserError):
    """A file that cannot be read. Whoever knows where it came from adds the advice."""


@contextmanager
def with_advice(advice: str, kind: type[UserError] = BadFile, becomes: type[UserError] = UserError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise becomes(f"{str(error).removesuffix('.')}. {advice}") from None


def is_out_of_memory(error: Exception) -> bool:
    """torch raises a RuntimeError, whose words differ by device and system."""
    words = "out of memory|not enough memory|can't allocate memory|bad_alloc"
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(re.search(words, str(error))))
