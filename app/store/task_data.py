"""The examples of a run's tasks, from wherever the run last found them."""

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from app.store.manifest import Manifest, TaskFiles
from app.store.record import TaskRecord
from app.store.results import Score
from app.tasks.builtin import CORPORA, SAMPLE_FOLDER, DataFolder, find_data
from app.tasks.own_files import OwnFiles, ParsedFiles
from app.tasks.own_task import OwnTask
from app.tasks.source import DataStamp, Source, load, stamp
from app.tasks.splits import input_key, subset
from data import Example
from plumbing.console import warn
from plumbing.errors import CannotScore, UserError, with_advice


class Unnamed(NamedTuple):
    examples: list[Example]
    data: DataStamp
    n_untaught: int
    n_seen: int  # which were left out


class TaskData:
    def __init__(
        self,
        manifest: Manifest,
        records: Mapping[str, TaskRecord],
        data_dir: str | None,
        how_to_retrain: Callable[[str], str],
        share_weights: bool,
    ) -> None:
        self.manifest = manifest
        self.records = records
        self.data_dir = data_dir
        self.how_to_retrain = how_to_retrain
        self.share_weights = share_weights
        self.to_come: dict[str, Collection[str]] = {}  # by a task that the command is yet to learn: its taught_to()
        self.built_in: dict[tuple[Path, str], list[Example]] = {}  # so that a command parses each file once
        self.parsed: ParsedFiles = {}
        self.files: dict[str, OwnFiles] = {}  # by how they are read

    def source(self, task: str, sample: bool, may_download: bool = True) -> Source:
        if task in self.manifest.own:
            return self.own_task(task, self.manifest.own[task])
        if sample:
            return DataFolder(SAMPLE_FOLDER, False, self.built_in)
        remembered = self.manifest.folders.get(task)
        folder = find_data(self.data_dir, remembered)
        if (folder / task).is_dir() or not remembered:
            self.manifest.folders[task] = str(folder)
        return DataFolder(folder, may_download, self.built_in)

    def read_once(self, files: OwnFiles) -> OwnFiles:
        return self.files.setdefault(repr(files), replace(files, parsed=self.parsed))

    def other_parts(self, task: str, place: TaskFiles, leaving: Collection[str] = ()) -> dict[int, tuple[str, ...]]:
        """By their numbers, the labels of the finished parts that were cut along with this one."""
        if not place.part:
            return {}
        own_number, n_parts = place.part
        names = {n: f"{task.rpartition('-')[0]}-{n}" for n in range(1, n_parts + 1) if n != own_number}
        return {
            number: self.records[name].form.labels
            for number, name in names.items()
            if name in self.records and name in self.manifest.own and name not in leaving
            if self.manifest.own[name].part == (number, n_parts)
        }

    def own_task(self, task: str, place: TaskFiles) -> OwnTask:
        """A finished task's files, read as they were for its training."""
        record = self.records[task]
        labels = record.form.labels
        files = OwnFiles(place.files, place.columns, "closed" if labels else "open", record.held_out)
        files = self.read_once(replace(files, reading=record.reading))
        if files.is_older:  # its part goes by the order of the labels in a file that has to stay the same
            return OwnTask(files, None, place.part)
        return OwnTask(files, None, place.part, labels, record.taught or (), self.other_parts(task, place))

    def taught_to(self, task: str) -> Collection[str]:
        """The input_key() of each example in a task's own training."""
        if task in self.to_come:
            return self.to_come[task]
        if (taught := self.records[task].taught) is not None:
            return taught
        with suppress(CannotScore):
            return {input_key(example) for example in self.examples(task, "train", may_download=False)[0]}
        return ()

    def others(self, task: str, among: Iterable[str]) -> list[str]:
        """The tasks that may have taught one of its inputs. Among the built-in ones, no two share any."""
        return [other for other in among if other != task and not {task, other} <= CORPORA.keys()]

    def taught_elsewhere(self, task: str) -> set[str]:
        """The same, of all else that its weights have seen. Or are about to, so that all stages score the same rows."""
        others = self.others(task, {*self.records, *self.to_come}) if self.share_weights else []
        return set(self.records[task].inherited or ()).union(*map(self.taught_to, others))

    def examples(self, task: str, split: str, may_download: bool = True) -> tuple[list[Example], DataStamp]:
        """A finished task is scored on the kind and amount of data that it was trained with."""
        record = self.records[task]
        source = self.source(task, record.settings.sample, may_download)
        if isinstance(source, OwnTask) and record.taught is None:  # so only the very same rows are safe to split again
            advice = f"To learn {task} from its file as that is read now, {self.how_to_retrain(task)}."
            with with_advice(advice, CannotScore, CannotScore):
                if source.fingerprint != record.fingerprint:
                    raise CannotScore(f"{source.data.files['train']} no longer gives the rows that were taught")
        return self.load(source, task, split)

    def load(self, source: Source, task: str, split: str) -> tuple[list[Example], DataStamp]:
        taught = () if split == "train" else self.taught_elsewhere(task)
        return load(source, task, split, self.records[task].settings.most_rows(split), taught)

    def n_left_out(self, task: str, split: str) -> int:
        """The examples that are never scored, since the weights were taught them."""
        source = self.source(task, self.records[task].settings.sample)
        taught = self.taught_elsewhere(task)
        n_elsewhere = sum(input_key(example) in taught for example in source.read(task, split)) if taught else 0
        return source.n_left_out(split) + n_elsewhere

    def unseen(self, task: str, examples: list[Example], context_only: bool) -> list[Example]:
        """With no task named, an input can go to any task, and the router has seen what each was taught."""
        for other in self.others(task, {*self.records, *self.to_come}):
            taught = set(self.taught_to(other))
            supplied = (self.records[other].form.question or "") if other in self.records else ""
            forms = [(e, replace(e, question=supplied) if context_only or not e.question else e) for e in examples]
            examples = [example for example, put in forms if taught.isdisjoint(map(input_key, (example, put)))]
        if not examples:
            raise CannotScore(f"All scored inputs of {task} are taught in another task. Give it rows of its own.")
        return examples

    def unnamed_examples(self, task: str, split: str, context_only: bool = False) -> Unnamed:
        """To score with no task named. A part also gets some of the rows whose label is in no part."""
        named, data = self.examples(task, split)
        examples = self.unseen(task, named, context_only)
        source = self.source(task, self.records[task].settings.sample)
        untaught = source.untaught_rows(split) if isinstance(source, OwnTask) else []
        untaught = subset(untaught, math.ceil(len(untaught) * len(named) / len(source.read(task, split))))
        rows = examples + untaught
        return Unnamed(rows, stamp(data.origin, rows), len(untaught), len(named) - len(examples))

    def known_splits(self, source: Source, task: str, score: Score | None) -> set[str]:
        """Those in which a source has just the rows that the task was taught, or last scored on."""
        record = self.records[task]
        known = set()
        with suppress(UserError):
            is_taught = source.grading(task).fingerprint == record.fingerprint
            if is_taught and self.load(source, task, "train")[1].sha256 == record.trained_on.sha256:
                known.add("train")
            if score and self.load(source, task, score.setup.split)[1].sha256 == score.data.sha256:
                known.add(score.setup.split)
        return known

    def follow_run(self, scores: Mapping[str, Score]) -> None:
        """A run that was copied or moved goes on with the files beside it, but only if it knows them by their rows."""
        manifest = self.manifest
        followed: dict[str, str] = {}  # from where a file was
        for task, place in manifest.own.items():
            moved = {split: manifest.beside_the_run(file) for split, file in place.files.items()}
            if moved == place.files or task not in self.records:
                continue
            score = scores.get(task)
            known = self.known_splits(self.own_task(task, replace(place, files=moved)), task, score)
            known |= {"train" for split in known if split not in moved}  # which it was held out of
            for split, file in place.files.items():
                is_scored = score and split == score.setup.split
                if (split if is_scored else "train") in known:
                    followed[file] = moved[split]
                elif moved[split] != file:
                    warn(
                        f"{task} keeps to {file}, since {moved[split]} has other rows. To use that, name it in --tasks"
                    )
            files = {split: followed.get(file, file) for split, file in place.files.items()}
            manifest.own[task] = replace(place, files=files)
        for task, place in manifest.pending.items():  # whose checkpoint refuses other rows
            gone = {file: manifest.beside_the_run(file) for file in place.files.values() if not os.path.exists(file)}
            files = {split: (gone | followed).get(file, file) for split, file in place.files.items()}
            manifest.pending[task] = replace(place, files=files)
        for task, folder in manifest.folders.items():
            if (beside := manifest.beside_the_run(folder)) != folder and task in self.records:
                score = scores.get(task)
                known = self.known_splits(DataFolder(Path(beside), False, self.built_in), task, score)
                manifest.folders[task] = beside if len(known) == 1 + bool(score) else folder
