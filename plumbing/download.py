"""Fetching one file into the user's cache, and checking it before it is kept."""

import math
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from plumbing.console import Progress, say
from plumbing.errors import BadFile, UserError
from plumbing.files import file_digest, read_json, write_json, writing

TIMEOUT_SECONDS = 30
RETRY = Retry(2, backoff_factor=1, respect_retry_after_header=False)  # of connecting. It would wait without a word
LONGEST_WAIT = 60  # seconds, for a busy server
HEADERS = {"User-Agent": "lifelong-gpt", "Accept-Encoding": "identity"}  # so that Content-Length is the file's size
MEGABYTE = 1 << 20
BLOCK = 1 << 14  # the most that is lost where a line breaks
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


def seconds_to_wait(response: requests.Response) -> int | None:
    """As long as the server asks for. Hugging Face's header reads like `"resolvers";r=0;t=140`."""
    with suppress(KeyError, HTTPError):
        return math.ceil(RETRY.parse_retry_after(response.headers["Retry-After"]))
    seconds = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    return int(seconds[1]) if seconds and response.status_code == 429 else None


def get(session: requests.Session, url: str, headers: Mapping[str, str]) -> requests.Response:
    """A busy server gets two more tries, unless it asks for a long wait."""
    for tries_left in (2, 1, 0):
        # requests takes a token off any redirect to another host.
        response = session.get(url, headers={**HEADERS, **headers}, stream=True, timeout=TIMEOUT_SECONDS)
        is_busy = response.status_code == 429 or response.status_code >= 500
        wait = seconds_to_wait(response) or RETRY.backoff_factor
        if not is_busy or not tries_left or wait > LONGEST_WAIT:
            break
        say(f"The server is busy ({response.status_code}). Trying again in {wait:g} s")
        time.sleep(wait)
    return response


def version_of(response: requests.Response) -> str:
    """A text that names just these bytes, or else none. A weak ETag does not, and a date may cover two versions."""
    etag = response.headers.get("ETag", "")
    is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
    return "" if etag.startswith("W/") or is_encoded else etag


def rest_or_whole(
    session: requests.Session, url: str, headers: Mapping[str, str], start: int, version: str
) -> requests.Response:
    """The bytes from `start` on, if the server confirms that it still has that version. Otherwise all of them."""
    if start and version:
        response = get(session, url, {**headers, "Range": f"bytes={start}-", "If-Range": version})
        # Some servers take no notice of If-Range, so the reply has to name the version too.
        fits = version_of(response) == version and f"bytes {start}-" in response.headers.get("Content-Range", "")
        if response.status_code not in (206, 416) or fits:
            return response
    return get(session, url, headers)


def fetch(url: str, path: Path, note: Path, headers: Mapping[str, str], name: str) -> requests.Response:
    """Go on from the last byte that `path` has. The `note` says where those bytes came from, and of which version."""
    with requests.Session() as session, path.open("ab") as file:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=RETRY))
        for tries_left in reversed(range(N_TRIES)):
            version = read_json(note).get(url, "") if note.exists() else ""
            response = rest_or_whole(session, url, headers, file.tell(), version)
            response.raise_for_status()
            if response.status_code != 206:  # the whole file comes
                file.truncate(file.seek(0))
                write_json(note, {url: version_of(response)})
            size = file.tell() + int(response.headers.get("Content-Length", 0))
            progress = Progress(f"{name}: MB", math.ceil(size / MEGABYTE), "MB", quiet=True)
            response.raw.enforce_content_length = True  # raise if bytes are missing, as urllib3 2 does by itself
            try:
                for block in response.raw.stream(BLOCK, decode_content=True):
                    file.write(block)
                    progress.update(file.tell() // MEGABYTE, len(block) / MEGABYTE)
                progress.update(math.ceil(file.tell() / MEGABYTE), work=0)
                break
            except HTTPError:
                if not tries_left:
                    raise
    return response


def how_long_to_wait(response: requests.Response) -> str:
    seconds = seconds_to_wait(response)
    limit = "The server limits the requests from one address, which a whole class may share, and that limit is reached"
    cause = limit if response.status_code == 429 else "The server is busy"
    return f"{cause} ({response.status_code}). Try again in {f'{seconds} seconds' if seconds else 'a few minutes'}."


def download(
    url: str,
    path: Path,
    check: Check,
    way_out: str,
    headers: Mapping[str, str] = {},
    before_keeping: Callable[[requests.Response], object] = lambda _: None,
) -> None:
    say(f"Downloading {url}")
    partial, note = (path.with_name(f".{path.name}.{kind}") for kind in ("partial", "version"))
    with writing(path), FileLock(path.with_name(".lock")):  # two commands must not write to one partial file
        try:
            if not path.exists():
                with writing(path):
                    response = fetch(url, partial, note, headers, path.name)
                try:
                    check(partial)
                    before_keeping(response)
                    partial.replace(path)
                finally:  # only a file that has broken off is worth going on with
                    partial.unlink(missing_ok=True)
                    note.unlink(missing_ok=True)
        except (OSError, HTTPError, ValueError, BadFile) as error:
            reply = getattr(error, "response", None)
            if reply is not None and (reply.status_code == 429 or seconds_to_wait(reply)):
                raise UserError(
                    f"Could not download {path.name} from {url}. {how_long_to_wait(reply)} "
                    f"Or fetch it by hand and save it as {path}. {way_out}"
                ) from None
            is_missing = reply is not None and reply.status_code == 404
            reason = " ".join(str(error).replace(str(partial), "what came").split())
            raise (NotThere if is_missing else UserError)(
                f"Could not download {path.name} from {url} ({reason}). "
                f"Try again, or fetch it by hand and save it as {path}. {way_out}"
            ) from None
