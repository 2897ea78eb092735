"""Telling a file's format by its content, whatever it is called (docs/own-tasks.md)."""

import csv
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from app.tasks.json_rows import json_records
from app.tasks.records import MAX_FIELD_CHARACTERS, Record, RolesIn
from app.tasks.tables import headed_records, numbered_records
from plumbing.console import say
from plumbing.errors import BadFile
from plumbing.files import read_text

READING = threading.Lock()  # csv has one limit for the whole process
MEGABYTE = 10**6
MAX_FILE_BYTES = 500 * MEGABYTE
# Even under a comment or a code fence, which JSON forbids, so that the error names that cause.
LOOKS_LIKE_JSON = re.compile(r"""(\s*(//|#|```).*\n){0,50}\s*(\{\s*["'}]|\[\s*[\[\]{"])""")
BACKSLASH = 'The file has a backslash before a quote, which CSV does not know: write "" for each \\"'


@contextmanager
def our_field_limit() -> Iterator[None]:
    with READING:
        hosts_limit = csv.field_size_limit(MAX_FIELD_CHARACTERS)
        try:
            yield
        finally:
            csv.field_size_limit(hosts_limit)


@our_field_limit()
def read_records(path: Path, roles_in: RolesIn, numbered: int, or_lines: bool, notes: list[str]) -> list[Record]:
    """With `numbered` columns there need be no header. With `or_lines`, a file that is no table has a text a line."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise BadFile(f"{path} is larger than {MAX_FILE_BYTES // MEGABYTE} MB. Use a part of it")
    if path.stat().st_size > MEGABYTE:
        say(f"Reading {path.name}, {path.stat().st_size / MEGABYTE:,.0f} MB")
    try:
        text = read_text(path)
    except BadFile as error:
        raise BadFile(f"{error}. Save it as CSV or JSON, in UTF-8") from None
    lines = [line + "\n" for line in text.rstrip("\n").split("\n")]
    is_json = LOOKS_LIKE_JSON.match(text)
    try:
        if not text.strip():
            raise BadFile("line 1: the file is empty. Name one that has examples")
        if is_json:
            return list(json_records(text, roles_in, notes))
        if numbered:
            return numbered_records(lines, roles_in, numbered, notes)
        return headed_records(lines, roles_in, or_lines, notes)
    except BadFile as error:
        raise type(error)(f"{path}, {error}" + f". {BACKSLASH}" * ('\\"' in text and not is_json)) from None
