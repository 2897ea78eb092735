"""Fetching one file: with progress, checked, and never left half-written."""

import http.client
import math
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plumbing.files import BadFile, atomic, file_digest
from plumbing.process import Progress, UserError, say

TIMEOUT_SECONDS = 30
RETRY_PAUSES = (1, 3)
MEGABYTE = 1 << 20
Check = Callable[[Path], object]  # raises BadFile unless the file is the one that is wanted


def check_digest(sha256: str, path: Path) -> None:
    if file_digest(path) != sha256:
        raise BadFile(f"{path} does not have the published checksum")


def fetch(url: str, path: Path, check: Check) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "lifelong-gpt"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response, atomic(path) as file:
        size = int(response.headers.get("Content-Length", 0))
        progress = Progress(f"{path.name}: MB", math.ceil(size / MEGABYTE), "MB")
        while block := response.read(MEGABYTE):
            file.write(block)
            if size > MEGABYTE:
                progress.update(math.ceil(file.tell() / MEGABYTE))
        if file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell()} of {size} bytes")
        file.flush()
        try:
            check(Path(file.name))
        except BadFile as error:
            raise ValueError(str(error).replace(file.name, "what came")) from None


def sweep(path: Path) -> None:
    """Remove what killed downloads of a file have left. A live one never rests this long."""
    for leftover in path.parent.glob(f".{path.name}.*.partial"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > 2 * TIMEOUT_SECONDS:
                leftover.unlink()


def download(url: str, path: Path, check: Check, way_out: str) -> None:
    say(f"Downloading {url}")
    for pause in (*RETRY_PAUSES, None):
        try:
            fetch(url, path, check)
            return sweep(path)
        except (OSError, http.client.HTTPException, ValueError) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
            if pause is None or refused or isinstance(error, ValueError):
                reason = " ".join(str(getattr(error, "reason", error)).split())
                raise UserError(
                    f"Could not download {path.name} from {url} ({reason}). "
                    f"You can fetch it by hand and save it as {path}. {way_out}"
                ) from None
            time.sleep(pause)
