"""What a file of any format is read into: records, each with its place."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from plumbing.errors import BadFile

MAX_FIELD_CHARACTERS = 1_000_000
TOO_LONG = f"a field has more than {MAX_FIELD_CHARACTERS:,} characters. Shorten it, or close its quotes"
RolesIn = Callable[[list[str]], int]  # for how many roles a header names a column. 0 if the cells are no header


class NoAnswers(BadFile):
    """A file that lacks just the column which its answers would be in."""


class Record(NamedTuple):
    place: str  # such as "line 3"
    fields: dict[str, Any]  # by column. Columns without a name go by their number, from 1


def fold(name: str) -> str:
    """A column's name without what people do not see in it."""
    return name.replace("\ufeff", "").strip().casefold()


def counted(places: Sequence[str], what: str) -> list[str]:
    """A note on some rows, if there are any."""
    return [f"{len(places):,} {what} (first: {places[0]})"] if places else []
