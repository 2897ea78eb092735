"""What a word after --tasks means: a task's name, and the files of a user's own task."""

import os
import re
import unicodedata
from pathlib import Path

from app.tasks.builtin import CORPORA
from plumbing.errors import UserError
from plumbing.process import explained

Files = dict[str, str]  # split -> path
SPLITS_BY_COUNT = {1: ("train",), 2: ("train", "test"), 3: ("train", "dev", "test")}
SPLIT_WORDS = {"train": "train(ing)?", "dev": "dev|val(id(ate|ation)?)?", "test": "test(ing)?"}
MAX_NAME_BYTES = 100
WINDOWS_DEVICES = r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?"


def same_name(one: str, other: str) -> bool:
    """Whether some file system would take them for one."""
    return unicodedata.normalize("NFKC", one).casefold() == unicodedata.normalize("NFKC", other).casefold()


def tidy(name: str) -> str:
    """Letters, digits, _, - and inner dots alone, since a name becomes that of a file in the run folder."""
    kept = (c if c in "_-." or unicodedata.category(c)[0] in "LMN" else " " for c in unicodedata.normalize("NFC", name))
    return "-".join("".join(kept).split()).strip(".-")


def check_name(name: str, place: str) -> str:
    fault = ""
    if not name or name != tidy(name) or len(name.encode()) > MAX_NAME_BYTES:
        fault = f"it may have up to {MAX_NAME_BYTES} letters, digits and _, and between those - and ."
    elif re.fullmatch(WINDOWS_DEVICES, name, re.IGNORECASE):
        fault = "Windows keeps that name for a device."
    elif any(same_name(name, built_in) for built_in in CORPORA):
        fault = "a built-in task has that name."
    if fault:
        raise UserError(f"A task cannot be called {name!r}: {fault} Choose a name, as in --tasks mine={place}")
    return name


@explained()  # Windows takes a name of spaces for a folder, and then cannot list it
def files_in(folder: Path) -> Files:
    """By the words in their names, as in train.csv, devset.json or sst_to_squad-test-v2.0.json."""
    names = sorted(path.name for path in folder.iterdir() if path.is_file() and path.name[0] not in ".~")
    files = {}
    for split, words in SPLIT_WORDS.items():
        found = [name for name in names if re.search(rf"(?<![a-z])({words})(set|data)?(?![a-z])", name.lower())]
        if len(found) > 1 or (split == "train" and not found):
            raise UserError(
                f"{folder} needs one file with {split} in its name, and has {' and '.join(found[:3]) or 'none'}. "
                "Name the files, as in --tasks NAME=TRAIN,TEST"
            )
        if found:
            files[split] = str(folder / found[0])
    return files


def files_at(place: str) -> Files:
    parts = [place] if os.path.exists(os.path.expanduser(place)) else place.split(",")
    paths = [Path(os.path.abspath(os.path.expanduser(part))) for part in parts]
    if len(paths) == 1 and place and os.path.isdir(paths[0]):
        files = files_in(paths[0])
    elif missing := [part for part, path in zip(parts, paths, strict=True) if not os.path.isfile(path)]:
        raise UserError(f"There is no file {missing[0]!r}. Check the path in --tasks.")
    elif len(paths) > 3:
        raise UserError(f"{place} is {len(paths)} files. Give TRAIN, or TRAIN,TEST, or TRAIN,DEV,TEST.")
    else:
        files = dict(zip(SPLITS_BY_COUNT[len(paths)], map(str, paths), strict=True))
    if len({os.path.realpath(path) for path in files.values()}) < len(files):
        raise UserError(f"{place} has one file for two splits. Name it once, and the rest is held out of it.")
    return files


def parse_task(word: str) -> tuple[str, Files | None]:
    """A name without files is a built-in task, or one that the run has to know already."""
    if word in CORPORA:
        return word, None
    name, equals, place = word.partition("=")
    if equals and not os.path.exists(word):
        return check_name(unicodedata.normalize("NFC", name), place), files_at(place)
    if word and word == tidy(word) and not os.path.exists(word):
        return word, None
    files = files_at(word)
    path = Path(os.path.abspath(os.path.expanduser(word)))
    return check_name(tidy(path.name if os.path.isdir(path) else Path(files["train"]).stem), word), files
