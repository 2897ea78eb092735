"""The envelope of every stored file: the number of its format, and for tensors a checksum that shows damage."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import Tensor

from plumbing.errors import BadFile, UserError
from plumbing.files import text_digest
from plumbing.tensors import read_tensors, tensor_digest, write_tensors

FORMAT = 3  # older.py reads those before it
Json = dict[str, Any]  # as it stands in a file. It gets its type before it leaves app/run


def build(kind: Any, stored: Json) -> Any:
    """A dataclass. A field that a file lacks gets its default, which has to mean what the code did without it."""
    given = {field.name: stored[field.name] for field in fields(kind) if field.name in stored}
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in given.items()})


def without_none(stored: Json) -> Json:
    return {key: value for key, value in stored.items() if value is not None}


def check_format(path: Path, stored: Any) -> None:
    if not isinstance(stored, dict) or not isinstance(stored.get("format"), int):
        raise BadFile(f"{path} was not written by this program")
    if stored["format"] > FORMAT:
        raise UserError(f"{path} has format {stored['format']}, and this code reads {FORMAT}. Update the code.")


def check_method(place: Path, stored: str, wanted: str | None) -> None:
    if wanted and stored != wanted:
        raise UserError(f"{place} is from a run of the method {stored}. Name that method, or another folder.")


@contextmanager
def entries_of(place: Path | str) -> Iterator[None]:
    """Around giving types to the content of a JSON file. People edit those, so nothing in it is sure."""
    try:
        yield
    except KeyError as error:
        raise BadFile(f"{place} lacks an entry {error}") from None
    except (TypeError, ValueError, AttributeError, SyntaxError):
        raise BadFile(f"{place} has an entry of the wrong kind") from None


def checksum(digest_of_tensors: str, stored: Json) -> str:
    return text_digest(digest_of_tensors + json.dumps(stored | {"sha256": ""}, sort_keys=True))


def with_checksum(digest_of_tensors: str, stored: Json) -> Json:
    stored = stored | {"format": FORMAT}
    return stored | {"sha256": checksum(digest_of_tensors, stored)}


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], stored: Json, private: bool) -> None:
    """`stored` is what with_checksum() returned."""
    write_tensors(path, tensors, {kind: json.dumps(stored, sort_keys=True)}, private)


def load_tensors(path: Path, kind: str, verify: bool = True) -> tuple[dict[str, Tensor], Json]:
    """Unless it is to `verify` them, it reads no tensor."""
    tensors, header = read_tensors(path, mapped=not verify)
    try:
        stored = json.loads(header[kind])
    except (KeyError, TypeError, ValueError, RecursionError):
        raise BadFile(f"{path} is no {kind} of this program's") from None
    check_format(path, stored)
    if not verify:
        return {}, stored
    if stored.get("sha256") != checksum(tensor_digest(tensors), stored):
        raise BadFile(f"{path} has been damaged or altered: its checksum is wrong")
    return tensors, stored
