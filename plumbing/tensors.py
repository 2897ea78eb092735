"""Reading and writing safetensors: the length of a JSON header in 8 bytes, that header, and the tensors' bytes."""

import hashlib
import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plumbing.errors import BadFile, is_out_of_memory
from plumbing.files import atomic

STANDARD_NAMES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "C64": torch.cfloat},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
}
# Any other type goes by torch's name for it, and in older files so do some of those above.
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)} | STANDARD_NAMES


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        digest.update(raw_bytes(tensors[name]))
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str], private: bool = False) -> None:
    dtype_names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in sorted(tensors):
        tensor = tensors[name]
        start = end
        end = end + tensor.nbytes
        header[name] = {"dtype": dtype_names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, sort_keys=True).encode()
    text += b" " * (-len(text) % 8)
    with atomic(path, private) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in sorted(tensors):
            file.write(raw_bytes(tensors[name]))


def read_tensors(path: Path, mapped: bool = False) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors of a safetensors file, if torch has their type, and its metadata.

    `mapped` tensors are read from the file only as they are used, which saves a copy. They must not be kept.
    """
    size = path.stat().st_size
    tensors = {}
    with path.open("rb") as file:
        try:
            header_size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(header_size, size)))
            metadata = dict(header.pop("__metadata__", None) or {})
            whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) if mapped else None
            for name, entry in header.items():
                if entry["dtype"] not in DTYPES:
                    continue
                dtype = DTYPES[entry["dtype"]]
                start, end = entry["data_offsets"]
                count = math.prod(entry["shape"])
                if not 0 <= start <= end <= size - 8 - header_size or end - start != count * dtype.itemsize:
                    raise ValueError
                offset = 8 + header_size + start
                if whole and count:
                    tensors[name] = torch.frombuffer(whole, dtype=dtype, count=count, offset=offset).view(
                        entry["shape"]
                    )
                else:
                    tensors[name] = torch.empty(entry["shape"], dtype=dtype)
                    file.seek(offset)
                    file.readinto(raw_bytes(tensors[name]))
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise BadFile(f"{path} is cut off, or is not a safetensors file") from None
    return tensors, metadata
