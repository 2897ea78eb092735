"""A task's card: how and on what it was trained. It is stored with the weights, and never changes."""

import ast
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from app.method.method import ADAPTERS, MethodStamp
from app.run.envelope import Json, build, without_none
from app.tasks.builtin import CORPORA
from app.tasks.own_files import READING
from app.tasks.source import DataStamp
from data import Form
from lamol import LamolRecipe
from train import AdapterRecipe, Recipe

# The fields of a recipe that each switch something on, and their values where a method takes no notice of them.
OFF: Json = {"question_first": False, "question_twice": False, "untrained": 0.0, "steps": None}
# By the start of their digest, which alone says which backbone it is. A name is only shown.
BACKBONES = {"2d363cd98ff7": "gpt2", "ec53810cb9bd": "gpt2-medium", "9fe2bdf96b1b": "distilgpt2"}


def short(digest: str) -> str:
    return digest[:12]


@dataclass(frozen=True)
class OwnOptions:
    """The flags that are for users' own tasks alone. None leaves it to the data."""

    labels: str | None = None
    metric: str | None = None
    answer_tokens: int | None = None

    def updated(self, flags: "OwnOptions") -> "OwnOptions":
        return replace(self, **without_none(asdict(flags)))


@dataclass(frozen=True)
class Settings:
    """All that a command decides about one task's training."""

    recipe_name: str
    recipe: Recipe
    sample: bool
    limit: int | None
    seed: int
    start_from: str | None = None
    own: OwnOptions | None = None
    draw: int | None = None
    by_data: tuple[str, ...] = ()  # for a draw: the fields of the recipe that were left to its data
    method_settings: Mapping[str, Any] = field(default_factory=dict)  # what followed the colon in --method
    vote: bool = True  # whether the router has a say in the task's labels, where it has those and there is a router
    unused: tuple[str, ...] | None = None  # the fields of the recipe that a method's file does not read
    others: Mapping[str, object] = field(default_factory=dict)  # such as the fields that a method adds to its recipe

    @staticmethod
    def read(stored: Json) -> "Settings":
        kind = AdapterRecipe if "widths" in stored else LamolRecipe if "gamma" in stored else Recipe
        typed = {
            "recipe_name": stored["recipe"],
            "recipe": build(kind, stored),
            "own": build(OwnOptions, stored) if "metric" in stored else None,
            "method_settings": {key: ast.literal_eval(text) for key, text in stored.get("method_settings", {}).items()},
        }
        known = build(Settings, stored | typed)
        return replace(known, others={key: stored[key] for key in sorted(stored.keys() - known.stored())})

    def without(self, unused: Collection[str]) -> "Settings":
        recipe = replace(self.recipe, **{key: value for key, value in OFF.items() if key in unused})
        return replace(self, recipe=recipe, unused=tuple(sorted(unused)))

    def stored(self) -> Json:
        flat = {"recipe": self.recipe_name, "sample": self.sample, "limit": self.limit, "seed": self.seed}
        texts = {key: repr(value) for key, value in sorted(self.method_settings.items())}  # JSON has no tuples
        flat |= without_none({"start_from": self.start_from, "draw": self.draw})
        flat |= without_none({"by_data": list(self.by_data) or None, "method_settings": texts or None})
        flat |= ({} if self.vote else {"vote": False}) | ({} if self.unused is None else {"unused": list(self.unused)})
        # These two are written only if they are on.
        recipe = {key: v for key, v in asdict(self.recipe).items() if v or key not in ("question_twice", "steps")}
        return flat | recipe | (asdict(self.own) if self.own else {}) | dict(self.others)

    def differences(self, new: "Settings", new_is: str = "now") -> list[str]:
        before, after = self.stored(), new.stored()
        moot = {"unused", *(self.unused or ()), *(new.unused or ())}
        changed = [
            key
            for key in after | before
            if key not in moot and json.dumps(before.get(key)) != json.dumps(after.get(key))
        ]
        return [f"{key} {json.dumps(before.get(key))} ({new_is} {json.dumps(after.get(key))})" for key in changed]

    def recipe_like(self, usual: Recipe) -> Any:
        """With the fields that a method's own class adds."""
        return build(type(usual), self.stored())

    @property
    def is_small(self) -> bool:
        """Whether a task's own file has its weights in 16 bits, and the router's statistics are in their short form."""
        return self.recipe_name == "small"

    @property
    def shape(self) -> tuple[tuple[int, int], bool] | None:
        """What adapter.restore() needs to know. None if the recipe is not one for adapters."""
        recipe = vars(self.recipe)
        return (recipe["widths"], recipe["normalize"]) if "widths" in recipe else None


