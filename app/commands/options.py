"""What each command was asked to do. flags.py makes these, and its help says what each field means."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from app.store.record import OwnOptions
from app.tasks.columns import Columns
from app.tasks.names import Files
from train import AnyRecipe


@dataclass(frozen=True)
class Overrides:
    """The flags that each replace the recipe's setting of their name."""

    epochs: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    widths: tuple[int, int] | None = None
    gamma: float | None = None
    lm_weight: float | None = None
    real: bool | None = None

    def apply(self, recipe: AnyRecipe) -> AnyRecipe:
        return replace(recipe, **{name: value for name, value in asdict(self).items() if value is not None})


@dataclass(frozen=True)
class ModelOptions:
    model: str | None
    device: str | None
    top_k: int | None


@dataclass(frozen=True)
class TrainOptions(ModelOptions):
    tasks: tuple[str, ...]
    files: Mapping[str, Files]  # of the user's tasks that were given with theirs
    out: Path
    data_dir: str | None
    sample: bool
    recipe: str
    recipe_named: bool  # or else a stopped task keeps its own
    overrides: Overrides
    limit: int | None
    seed: int
    split: str
    redo: tuple[str, ...]
    columns: Columns
    own: OwnOptions
    parts: int | None
    digest: str  # by which a run knows the command that was stopped
    method: str = "adapters"
    start_from: str | None = None


@dataclass(frozen=True)
class EvaluateOptions(ModelOptions):
    run: Path
    tasks: tuple[str, ...]
    split: str | None
    route: bool
    context_only: bool
    data_dir: str | None


@dataclass(frozen=True)
class AskOptions(ModelOptions):
    run: Path
    task: str | None
    context: str | None
    file: Path | None
    question: str
    columns: Columns
    out: Path | None
    confidence: bool
    seed: int | None


@dataclass(frozen=True)
class ReportOptions:
    runs: tuple[Path, ...]
    format: str
    plots: Path | None
