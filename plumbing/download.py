"""Fetching one file: with progress, checked, and never left half-written."""

import hashlib
import http.client
import math
import time
import urllib.error
import urllib.request
from pathlib import Path

from plumbing.files import atomic
from plumbing.process import Progress, UserError, say

TIMEOUT_SECONDS = 30
RETRY_PAUSES = (1, 3)
MEGABYTE = 1 << 20


class WrongFile(Exception):
    pass


def fetch(url: str, path: Path, sha256: str | None) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "lifelong-gpt"})
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response, atomic(path) as file:
        size = int(response.headers.get("Content-Length", 0))
        progress = Progress(f"{path.name}: MB", math.ceil(size / MEGABYTE), "MB")
        digest = hashlib.sha256()
        while block := response.read(MEGABYTE):
            file.write(block)
            digest.update(block)
            if size > MEGABYTE:
                progress.update(math.ceil(file.tell() / MEGABYTE))
        if file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell()} of {size} bytes")
        if sha256 and digest.hexdigest() != sha256:
            raise WrongFile("what came has the wrong checksum")
        if response.headers.get_content_type() == "text/html" and not sha256:
            raise WrongFile("what came is a web page")


def download(url: str, path: Path, sha256: str | None, way_out: str) -> None:
    say(f"Downloading {url}")
    for pause in (*RETRY_PAUSES, None):
        try:
            return fetch(url, path, sha256)
        except (OSError, http.client.HTTPException, ValueError, WrongFile) as error:
            refused = isinstance(error, urllib.error.HTTPError) and error.code < 500 and error.code != 429
            if pause is None or refused or isinstance(error, ValueError | WrongFile):
                raise UserError(
                    f"Could not download {path.name} from {url} ({getattr(error, 'reason', error)}). "
                    f"You can fetch it by hand and save it as {path}. {way_out}"
                ) from None
            time.sleep(pause)
