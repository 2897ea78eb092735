"""The examples of a run's tasks, from wherever the run last found them."""

from collections.abc import Callable, Mapping

from app.store.manifest import Manifest, TaskFiles
from app.store.record import TaskRecord
from app.tasks.builtin import SAMPLE_FOLDER, DataFolder, find_data
from app.tasks.own_files import OwnFiles
from app.tasks.own_task import OwnTask
from app.tasks.source import DataStamp, Source, load
from data import Example
from plumbing.errors import CannotScore, with_advice


class TaskData:
    def __init__(
        self,
        manifest: Manifest,
        records: Mapping[str, TaskRecord],
        data_dir: str | None,
        how_to_retrain: Callable[[str], str],
    ) -> None:
        self.manifest = manifest
        self.records = records
        self.data_dir = data_dir
        self.how_to_retrain = how_to_retrain
        self.files: dict[str, OwnFiles] = {}  # by how they are read

    def source(self, task: str, sample: bool, may_download: bool = True) -> Source:
        if task in self.manifest.own:
            return self.own_task(self.manifest.own[task], self.records[task])
        if sample:
            return DataFolder(SAMPLE_FOLDER, may_download=False)
        remembered = self.manifest.folders.get(task)
        folder = find_data(self.data_dir, remembered)
        if (folder / task).is_dir() or not remembered:
            self.manifest.folders[task] = str(folder)
        return DataFolder(folder, may_download)

    def read_once(self, files: OwnFiles) -> OwnFiles:
        return self.files.setdefault(repr(files), files)

    def own_task(self, place: TaskFiles, record: TaskRecord) -> OwnTask:
        """A finished task's files, read as they were for its training."""
        labels = record.form.labels
        is_older = record.held_out is None
        files = OwnFiles(place.files, place.columns, "closed" if labels else "open", record.held_out, is_older=is_older)
        return OwnTask(self.read_once(files), None, place.part, () if is_older else labels, record.taught or ())

    def examples(self, task: str, split: str, may_download: bool = True) -> tuple[list[Example], DataStamp]:
        """A finished task is scored on the kind and amount of data that it was trained with."""
        record = self.records[task]
        source = self.source(task, record.settings.sample, may_download)
        if isinstance(source, OwnTask) and record.taught is None:  # so only the very same rows are safe to split again
            advice = f"To learn {task} from its file as that is read now, {self.how_to_retrain(task)}."
            with with_advice(advice, CannotScore, CannotScore):
                if source.fingerprint != record.fingerprint:
                    raise CannotScore(f"{source.data.files['train']} no longer gives the rows that were taught")
        return load(source, task, split, record.settings.limit)
