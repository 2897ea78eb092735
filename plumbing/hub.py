"""Finding a pretrained model's files: in a folder, in a cache, or on Hugging Face."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import requests

from plumbing.console import say
from plumbing.download import N_TRIES, NotThere, cache_home, download
from plumbing.errors import UserError, with_advice
from plumbing.files import read_json, read_text, write_json
from plumbing.pretrained import FILES, INDEX, OTHER_FILES, ModelFiles, read_config, read_index, read_weights

SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
}
WEIGHTS_SHA256 = {  # other models' weights can only be checked for their form
    "openai-community/gpt2": "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707",
    "openai-community/gpt2-medium": "fc5a354a19255ad494f3d71549390baca1ccf61d1d822b9408971705c687c9cd",
    "distilbert/distilgpt2": "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b",
}


def hub_snapshots(repository: str) -> list[Path]:
    """Folders of the Hugging Face cache that hold this model's main branch."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or base / "huggingface")
    hub = Path(os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or home / "hub")
    snapshots = []
    for name in (repository, *(short for short, full in SHORT_NAMES.items() if full == repository)):
        folder = hub.expanduser() / f"models--{name.replace('/', '--')}"
        if (main := folder / "refs" / "main").is_file():
            snapshots.append(folder / "snapshots" / read_text(main).strip())
    return snapshots


def is_folder(name_or_folder: str) -> bool:
    return Path(name_or_folder).expanduser().is_dir()


def gather(folders: Sequence[Path], fetch: Callable[[str, Path], None], advice: str, sharded: bool) -> dict[str, Path]:
    """A model's files. One that is in none of the folders is fetched into the first."""

    def place(name: str) -> Path:
        return next((folder / name for folder in folders if (folder / name).is_file()), folders[0] / name)

    def either(*layouts: Sequence[str]) -> dict[str, Path]:
        """What is on disk comes first, so that a model needs the network only once."""
        errors = []
        for names in sorted(layouts, key=lambda names: not all(place(name).is_file() for name in names)):
            try:
                for name in names:
                    if not place(name).is_file():
                        fetch(name, place(name))
                return {name: place(name) for name in names}
            except NotThere as error:
                errors.append(error)
        raise errors[0]

    paths = either(["config.json"])
    with with_advice(advice):
        read_config(paths["config.json"])  # first, since another kind of model may have other files too
    paths |= either(["vocab.json", "merges.txt"], ["tokenizer.json"])
    paths |= either(["model.safetensors"], *[[INDEX]] * sharded)
    with with_advice(advice):
        return paths | (either(read_index(paths[INDEX])) if INDEX in paths else {})


def drop_other_commits(path: Path, response: requests.Response) -> None:
    """A model's files have to be of one commit, also if a later command fetches the rest of them."""
    if commit := [*response.history, response][0].headers.get("X-Repo-Commit"):
        note = path.with_name(".commits")
        commits = read_json(note) if note.exists() else {}
        for other in list(path.parent.iterdir()):
            if commits.get(other.name, commit) != commit:
                say(f"The model has changed since {other.name} was downloaded")
                other.unlink()
        write_json(note, {name: commit for name in commits if commits[name] == commit} | {path.name: commit})


def find_model(name_or_folder: str) -> ModelFiles:
    def missing(name: str, path: Path) -> None:
        needed = "config.json, weights as safetensors, and tokenizer.json or vocab.json with merges.txt"
        raise NotThere(f"{name_or_folder} has no {name}. A model's folder needs {needed}.")

    if is_folder(name_or_folder):
        advice = "Copy the model's files there again."
        return ModelFiles(gather([Path(name_or_folder).expanduser()], missing, advice, sharded=True), advice)

    repository = SHORT_NAMES.get(name_or_folder, name_or_folder)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(
            f"There is no model folder {name_or_folder}. Give --model a folder, "
            f"one of {', '.join(SHORT_NAMES)}, or a Hugging Face name of the form OWNER/MODEL."
        )
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    sha256 = WEIGHTS_SHA256.get(repository)
    token = os.environ.get("HF_TOKEN", "").strip()

    def from_hub(name: str, path: Path) -> None:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise UserError(f"There is no {path}, and HF_HUB_OFFLINE is set. Unset it, or give --model a folder.")
        check = partial(read_weights, sha256=sha256) if name.endswith(".safetensors") else (FILES | OTHER_FILES)[name]
        way_out = (
            "Or set HF_ENDPOINT to a mirror, or HF_TOKEN for a private model (it is sent over https alone), "
            "or give --model a folder with its files."
        )
        headers = {"Authorization": f"Bearer {token}"} if token and endpoint.lower().startswith("https://") else {}
        url = f"{endpoint}/{repository}/resolve/main/{name}"
        download(url, path, check, way_out, headers, partial(drop_other_commits, path))

    folders = [cache_home() / "models" / repository, *hub_snapshots(repository)]
    advice = f"Delete it, and it will be downloaded again from {endpoint}/{repository}."
    for _ in range(N_TRIES):  # a file of a new commit drops those that came before it
        with suppress(FileNotFoundError):
            if all(map(Path.is_file, (paths := gather(folders, from_hub, advice, sharded=not sha256)).values())):
                return ModelFiles(paths, advice, sha256)
    raise UserError(f"{endpoint}/{repository} keeps changing while it is downloaded. Try again later.")
