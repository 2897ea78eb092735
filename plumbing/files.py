"""Writing files whole or not at all, and reading text, JSON and safetensors."""

import codecs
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

from plumbing.process import UserError

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class BadFile(UserError):
    """A file that cannot be read. Whoever knows where it came from adds the cure."""


@contextmanager
def cure(advice: str) -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        raise UserError(f"{error}. {advice}") from None


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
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
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("wb") as file:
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


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise BadFile(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None


def read_json_lines(path: Path) -> list[Any]:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise BadFile(f"{path}, line {number}: not valid JSON ({error.msg})") from None
    return rows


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
    """The digest of the source file that defines a class."""
    return text_digest(read_text(Path(inspect.getfile(definition))))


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
                if 8 + header_size + end > size or end - start != math.prod(entry["shape"]) * dtype.itemsize:
                    raise ValueError
                tensors[name] = torch.empty(entry["shape"], dtype=dtype)
                file.seek(8 + header_size + start)
                file.readinto(raw_bytes(tensors[name]))
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError):
            raise BadFile(f"{path} is cut off, or is not a safetensors file") from None
    return tensors, metadata
