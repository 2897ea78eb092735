"""Reading a run's tasks from their files, which happens only where a command trains on them or names them."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from app.run.facts import Place
from app.run.folder import Run
from app.run.texts import Rows
from app.tasks.builtin import CORPORA, SAMPLE_FOLDER, DataFolder
from app.tasks.own_files import OwnFiles, ParsedFiles, ScoredFile
from app.tasks.own_task import OwnTask
from app.tasks.source import Source, load
from app.tasks.splits import input_key
from data import Example
from plumbing.console import listed, warn
from plumbing.datasets import find_data
from plumbing.errors import CannotScore, with_advice


def whole_name(part: str) -> str:
    return part.rpartition("-")[0]


class Sources:
    def __init__(self, run: Run, data_dir: str | None = None) -> None:
        self.run = run
        self.data_dir = data_dir
        self.examples: dict[tuple[Path, str], list[Example]] = {}  # so that a command parses each file once
        self.parsed: ParsedFiles = {}
        self.files: dict[str, OwnFiles] = {}  # by how they are read

    def built_in(self, task: str, sample: bool, may_download: bool = True) -> DataFolder:
        if sample:
            return DataFolder(SAMPLE_FOLDER, False, self.examples)
        place = self.run.place(task, is_under_way=task in self.run.redo)
        return DataFolder(find_data(self.data_dir, place.folder if place else None), may_download, self.examples)

    def read_once(self, files: OwnFiles) -> OwnFiles:
        return self.files.setdefault(repr(files), replace(files, parsed=self.parsed))

    def other_parts(self, task: str, place: Place, leaving: Collection[str] = ()) -> dict[int, tuple[str, ...]]:
        """By their numbers, the labels of the finished parts that were cut along with this one."""
        if not place.part:
            return {}
        own_number, n_parts = place.part
        names = {n: f"{whole_name(task)}-{n}" for n in range(1, n_parts + 1) if n != own_number}
        return {
            number: self.run.cards[name].form.labels
            for number, name in names.items()
            if name not in leaving and self.run.part_of(name) == (number, n_parts)
        }

    def own(self, task: str, place: Place, only: str | None = None) -> OwnTask:
        """A finished task's files, read as they were for its training. Or one file, that is `only` rows of a split."""
        card = self.run.cards[task]
        labels = card.form.labels
        files = OwnFiles(
            place.files, place.columns, "closed" if labels else "open", card.held_out, reading=card.reading
        )
        files = self.read_once(ScoredFile(**vars(files), split=only, known=labels) if only else files)
        if files.is_older:  # its part goes by the order of the labels in a file that has to stay the same
            return OwnTask(files, None, place.part)
        return OwnTask(files, None, place.part, labels, card.taught or (), self.other_parts(task, place))

    def named(self, task: str, place: Place, split: str) -> OwnTask:
        """A lone file is split as in training if it is the training file, and otherwise all of it is to be scored."""
        card = self.run.cards[task]
        if len(place.files) > 1 or card.taught is None:
            return self.own(task, place)
        whole = self.own(task, place, only=split)
        n_taught = len(set(map(input_key, whole.data.splits[split])).intersection(card.taught))
        return self.own(task, place) if split in (card.held_out or ()) and 2 * n_taught >= len(card.taught) else whole

    def last(self, task: str, may_download: bool = True) -> Source:
        """Where a finished task was last read."""
        if task in CORPORA:
            return self.built_in(task, self.run.cards[task].settings.sample, may_download)
        if not (place := self.run.place(task)):
            raise CannotScore(f"The run has none of its rows. Give evaluate.py --tasks {task}=FILE.")
        return self.own(task, place)

    def rows(self, task: str, source: Source, split: str) -> Rows:
        """Without digests of what was taught, only the very same training rows are safe to split again."""
        if isinstance(source, OwnTask) and self.run.cards[task].taught is None:
            self.training_examples(task, source)
        return Rows.of(source, task, split)

    def is_as_taught(self, task: str, source: Source) -> bool:
        card = self.run.cards[task]
        if isinstance(source, OwnTask):
            return source.fingerprint == card.fingerprint
        return load(source, task, "train", card.settings.limit)[1].sha256 == card.trained_on.sha256

    def training_examples(self, task: str, source: Source | None = None) -> list[Example]:
        source = source or self.last(task)
        advice = f"To learn {task} from its file as that is read now, {self.run.weights.how_to_retrain(task)}."
        with with_advice(advice, CannotScore, CannotScore):
            if not self.is_as_taught(task, source):
                path = source.data.files["train"] if isinstance(source, OwnTask) else f"The training file of {task}"
                raise CannotScore(f"{path} no longer gives the rows that were taught")
        return load(source, task, "train", self.run.cards[task].settings.limit)[0]

    def tell_labels_in_no_part(self, task: str, source: Source) -> None:
        is_last_part = isinstance(source, OwnTask) and source.part and source.part[0] == source.part[1]
        if isinstance(source, OwnTask) and is_last_part and (labels := source.labels_in_no_part()):
            warn(
                f"{source.data.files['train']} has {len(labels)} label(s) that no part was taught: {listed(labels)}. "
                f"To teach them, {self.run.weights.how_to_retrain(task)}"
            )
