"""Names that a release had, and where each is now, so that programs which use them keep working.

Nothing is imported until an old name is asked for. `old=new` is a name that has also changed. A parameter cannot be
forwarded, so a few released functions still call their metadata `card`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

PACKAGE = __name__.removesuffix("plumbing.moved")  # "lifelong_gpt." once installed, and empty in a checkout
TRAINING = {  # what both train.py and lamol.py offered
    "commands.evaluate": "ensure_score",
    "commands.tasks": "accept=check_inputs adjust data_now read_task",
    "data": "encode",
    "gpt2": "load_gpt2",
    "plumbing.checkpoint": "Checkpoint",
    "plumbing.stored": "Card=Metadata",
    "plumbing.table": "print_ending",
    "plumbing.workers": "my_part=shard team=workers",
}
MODULES = {  # old module -> new module -> names
    "gpt2": {"plumbing.products": "linear"},
    "plumbing.devices": {"plumbing.products": "Linear linear suits_onednn"},
    "data": {"commands.metadata": "task_form", "commands.tasks": "load subset", "plumbing.run": "AnySource"},
    "train": TRAINING | {
        "commands.evaluate": "check_retention ensure_score",
        "commands.released": "Lesson code_digest foresee learn make_card prepare statistics",
        "commands.metadata": "AnyRecipe",
        "commands.tasks": "MIN_BATCH_SIZE MIN_OWN_STEPS MIN_STEPS accept=check_inputs adjust data_now read_task",
        "commands.train": "choose_recipe learn_tasks stream",
        "data": "Example encode",
        "plumbing.adapter_run": "AdapterRun",
        "plumbing.corpora": "CORPORA",
        "plumbing.files": "tensor_digest",
        "plumbing.flags": "train_flags",
        "plumbing.process": "UserError command deferred_stop explained",
    },
    "lamol": TRAINING | {
        "commands.lamol": "choose_recipe score_all stream",
        "commands.released": "foresee learn=learn_stage make_card=make_stage_card prepare=prepare_stage "
        "real_examples replay sampled_examples",
        "commands.tasks": "accept=check_inputs adjust data_now load read_task",
        "plumbing.flags": "lamol_flags",
        "plumbing.formats": "Row",
        "plumbing.model_run": "ModelRun count_replay",
        "plumbing.process": "command",
        "train": "FAST_BY_TASK",
    },
    "evaluate": {
        "adapter": "restore",
        "commands.evaluate": "PROBE_SIZE ask check_retention ensure_score load_split print_rescored record_score "
        "rescore score summarize",
        "commands.released": "answer_as select",
        "commands.tasks": "load subset",
        "data": "encode",
        "gpt2": "load_gpt2",
        "plumbing.adapter_run": "AdapterRun",
        "plumbing.corpora": "CannotScore",
        "plumbing.devices": "pick_device",
        "plumbing.flags": "evaluate_flags",
        "plumbing.model_run": "existing_run",
        "plumbing.process": "command warn",
        "plumbing.results": "Score",
        "plumbing.run": "Run",
        "plumbing.stored": "Card=Metadata",
        "plumbing.table": "score_line",
        "route": "Router",
    },
    "ask": {
        "commands.evaluate": "ask",
        "commands.released": "answer_as any_task find_tasks",
        "gpt2": "GPT2",
        "plumbing.model_run": "ModelRun",
        "plumbing.process": "UserError",
        "plumbing.run": "Run",
        "plumbing.stored": "Card=Metadata",
        "route": "Router",
    },
    "preview": {
        "commands.metadata": "task_form",
        "commands.released": "foresee",
        "commands.tasks": "data_now load read_task",
        "data": "Example encode",
        "plumbing.corpora": "CannotScore",
        "plumbing.run": "Run",
        "plumbing.stored": "Card=Metadata",
    },
    "report": {"plumbing.markup": "markdown"},
    "route": {"commands.released": "DEPTH features statistics"},
    "plumbing.files": {"plumbing.run": "locked"},
    "plumbing.workers": {"plumbing.workers": "my_part=shard team=workers"},
}  # fmt: skip
MEMBERS = {  # class -> old name -> its new one, or that of a function or property in commands/released.py
    "Cache": {name: f"released.cache_{name}" for name in ("filled", "store", "visible")},
    "Checkpoint": {"card": "metadata"},
    "ModelRun": {"stored_cards": "stored_metadata"},
    "Run": {"cards": "metadata", "read_card": "read_metadata", "take_stock": "reconcile"}
    | {"card": "released.run_card", "overrides": "released.run_overrides"},
}


def forwarding(module: str) -> Callable[[str], Any]:
    """A module's __getattr__, which Python calls for the names that the module lacks."""
    homes = {
        name.partition("=")[0]: (home, name.rpartition("=")[2])
        for home, names in MODULES.get(module.removeprefix(PACKAGE), {}).items()
        for name in names.split()
    }

    def find(name: str) -> Any:
        if name == "__all__":  # asked for by `import *`
            return [known for known in (*vars(sys.modules[module]), *homes) if not known.startswith("_")]
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(PACKAGE + homes[name][0]), homes[name][1])

    return find


class OldMember:
    def __init__(self, new_name: str) -> None:
        self.new_name = new_name

    def stand_in(self) -> Any:
        module, _, name = self.new_name.rpartition(".")
        return module and getattr(import_module(f"{PACKAGE}commands.{module}"), name)

    def __get__(self, instance: Any, owner: type) -> Any:
        if stand_in := self.stand_in():
            return stand_in.__get__(instance, owner)
        return getattr(owner, self.new_name, self) if instance is None else getattr(instance, self.new_name)

    def __set__(self, instance: Any, value: Any) -> None:
        if isinstance(stand_in := self.stand_in(), property):
            stand_in.__set__(instance, value)
        else:
            setattr(instance, self.new_name, value)


def forward_members(owner: type) -> None:
    for old_name, new_name in MEMBERS[owner.__name__].items():
        setattr(owner, old_name, OldMember(new_name))