@dataclass(frozen=True)
class ReplayCount:
    wanted: int
    kept: int
    by_task: Mapping[str, int]


@dataclass(frozen=True)
class Size:
    """The first four are in parameters."""

    n_layer: int
    in_blocks: int
    in_all: int
    added: int = 0  # by the task's adapters
    kept_bytes: int | None = None  # how much the task has added to all that the method keeps beside the stock model
    router_bytes: int | None = None  # the part of that which is the router's
    has_model: bool | None = None  # whether what is kept takes the stock model's place
    steps: int | None = None


@dataclass(frozen=True)
class Card:
    task: str
    backbone: str
    backbone_sha256: str
    settings: Settings
    trained_on: DataStamp
    form: Form
    metrics: tuple[str, ...]
    needs_question: bool
    sha256: str = ""  # of the weights and all the rest, once they are stored
    fingerprint: str | None = None  # see Grading
    held_out: tuple[str, ...] | None = None  # the splits that came out of a user's training file
    taught: tuple[str, ...] | None = None  # the input_key() of each example that it was trained on
    inherited: tuple[str, ...] | None = None  # the same, of the tasks that it started from or builds on
    reading: int = READING
    code: str | None = None  # the digest of the six scripts, and after a colon that of the method's files
    added_code: str | None = None  # that of route.py and speed.py
    method: MethodStamp | None = None
    size: Size | None = None
    memory: tuple[str, ...] | None = None  # the names in Learnt.memory, in their order
    shares_weights: bool = False  # whether learning it may have changed what the earlier tasks use
    builds_on: Mapping[str, str] = field(default_factory=dict)  # the sha256 of each task whose modules it holds
    borrowed: Mapping[str, list[str]] = field(default_factory=dict)  # by such a tensor: that task, and its name there
    longest: int | None = None  # the last two are LAMOL's: the tokens in its longest example
    replay: ReplayCount | None = None

    @property
    def trained_by(self) -> str:
        return f"{self.code}/{self.added_code}"

    @property
    def method_name(self) -> str:
        """For a task that has a file of its own."""
        return self.method.name if self.method else ADAPTERS

    @property
    def has_users_text(self) -> bool:
        """In its examples, and so in its form, its answers and its weights."""
        has_own_source = self.settings.start_from not in (None, *CORPORA) or bool(self.inherited)
        return self.trained_on.is_private or has_own_source

    def differences(self, new: "Card") -> list[str]:
        """What it was trained with, where that is not what is asked for now."""
        found = self.settings.differences(new.settings)
        found += ["other data"] * (self.trained_on.sha256 != new.trained_on.sha256)
        return found + [f"backbone {self.backbone}"] * (short(self.backbone_sha256) != short(new.backbone_sha256))

    @staticmethod
    def read(stored: Json) -> "Card":
        kinds = {"trained_on": DataStamp, "method": MethodStamp, "replay": ReplayCount, "size": Size}
        typed = {key: build(kind, stored[key]) for key, kind in kinds.items() if key in stored}
        form = build(Form, stored | {"labels": stored["labels"] or ()})
        return build(Card, stored | typed | {"settings": Settings.read(stored["settings"]), "form": form})

    def stored(self) -> Json:
        """The form's fields stand among the card's own."""
        cut = {"cut_middle": True, "whole_characters": True}  # as Form.shorten() does it
        form = cut | asdict(self.form) | {"labels": self.form.labels or None}
        return form | without_none(asdict(self) | {"form": None, "settings": self.settings.stored()})
