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

from plumbing.console import Progress, say
from plumbing.errors import BadFile, UserError
from plumbing.files import file_digest, writing

TIMEOUT_SECONDS = 30
RETRY = Retry(2, backoff_factor=1, status_forcelist=(429, *range(500, 600)), raise_on_status=False)
HEADERS = {"User-Agent": "lifelong-gpt", "Accept-Encoding": "identity"}  # so that Content-Length is the file's size
MEGABYTE = 1 << 20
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
    with requests.Session() as session, path.open("wb") as file:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        # requests takes a token off any redirect to another host, and raises if fewer bytes come than were promised.
        response = session.get(url, headers={**HEADERS, **headers}, stream=True, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        size = int(response.headers.get("Content-Length", 0))
        progress = Progress(f"{name}: MB", math.ceil(size / MEGABYTE), "MB", quiet=True)
        for block in response.iter_content(MEGABYTE):
            file.write(block)
            progress.update(math.ceil(file.tell() / MEGABYTE))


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
                check(partial)
                partial.replace(path)
        except (OSError, ValueError, BadFile) as error:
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
        finally:
            partial.unlink(missing_ok=True)
