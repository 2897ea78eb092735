"""Fetching one file into the user's cache, and checking it before it is kept."""

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from plumbing.console import Progress, say
from plumbing.errors import BadFile, UserError
from plumbing.files import file_digest, writing

TIMEOUT_SECONDS = 30
RETRY = Retry(2, backoff_factor=1, status_forcelist=(429, *range(500, 600)), raise_on_status=False)
HEADERS = {"User-Agent": "lifelong-gpt", "Accept-Encoding": "identity"}  # so that Content-Length is the file's size
MEGABYTE = 1 << 20
N_TRIES = 5  # at a file that breaks off on its way
Check = Callable[[Path], object]  # raises BadFile unless the file is the one that is wanted


class NotThere(UserError):
    """A file that its folder or its server does not have."""


def cache_home() -> Path:
    """The project's folder in the user's cache directory."""
    if os.environ.get("XDG_CACHE_HOME"):
        base = Path(os.environ["XDG_CACHE_HOME"])
    else:
        base = Path.home() / {"win32": "AppData/Local", "darwin": "Library/Caches"}.get(sys.platform, ".cache")
    return base / "lifelong-gpt"


def check_digest(sha256: str, path: Path) -> None:
    if file_digest(path) != sha256:
        raise BadFile(f"{path} does not have the published checksum")


def fetch(url: str, path: Path, headers: Mapping[str, str], name: str) -> None:
    """Go on from the last byte that `path` has."""
    with requests.Session() as session, path.open("ab") as file:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        for tries_left in reversed(range(N_TRIES)):
            rest = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
            # requests takes a token off any redirect to another host.
            response = session.get(url, headers={**HEADERS, **headers, **rest}, stream=True, timeout=TIMEOUT_SECONDS)
            if rest and response.status_code == 416:  # no byte is left
                return
            response.raise_for_status()
            if response.status_code != 206:  # the whole file comes
                file.truncate(file.seek(0))
            size = file.tell() + int(response.headers.get("Content-Length", 0))
            progress = Progress(f"{name}: MB", math.ceil(size / MEGABYTE), "MB", quiet=True)
            try:  # urllib3 raises if fewer bytes come than were promised
                while block := response.raw.read1(MEGABYTE, decode_content=True):
                    file.write(block)
                    progress.update(math.ceil(file.tell() / MEGABYTE), len(block) / MEGABYTE)
                return
            except HTTPError:
                if not tries_left:
                    raise


def how_long_to_wait(response: requests.Response) -> str:
    """Hugging Face counts requests over five minutes. Its header reads like `"resolvers";r=0;t=140`, in seconds."""
    seconds = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    wait = f"{seconds[1]} seconds" if seconds else "a few minutes"
    return (
        "The server limits the requests from one address, which a whole class may share, and that limit is reached "
        f"(429). Try again in {wait}."
    )


def download(url: str, path: Path, check: Check, way_out: str, headers: Mapping[str, str] = {}) -> None:
    say(f"Downloading {url}")
    partial = path.with_name(f".{path.name}.partial")
    with writing(path), FileLock(path.with_name(".lock")):  # two commands must not write to one partial file
        try:
            if not path.exists():
                with writing(path):
                    fetch(url, partial, headers, path.name)
                try:
                    check(partial)
                    partial.replace(path)
                finally:  # only a file that has broken off is worth going on with
                    partial.unlink(missing_ok=True)
        except (OSError, HTTPError, ValueError, BadFile) as error:
            response = getattr(error, "response", None)
            if response is not None and response.status_code == 429:
                raise UserError(
                    f"Could not download {path.name} from {url}. {how_long_to_wait(response)} "
                    f"Or fetch it by hand and save it as {path}. {way_out}"
                ) from None
            is_missing = response is not None and response.status_code == 404
            reason = " ".join(str(error).replace(str(partial), "what came").split())
            raise (NotThere if is_missing else UserError)(
                f"Could not download {path.name} from {url} ({reason}). "
                f"Try again, or fetch it by hand and save it as {path}. {way_out}"
            ) from None
