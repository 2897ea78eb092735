"""The built-in tasks: where their files come from, and what the paper scored on them."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from app.tasks.published import read_amazon, read_srl, read_sst, read_woz
from app.tasks.source import Grading
from app.tasks.splits import hold_out
from data import Example
from plumbing.console import warn
from plumbing.download import cache_home, check_digest, download
from plumbing.errors import BadFile, CannotScore, UserError, with_advice
from plumbing.files import read_text, text_digest

SAMPLE_FOLDER = Path(__file__).resolve().parents[2] / "sample"


@dataclass(frozen=True)
class Corpus:
    read: Callable[[Path], Iterator[Example]]
    metrics: tuple[str, ...]  # the first is the one to set beside the paper's
    paper_scores: dict[str, float]  # Table 3, by method
    address: str
    files: dict[str, tuple[str, str]]  # split -> name and SHA-256
    mirror: str | None = None  # another address of the same bytes

    def file(self, split: str) -> tuple[str, str]:
        """Where no dev split is published, one is held out of the training file."""
        return self.files.get(split, self.files["train"])

    def download(self, split: str, path: Path, way_out: str) -> None:
        name, sha256 = self.file(split)
        errors = []
        for address in filter(None, [self.address, self.mirror]):
            try:
                return download(address + name, path, partial(check_digest, sha256), way_out)
            except UserError as error:
                errors.append(error)
        raise CannotScore(errors[0]) from None


CORPORA = {
    "sst": Corpus(
        read_sst,
        ("em",),
        {"adapters": 90.88, "lamol": 90.94},
        "https://raw.githubusercontent.com/openai/generating-reviews-discovering-sentiment/0032e4b87903713ad4242599f5dda2eb7b8c40fd/data/",
        {
            "train": (
                "train_binary_sent.csv",
                "6003623bcb35aad3a446a265b8931b7ccab61fcc10f2e9c1fec916ff67c7be35",
            ),
            "dev": (
                "dev_binary_sent.csv",
                "f34c4987fea208fefc2d62a1b42c83a766cbfc7ce58c2a878ef953cf91f01729",
            ),
            "test": (
                "test_binary_sent.csv",
                "519cea7ed4d22fe7ec4eccbb3d5ba6d88902a3b15ce129f476aa8364463a9fc7",
            ),
        },
    ),
    "srl": Corpus(
        read_srl,
        ("nf1_first", "nf1", "em"),
        {"adapters": 67.96, "lamol": 68.38},
        "https://dada.cs.washington.edu/qasrl/data/",
        {
            "train": ("wiki1.train.qa", "f927417e94e67b7ae17e33dd882989a5556d7ff37376f8bf5c78ece7d17a6c64"),
            "dev": ("wiki1.dev.qa", "caa94beaaf22304422cdc1a2fd8732b1a47401c9555a81e1f4da81e0a7557a8b"),
            "test": ("wiki1.test.qa", "b43a998344fbd520955fb8f0f7b3691ace363daa8628552cf5cf5c8d84df6cca"),
        },
        "https://raw.githubusercontent.com/gabrielStanovsky/supervised-oie/2da92ca87fc7aa6ede2b1c1aa5be4220e472e95f/supervised-oie-benchmark/QASRL-full/wiki/",
    ),
    "woz": Corpus(
        read_woz,
        ("dialogue_average", "joint_goal", "request", "turn_goal"),
        {"adapters": 88.54, "lamol": 85.75},
        "https://raw.githubusercontent.com/nmrksic/neural-belief-tracker/63b5933d867fd9dacc2bfadcc5f6be3a3ef8ee77/data/woz/",
        {
            "train": (
                "woz_train_en.json",
                "7cd9e971553e5f3e80bb0c93164bf4c619c7f49f45d636a0512474cdeb074485",
            ),
            "dev": (
                "woz_validate_en.json",
                "ae1ea9067fd05c0179d349f140b38de1b2db587d5bfcb4f99ef0d77474ab00ad",
            ),
            "test": ("woz_test_en.json", "3673e433b21a6b0d74e9144bd059e64b29bc3e1c5dc0e18654a98ec597c0d72c"),
        },
    ),
    "amazon": Corpus(
        read_amazon,
        ("em",),
        {},  # the paper's figures come from 23 times as many training reviews
        "https://raw.githubusercontent.com/cmnfriend/O-LoRA/07117e1fc4a5f5ad9308a815a42cee8f46502dc8/CL_Benchmark/SC/amazon/",
        {
            "train": ("train.json", "a77b7a84773ea16b2906c16eb4de05ea87f529b91d5e3209b43060306e02c05f"),
            "test": ("test.json", "0e3337b659505456dd62089f4099778043d409e54f6e9cacf35154e783fdb6a2"),
        },
    ),
}


def download_folder() -> Path:
    return cache_home() / "data"


def find_data(flag: str | None = None, remembered: str | None = None) -> Path:
    """Where the user says, or else where a run last found the real data, or else where it is downloaded to."""
    usual = remembered if remembered and Path(remembered).is_dir() else download_folder()
    return Path(flag or os.environ.get("LIFELONG_DATA") or usual).expanduser().resolve()


@dataclass(frozen=True)
class DataFolder:
    """A folder with a subfolder of files for each task."""

    folder: Path
    may_download: bool = True
    parsed: dict[tuple[Path, str], list[Example]] = field(default_factory=dict)  # by file and split

    def path(self, task: str, split: str) -> Path:
        return self.folder / task / CORPORA[task].file(split)[0]

    def origin(self, task: str, split: str) -> str:
        """Whether a file is the `sample`'s, the `published` one however it ends its lines, or `custom`."""
        if self.folder == SAMPLE_FOLDER:
            return "sample"
        published = text_digest(read_text(self.path(task, split))) == CORPORA[task].file(split)[1]
        return "published" if published else "custom"

    def read(self, task: str, split: str) -> list[Example]:
        if task not in CORPORA:
            raise CannotScore(f"The run does not know its files. Give train.py or lamol.py --tasks {task}=FILE.")
        corpus = CORPORA[task]
        path = self.path(task, split)
        if (path, split) in self.parsed:
            return self.parsed[path, split]
        url = corpus.address + path.name
        way_out = "Or use --sample, which works without it."
        if not path.is_file():
            if not self.may_download:
                raise CannotScore(f"{path} is missing.")
            corpus.download(split, path, way_out)
        advice = f"Mend it, or delete it to have it downloaded again from {url}. {way_out}"
        with with_advice("Restore it from the repository." if self.folder == SAMPLE_FOLDER else advice):
            rows = list(corpus.read(path))
            if "dev" not in corpus.files and split != "test":
                rows = hold_out(rows, ["dev"])[split]
            if not rows:
                raise BadFile(f"{path} holds no examples for the {split} split")
            # In a folder that the user names, another file may be meant. In our own, it is damage.
            if self.folder == download_folder().resolve() and self.origin(task, split) == "custom":
                raise BadFile(f"{path} does not have the published checksum")
        return self.parsed.setdefault((path, split), rows)

    def check(self, task: str, *splits: str) -> None:
        """Fetch and read the files now, so that a fault in one shows before any work is done."""
        for split in splits:
            rows, path = self.read(task, split), self.path(task, split)
            if self.origin(task, split) == "custom":
                warn(
                    f"{path} is not the published file; using its {len(rows)} examples as they are. "
                    f"If it is damaged, delete it to have it downloaded from {CORPORA[task].address}{path.name}"
                )

    def n_left_out(self, split: str) -> int:
        """Published splits are scored as they are."""
        return 0

    def grading(self, task: str) -> Grading:
        """Answers are never held to a set of labels: that would hide forgetting."""
        return Grading(CORPORA[task].metrics)
