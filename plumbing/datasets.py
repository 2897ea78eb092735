"""Where the published data sets' files are: on this machine, or else at their publishers."""

import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from plumbing.download import cache_home, check_digest, download
from plumbing.errors import BadArgument, CannotScore, UserError

WAY_OUT = "Or use --sample, which works without it."


@dataclass(frozen=True)
class Published:
    address: str
    files: dict[str, tuple[str, str]]  # split -> name and SHA-256
    mirror: str | None = None  # another address of the same bytes

    def file(self, split: str) -> tuple[str, str]:
        """Where no dev split is published, one is held out of the training file."""
        if split not in ("train", "dev", "test"):
            raise BadArgument(f'split is "train", "dev" or "test", not {split!r}')
        return self.files.get(split, self.files["train"])


PUBLISHED = {
    "sst": Published(
        "https://raw.githubusercontent.com/openai/generating-reviews-discovering-sentiment/0032e4b87903713ad4242599f5dda2eb7b8c40fd/data/",
        {
            "train": ("train_binary_sent.csv", "6003623bcb35aad3a446a265b8931b7ccab61fcc10f2e9c1fec916ff67c7be35"),
            "dev": ("dev_binary_sent.csv", "f34c4987fea208fefc2d62a1b42c83a766cbfc7ce58c2a878ef953cf91f01729"),
            "test": ("test_binary_sent.csv", "519cea7ed4d22fe7ec4eccbb3d5ba6d88902a3b15ce129f476aa8364463a9fc7"),
        },
    ),
    "srl": Published(
        "https://dada.cs.washington.edu/qasrl/data/",
        {
            "train": ("wiki1.train.qa", "f927417e94e67b7ae17e33dd882989a5556d7ff37376f8bf5c78ece7d17a6c64"),
            "dev": ("wiki1.dev.qa", "caa94beaaf22304422cdc1a2fd8732b1a47401c9555a81e1f4da81e0a7557a8b"),
            "test": ("wiki1.test.qa", "b43a998344fbd520955fb8f0f7b3691ace363daa8628552cf5cf5c8d84df6cca"),
        },
        "https://raw.githubusercontent.com/gabrielStanovsky/supervised-oie/2da92ca87fc7aa6ede2b1c1aa5be4220e472e95f/supervised-oie-benchmark/QASRL-full/wiki/",
    ),
    "woz": Published(
        "https://raw.githubusercontent.com/nmrksic/neural-belief-tracker/63b5933d867fd9dacc2bfadcc5f6be3a3ef8ee77/data/woz/",
        {
            "train": ("woz_train_en.json", "7cd9e971553e5f3e80bb0c93164bf4c619c7f49f45d636a0512474cdeb074485"),
            "dev": ("woz_validate_en.json", "ae1ea9067fd05c0179d349f140b38de1b2db587d5bfcb4f99ef0d77474ab00ad"),
            "test": ("woz_test_en.json", "3673e433b21a6b0d74e9144bd059e64b29bc3e1c5dc0e18654a98ec597c0d72c"),
        },
    ),
    "amazon": Published(
        "https://raw.githubusercontent.com/cmnfriend/O-LoRA/07117e1fc4a5f5ad9308a815a42cee8f46502dc8/CL_Benchmark/SC/amazon/",
        {
            "train": ("train.json", "a77b7a84773ea16b2906c16eb4de05ea87f529b91d5e3209b43060306e02c05f"),
            "test": ("test.json", "0e3337b659505456dd62089f4099778043d409e54f6e9cacf35154e783fdb6a2"),
        },
    ),
}


def download_folder() -> Path:
    return cache_home() / "data"


def find_data(named: str | Path | None = None, remembered: str | None = None) -> Path:
    """Where the user says, or else where the real data was last found, or else where it is downloaded to."""
    usual = remembered if remembered and Path(remembered).is_dir() else download_folder()
    return Path(named or os.environ.get("LIFELONG_DATA") or usual).expanduser().resolve()


def find_file(name: str, split: str, folder: str | Path | None = None) -> Path:
    """In the subfolder of that name, into which it is downloaded if it is not there."""
    if not (published := PUBLISHED.get(name)):
        raise BadArgument(f"name is one of {', '.join(PUBLISHED)}, not {name!r}")
    file, sha256 = published.file(split)
    if (path := find_data(folder) / name / file).is_file():
        return path
    errors = []
    for address in filter(None, [published.address, published.mirror]):
        try:
            download(address + file, path, partial(check_digest, sha256), WAY_OUT)
            return path
        except UserError as error:
            errors.append(error)
    raise CannotScore(errors[0]) from None
