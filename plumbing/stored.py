"""The files that a run stores, in a versioned format that shows damage."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from plumbing.files import BadFile, cure, read_json, read_tensors, tensor_digest, text_digest, write_tensors
from plumbing.process import UserError

FORMAT = 1
Card = dict[str, Any]  # what a file of tensors says about itself


def check_format(path: Path, record: Any) -> None:
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise BadFile(f"{path} was not written by this program")
    if record["format"] > FORMAT:
        raise UserError(f"{path} has format {record['format']}, and this code reads {FORMAT}. Update the code.")


def read_record(path: Path, method: str, empty: dict[str, Any]) -> dict[str, Any]:
    """One of a run's JSON files, which must have the keys of `empty`. If there is none yet, `empty`."""
    if not path.exists():
        return {"format": FORMAT, "method": method, **empty}
    with cure("Move it away and it will be made anew: the weights do not depend on it."):
        record = read_json(path)
        check_format(path, record)
        if record.get("method", method) != method:
            raise UserError(f"{path.parent} is a run of the method {record['method']}. Name another folder.")
        for key, value in empty.items():
            if not isinstance(record.get(key), type(value)):
                raise BadFile(f"{path} has no valid {key!r}")
    return record


def seal(tensors: Mapping[str, Tensor], card: Card) -> str:
    return text_digest(tensor_digest(tensors) + json.dumps(card | {"sha256": ""}, sort_keys=True))


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], card: Card) -> Card:
    card = card | {"format": FORMAT}
    card["sha256"] = seal(tensors, card)
    write_tensors(path, tensors, {kind: json.dumps(card, sort_keys=True)})
    return card


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], Card]:
    tensors, metadata = read_tensors(path)
    try:
        card = json.loads(metadata[kind])
    except (KeyError, TypeError, ValueError, RecursionError):
        raise BadFile(f"{path} is no {kind} of this program's") from None
    check_format(path, card)
    if card.get("sha256") != seal(tensors, card):
        raise BadFile(f"{path} has been damaged or altered: its checksum is wrong")
    return tensors, card


def differences(old: Card, new: Card) -> str:
    """What a task was trained with, where that is not what is asked for now. Empty if all is the same."""
    found = [
        f"{key} {json.dumps(old['settings'].get(key))} (now {json.dumps(value)})"
        for key, value in new["settings"].items()
        if old["settings"].get(key) != value
    ]
    others = {"trained_on": "other data", "code": "another adapter.py", "backbone": f"backbone {old['backbone']}"}
    return ", ".join(found + [words for key, words in others.items() if old[key] != new[key]])
