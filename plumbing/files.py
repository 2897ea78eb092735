"""Writing files whole or not at all, and reading text, JSON and safetensors."""

import codecs
import errno
import hashlib
import inspect
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from plumbing.process import PACKAGE, UserError, is_out_of_memory

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
WRITING_CURES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some space, and the same command carries on."),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Make its folder writable, or work in a copy of it."),
}


class BadFile(UserError):
    """A file that cannot be read. Whoever knows where it came from adds the cure."""


@contextmanager
def cure(advice: str) -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        raise UserError(f"{error}. {advice}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder for `path`. The system's own error for a full disk would not name the file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.errno not in WRITING_CURES:
            raise
        raise UserError(f"Cannot write {path}: {error.strerror}. {WRITING_CURES[error.errno]}") from None


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other commands out of a folder. The system lets go when the process ends, however it ends."""
    with writing(folder / ".lock"):
        file = (folder / ".lock").open("wb")
    with file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another command is using {folder}. Wait for it, or name another folder.") from None
        for pattern in (".*.*.partial", "*/.*.*.partial"):  # left by a process that was killed as it wrote
            for leftover in folder.glob(pattern):
                leftover.unlink()
        yield


def read_text(path: Path) -> str:
    """UTF-16 if a byte-order mark says so, or else UTF-8 or Windows-1252. All lines end alike."""
    raw = path.read_bytes()
    encoding = "utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    # Any character that is valid UTF-8 beyond ASCII rules Windows-1252 out, so that a damaged file is not misread.
    if encoding != "utf-16" and not raw.isascii() and raw.decode(errors="ignore").isascii():
        encoding = "cp1252"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(encoding) + "\0"
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if (fault := text.find("\0")) >= 0:
        line = text.count("\n", 0, fault) + 1
        raise BadFile(f"{path}, line {line}: this is not text in UTF-8, UTF-16 or Windows-1252")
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


def json_line(value: Any, indent: int | None = None) -> bytes:
    """Half an emoji, which JSON can hold and UTF-8 cannot, goes back to being an escape."""
    return (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as file:
        file.write(json_line(value, indent=1))


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with atomic(path) as file:
        file.writelines(map(json_line, rows))


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def code_digest(definition: type) -> str:
    """The digest of the source file that defines a class: the same in a checkout and once installed."""
    return text_digest(read_text(Path(inspect.getfile(definition))).replace(f"from {PACKAGE}", "from "))


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()


# A safetensors file is the length of a JSON header in 8 bytes, that header, and then the tensors' bytes.


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in sorted(tensors):
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": dtype_names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, sort_keys=True).encode()
    text += b" " * (-len(text) % 8)
    with atomic(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in sorted(tensors):
            file.write(raw_bytes(tensors[name]))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The floating-point tensors of a safetensors file, and its metadata."""
    size, tensors = path.stat().st_size, {}
    with path.open("rb") as file:
        try:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, size)))
            metadata = dict(header.pop("__metadata__", {}))
            for name, entry in header.items():
                if entry["dtype"] not in DTYPES:
                    continue
                dtype, (start, end) = DTYPES[entry["dtype"]], entry["data_offsets"]
                fits = 0 <= start <= end <= size - 8 - header_size
                if not fits or end - start != math.prod(entry["shape"]) * dtype.itemsize:
                    raise ValueError
                tensors[name] = torch.empty(entry["shape"], dtype=dtype)
                file.seek(8 + header_size + start)
                file.readinto(raw_bytes(tensors[name]))
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise BadFile(f"{path} is cut off, or is not a safetensors file") from None
    return tensors, metadata
