"""Writing files whole or not at all, and reading text and JSON."""

import errno
import hashlib
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from charset_normalizer import from_bytes

from plumbing.console import warn
from plumbing.errors import BadFile, UserError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
NOT_TEXT = "this is not text in UTF-8, UTF-16 or Windows-1252"
WRITING_ADVICE = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, and the same command carries on."),
    # Windows refuses to replace a file that is open.
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Close it elsewhere, or make its folder writable."),
}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder for `path`. The system's own error for a full disk would not name the file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.errno not in WRITING_ADVICE:
            raise
        raise UserError(f"Cannot write {path}: {error.strerror}. {WRITING_ADVICE[error.errno]}") from None


@contextmanager
def atomic(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk. If private, for its owner alone."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            is_replacing = path.exists() and not private
            mode = path.stat().st_mode & 0o777 if is_replacing else 0o600 if private else 0o666
            partial.unlink(missing_ok=True)  # one that a killed process has left would keep its own mode
            partial.touch(mode | 0o200)  # from the start, since a chmod would not shut out who has it open
            with partial.open("wb") as file:
                if is_replacing:
                    with suppress(OSError):  # it gives back what the umask took, and some mounts refuse it
                        partial.chmod(mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def first_line_not_utf8(raw: bytes) -> int:
    lines = enumerate(raw.splitlines(), start=1)
    return next((number for number, line in lines if line.decode(errors="ignore").encode() != line), 1)


def could_be_windows_1252(raw: bytes) -> bool:
    """Not if most of it is UTF-8, or if the library finds it chaotic. It takes samples, so it gets no ASCII line."""
    as_utf8 = Counter(char == "\ufffd" for char in re.findall(r"[^\0-\177]", raw.decode(errors="replace")))
    accented = b"\n".join(line for line in raw.splitlines() if not line.isascii())
    return as_utf8[True] > as_utf8[False] and bool(from_bytes(accented, cp_isolation=["cp1252"]))


def read_text(path: Path) -> str:
    """In the first of the ENCODINGS that fits. All lines end alike."""
    raw = path.read_bytes()
    # Not best(), nor any threshold: they judge how natural a text looks, and take some valid UTF-8 for Windows-1252.
    fitting = from_bytes(raw, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    found = min(fitting, key=lambda match: ENCODINGS.index(match.encoding), default=None)
    if found is None:
        raise BadFile(f"{path}, line {first_line_not_utf8(raw)}: {NOT_TEXT}")
    text = str(found).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadFile(f"{path}, line {line}: {NOT_TEXT}, since it has a zero byte")
    if found.encoding == "cp1252":
        if not could_be_windows_1252(raw):
            raise BadFile(
                f"{path}, line {first_line_not_utf8(raw)}: this is not UTF-8, and as Windows-1252 it is garbled"
            )
        warn(f"{path} is not valid UTF-8, so it was read as Windows-1252. If its accents look wrong, save it as UTF-8")
    return text


def parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadFile(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise BadFile(f"{path}, from line {first_line} on: a number is too long, or the nesting too deep") from None


def read_json(path: Path) -> Any:
    return parse_json(path, read_text(path))


def read_json_lines(path: Path) -> list[Any]:
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [parse_json(path, line, number) for number, line in lines if line.strip()]


def json_line(value: Any) -> bytes:
    """Half an emoji, which UTF-8 cannot hold, and every control character are written as JSON's escapes."""
    text = json.dumps(value, ensure_ascii=False)
    return (re.sub(r"[\177-\237\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n").encode()


def write_json(path: Path, value: dict[str, Any]) -> None:
    """A line for each key. With an indent, json takes its slow encoder."""
    with atomic(path) as file:
        file.write(b"{\n" + b",\n".join(json_line({key: part})[1:-2] for key, part in value.items()) + b"\n}\n")


def write_json_lines(path: Path, rows: Iterable[Any], private: bool = False) -> None:
    with atomic(path, private) as file:
        file.writelines(map(json_line, rows))


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
