"""The files that a run stores, in a versioned format that shows damage."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from plumbing.files import BadFile, read_json, read_tensors, tensor_digest, text_digest, with_advice, write_tensors
from plumbing.process import UserError

FORMAT = 1
Metadata = dict[str, Any]  # what a file of tensors says about itself


def check_format(path: Path, record: Any) -> None:
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise BadFile(f"{path} was not written by this program")
    if record["format"] > FORMAT:
        raise UserError(f"{path} has format {record['format']}, and this code reads {FORMAT}. Update the code.")


def read_record(path: Path, method: str, empty: dict[str, Any]) -> dict[str, Any]:
    """One of a run's JSON files, which must have the keys of `empty`. If there is none yet, `empty`."""
    if not path.exists():
        return {"format": FORMAT, "method": method, **empty}
    with with_advice("Move it away and it will be made anew: the weights do not depend on it."):
        record = read_json(path)
        check_format(path, record)
        if record.get("method", method) != method:
            raise UserError(f"{path.parent} is a run of the method {record['method']}. Name another folder.")
        for key, value in empty.items():
            if not isinstance(record.get(key), type(value)):
                raise BadFile(f"{path} has no valid {key!r}")
    return record


def checksum(tensors: Mapping[str, Tensor], metadata: Metadata) -> str:
    return text_digest(tensor_digest(tensors) + json.dumps(metadata | {"sha256": ""}, sort_keys=True))


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], card: Metadata) -> Metadata:
    metadata = card | {"format": FORMAT}
    metadata["sha256"] = checksum(tensors, metadata)
    write_tensors(path, tensors, {kind: json.dumps(metadata, sort_keys=True)})
    return metadata


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], Metadata]:
    tensors, header = read_tensors(path)
    try:
        metadata = json.loads(header[kind])
    except (KeyError, TypeError, ValueError, RecursionError):
        raise BadFile(f"{path} is no {kind} of this program's") from None
    check_format(path, metadata)
    if metadata.get("sha256") != checksum(tensors, metadata):
        raise BadFile(f"{path} has been damaged or altered: its checksum is wrong")
    return tensors, metadata


def same_design(old: Sequence[float], new: Sequence[float]) -> bool:
    """Another processor or device moves these numbers far less than this, and an edit of the model far more."""
    return len(old) == len(new) and math.dist(old, new) <= 0.003 * math.hypot(*old)


def differences(old: Metadata, new: Metadata, new_is: str = "now") -> str:
    """What a task was trained with, where that is not what is asked for now. Empty if all is the same."""
    found = [
        f"{key} {json.dumps(old['settings'].get(key))} ({new_is} {json.dumps(new['settings'].get(key))})"
        for key in new["settings"] | old["settings"]
        if old["settings"].get(key) != new["settings"].get(key)
    ]
    others = {"trained_on": "other data", "backbone": f"backbone {old['backbone']}"}
    return ", ".join(found + [words for key, words in others.items() if old[key] != new[key]])
