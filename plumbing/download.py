"""Fetching one file: with progress, checked, and never left half-written."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from plumbing.files import BadFile, atomic, file_digest
from plumbing.process import Progress, UserError, say

TIMEOUT_SECONDS = 30
RETRY_PAUSES = (1, 3)
BUSY = (429, *range(500, 600))
HEADERS = {"User-Agent": "lifelong-gpt", "Accept-Encoding": "identity"}  # so that Content-Length is the file's size
MEGABYTE = 1 << 20
Check = Callable[[Path], object]  # raises BadFile unless the file is the one that is wanted


def check_digest(sha256: str, path: Path) -> None:
    if file_digest(path) != sha256:
        raise BadFile(f"{path} does not have the published checksum")


def save(response: requests.Response, path: Path, check: Check) -> None:
    size = int(response.headers.get("Content-Length", 0))
    progress = Progress(f"{path.name}: MB", math.ceil(size / MEGABYTE), "MB")
    with atomic(path) as file:
        for block in response.iter_content(MEGABYTE):  # which raises if fewer bytes come than were promised
            file.write(block)
            if size > MEGABYTE:
                progress.update(math.ceil(file.tell() / MEGABYTE))
        file.flush()
        try:
            check(Path(file.name))
        except BadFile as error:
            raise ValueError(str(error).replace(file.name, "what came")) from None


def fetch(url: str, path: Path, check: Check) -> None:
    with requests.Session() as session:
        retry = Retry(len(RETRY_PAUSES), backoff_factor=RETRY_PAUSES[0], status_forcelist=BUSY, raise_on_status=False)
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        for pause in (*RETRY_PAUSES, None):  # Retry's work ends with the headers, and a body can still break off
            with session.get(url, headers=HEADERS, stream=True, timeout=TIMEOUT_SECONDS) as response:
                response.raise_for_status()
                try:
                    return save(response, path, check)
                except requests.RequestException:
                    if pause is None:
                        raise
                    time.sleep(pause)


def sweep(path: Path) -> None:
    """Remove what killed downloads of a file have left. A live one never rests this long."""
    for leftover in path.parent.glob(f".{path.name}.*.partial"):
        with suppress(OSError):
            if time.time() - leftover.stat().st_mtime > 2 * TIMEOUT_SECONDS:
                leftover.unlink()


def download(url: str, path: Path, check: Check, way_out: str) -> None:
    say(f"Downloading {url}")
    try:
        fetch(url, path, check)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not download {path.name} from {url} ({' '.join(str(error).split())}). "
            f"You can fetch it by hand and save it as {path}. {way_out}"
        ) from None
    sweep(path)
