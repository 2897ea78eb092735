"""A run of the paper's method: one file in `adapters/` for each task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn

from plumbing.checkpoint import Checkpoint
from plumbing.corpora import CannotScore
from plumbing.files import with_advice
from plumbing.process import UserError, explained
from plumbing.run import Run
from plumbing.stored import Metadata, load_tensors, save_tensors

ROUTE = "route."  # starts the names of the tensors that are statistics for route.py, not weights


def weights_of(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(ROUTE)}


class AdapterRun(Run):
    def __init__(self, folder: Path, data_dir: str | None = None) -> None:
        super().__init__(folder, data_dir, "adapters")

    def weights_path(self, task: str) -> Path:
        return self.folder / "adapters" / f"{task}.safetensors"

    def learnt(self) -> list[str]:
        paths = self.folder.glob("adapters/*.safetensors")
        return sorted(path.stem for path in paths if not path.name.startswith("."))

    def read_adapter(self, task: str) -> tuple[dict[str, Tensor], Metadata]:
        with with_advice(f"Restore it from a copy, delete it, or train it again with --redo {task}."):
            return load_tensors(self.weights_path(task), "adapter")

    def load_file(self, task: str) -> tuple[dict[str, Tensor], Metadata]:
        self.require(task)
        tensors, metadata = self.read_adapter(task)
        self.check_backbone(task, metadata)
        if self.metadata.get(task, metadata) != metadata:
            path = self.weights_path(task)
            raise UserError(f"{path} was replaced while this command ran. Run it again to score the new file.")
        return tensors, metadata

    def load_adapter(self, task: str) -> tuple[dict[str, Tensor], Metadata]:
        tensors, metadata = self.load_file(task)
        return weights_of(tensors), metadata

    @contextmanager
    def must_fit(self, task: str) -> Iterator[None]:
        """Around giving a task's tensors to modules, which a reader may have edited since."""
        try:
            with explained():
                yield
        except RuntimeError:
            path = self.weights_path(task)
            raise CannotScore(f"{path} does not fit adapter.py. Train it with --redo {task}.") from None

    def restore(self, model: nn.Module) -> None:
        """They share the backbone as it is."""

    def route_statistics(self) -> dict[str, dict[str, Tensor]]:
        return {
            task: {name.removeprefix(ROUTE): t for name, t in self.load_file(task)[0].items() if name.startswith(ROUTE)}
            for task in self.metadata
        }

    def read_metadata(self, task: str) -> Metadata:
        return self.read_adapter(task)[1]

    def how_to_retrain(self, task: str) -> str:
        return f"add --redo {task}"

    def unfinished(self, tasks: Sequence[str], redo: Sequence[str]) -> list[str]:
        return [task for task in tasks if task in redo or task not in self.learnt()]

    def save_adapter(self, weights: dict[str, Tensor], statistics: dict[str, Tensor], checkpoint: Checkpoint) -> None:
        tensors = weights | {ROUTE + name: tensor for name, tensor in statistics.items()}
        path = self.weights_path(checkpoint.metadata["task"])
        self.finish([save_tensors(path, "adapter", tensors, checkpoint.metadata)], checkpoint)
