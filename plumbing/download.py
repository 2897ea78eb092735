"""Fetching one file: with progress, checked, and carried on from where it broke off."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from plumbing.files import BadFile, file_digest, writing
from plumbing.process import Progress, UserError, say

TIMEOUT_SECONDS = 30
RETRY_PAUSES = (1, 3)
BUSY = (429, *range(500, 600))
HEADERS = {"User-Agent": "lifelong-gpt", "Accept-Encoding": "identity"}  # so that Content-Length is the file's size
MEGABYTE = 1 << 20
Check = Callable[[Path], object]  # raises BadFile unless the file is the one that is wanted


class NotThere(UserError):
    """A file that its folder or its server does not have."""


def check_digest(sha256: str, path: Path) -> None:
    if file_digest(path) != sha256:
        raise BadFile(f"{path} does not have the published checksum")


def fetch_rest(session: requests.Session, url: str, partial: Path, name: str) -> bool:
    """Add what `partial` lacks, or start again if the server's file has changed. Returns whether the body was whole."""
    start, version = partial.stat().st_size if partial.exists() else 0, partial.with_suffix(".etag")
    rest = {"Range": f"bytes={start}-".encode(), "If-Range": version.read_bytes()} if start and version.exists() else {}
    rest = {header: value for header, value in rest.items() if value}  # a server may have given no version
    with session.get(url, headers=rest, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code == 416:  # nothing comes after that byte, so the check has to decide
            return True
        response.raise_for_status()
        start = start if response.status_code == 206 else 0
        size = start + int(response.headers.get("Content-Length", 0))
        progress = Progress(f"{name}: MB", math.ceil(size / MEGABYTE), "MB")
        with writing(partial), partial.open("ab" if start else "wb") as file:
            version.write_text(response.headers.get("ETag", ""), encoding="latin-1")
            try:
                for block in response.iter_content(1 << 14):  # which raises if fewer bytes come than were promised
                    before, after = (math.ceil(n / MEGABYTE) for n in (file.tell(), file.tell() + file.write(block)))
                    if after > before and size > MEGABYTE:
                        progress.update(after)
            except requests.RequestException:
                return False
    return True


def fetch(url: str, path: Path, check: Check, headers: Mapping[str, str]) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with requests.Session() as session:
        session.headers.update({**HEADERS, **headers})  # requests takes a token off any redirect to another host
        retry = Retry(len(RETRY_PAUSES), backoff_factor=RETRY_PAUSES[0], status_forcelist=BUSY, raise_on_status=False)
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry))
        pauses = list(RETRY_PAUSES)
        while not fetch_rest(session, url, partial, path.name):  # Retry's work, with Retry-After, ends at the headers
            if not pauses:
                raise ValueError("it broke off; the same command carries on from there")
            time.sleep(pauses.pop(0))
    try:
        check(partial)
        partial.replace(path)
    except BadFile as error:
        raise ValueError(str(error).replace(str(partial), "what came")) from None
    finally:
        for leftover in (partial, partial.with_suffix(".etag")):
            leftover.unlink(missing_ok=True)


def download(url: str, path: Path, check: Check, way_out: str, headers: Mapping[str, str] = {}) -> None:
    say(f"Downloading {url}")
    try:
        with writing(path), FileLock(path.with_name(".lock")):  # two commands must not add to one partial file
            if not path.exists():
                fetch(url, path, check, headers)
    except (OSError, ValueError) as error:
        is_missing = getattr(getattr(error, "response", None), "status_code", None) == 404
        raise (NotThere if is_missing else UserError)(
            f"Could not download {path.name} from {url} ({' '.join(str(error).split())}). "
            f"You can fetch it by hand and save it as {path}. {way_out}"
        ) from None
