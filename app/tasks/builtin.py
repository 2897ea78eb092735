"""The built-in tasks, which the commands read through data.py, telling of any file that is not as published."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from app.tasks.columns import read_entries
from app.tasks.source import Grading
from app.tasks.spelling import plain_spelling
from app.tasks.splits import hold_out
from data import Example, Reader, read_split, read_sst
from evaluate import METRICS
from plumbing.console import warn
from plumbing.datasets import PUBLISHED, WAY_OUT, download_folder
from plumbing.errors import BadFile, CannotScore, with_advice
from plumbing.files import read_text, text_digest

SAMPLE_FOLDER = Path(__file__).resolve().parents[2] / "sample"
STARS = ("very negative", "negative", "neutral", "positive", "very positive")


def labelled_rows(path: Path) -> Iterator[tuple[str, str, str]]:
    """As data.csv_rows(), from a file in any form that a user's own may have."""
    for entry in read_entries(path, {"question": ""}, advice="Call them sentence and label")[1]:
        label = plain_spelling(" ".join(" ".join(entry.answers).lower().split()), is_older=True)
        yield entry.record.place, entry.context, label


def read_amazon(path: Path) -> Iterator[Example]:
    for place, sentence, label in labelled_rows(path):
        if label not in STARS or not sentence:
            raise BadFile(f"{path}, {place}: expected a sentence, and a label among {', '.join(STARS)}")
        yield Example(sentence, f"Is this sentence {', '.join(STARS[:-1])}, or {STARS[-1]}?", (label,))


@dataclass(frozen=True)
class Corpus:
    metrics: tuple[str, ...]  # the first is the one to set beside the paper's
    paper_scores: dict[str, float]  # Table 3, by method
    reader: Reader | None = None  # in place of that of data.py


CORPORA = {
    "sst": Corpus(METRICS["sst"], {"adapters": 90.88, "lamol": 90.94}, partial(read_sst, rows_of=labelled_rows)),
    "srl": Corpus(METRICS["srl"], {"adapters": 67.96, "lamol": 68.38}),
    "woz": Corpus(METRICS["woz"], {"adapters": 88.54, "lamol": 85.75}),
    "amazon": Corpus(("em",), {}, read_amazon),  # the paper's figures come from 23 times as many training reviews
}


@dataclass(frozen=True)
class DataFolder:
    """A folder with a subfolder of files for each task."""

    folder: Path
    may_download: bool = True
    parsed: dict[tuple[Path, str], list[Example]] = field(default_factory=dict)  # by file and split

    def path(self, task: str, split: str) -> Path:
        return self.folder / task / PUBLISHED[task].file(split)[0]

    def origin(self, task: str, split: str) -> str:
        """Whether a file is the `sample`'s, the `published` one however it ends its lines, or `custom`."""
        if self.folder == SAMPLE_FOLDER:
            return "sample"
        published = text_digest(read_text(self.path(task, split))) == PUBLISHED[task].file(split)[1]
        return "published" if published else "custom"

    def read(self, task: str, split: str) -> list[Example]:
        path = self.path(task, split)
        if (path, split) in self.parsed:
            return self.parsed[path, split]
        if not path.is_file() and not self.may_download:
            raise CannotScore(f"{path} is missing.")
        advice = (
            f"Mend it, or delete it to have it downloaded again from {PUBLISHED[task].address}{path.name}. {WAY_OUT}"
        )
        with with_advice("Restore it from the repository." if self.folder == SAMPLE_FOLDER else advice):
            rows = read_split(task, split, self.folder, CORPORA[task].reader)
            if "dev" not in PUBLISHED[task].files and split != "test":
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
                    f"If it is damaged, delete it to have it downloaded from {PUBLISHED[task].address}{path.name}"
                )

    def n_left_out(self, split: str) -> int:
        """Published splits are scored as they are."""
        return 0

    def untaught_rows(self, split: str) -> list[Example]:
        return []

    def grading(self, task: str) -> Grading:
        """Answers are never held to a set of labels: that would hide forgetting."""
        return Grading(CORPORA[task].metrics)
