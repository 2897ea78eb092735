"""The files of weights, each with its tasks' cards. Writing one is the single step that makes a task finished."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from app.method.calling import Tensors, place_in_memory, state_of
from app.method.method import Method
from app.run.card import Card
from app.run.envelope import Json, checksum, load_tensors, save_tensors, with_checksum
from app.run.learnt import (
    MODULES,
    ROUTE,
    as_learnt,
    blank_modules,
    check_read_back,
    prefixed,
    remembered,
    tie,
    under,
    weights_of,
)
from app.run.older import read_card
from evaluate import Learnt
from gpt2 import GPT2
from plumbing.errors import CannotScore, UserError, with_advice
from plumbing.tensors import tensor_digest

MODEL_FILE = "model.safetensors"
Announce = Callable[[Sequence[Card]], None]  # is told the new cards, with their digests, before they are written
Lender = Callable[[str], Tensors]  # gives the weights of a task that another builds on


def n_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def with_growth(card: Card, added: int, kept_bytes: int, router_bytes: int, has_model: bool = False) -> Card:
    assert card.size
    size = replace(card.size, added=added, kept_bytes=kept_bytes, router_bytes=router_bytes, has_model=has_model)
    return replace(card, size=size)


def halved(modules: nn.Module, names: Collection[str]) -> Tensors:
    """Those weights in 16 bits. The modules are rounded too, so that whatever uses them next has what is stored."""
    weights = {name: w for name, w in modules.named_parameters(remove_duplicate=False) if name in names}
    halves = {name: weight.detach().half() for name, weight in weights.items()}
    for name, half in halves.items():
        weights[name].detach().copy_(half)
    return halves


def makers(cards: Mapping[str, Card], users: Sequence[Card]) -> list[Card]:
    """Of some modules: the tasks that they build on, in their order, and then those that use them."""
    return [card for task, card in cards.items() if task in users[0].builds_on] + list(users)


class AdapterFiles:
    """One file for each task, as long as no task has changed what another uses."""

    has_router = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cards: dict[str, Card] = {}

    def path(self, task: str) -> Path:
        return self.folder / "adapters" / f"{task}.safetensors"

    def tasks(self) -> list[str]:
        paths = self.folder.glob("adapters/*.safetensors")
        return sorted(path.stem for path in paths if not path.name.startswith("."))

    def load(self, task: str, verify: bool = True) -> tuple[Tensors, Json]:
        with with_advice(f"Restore it from a copy, delete it, or train it again with --redo {task}."):
            tensors, stored = load_tensors(self.path(task), "adapter", verify)
        if task in self.cards and self.cards[task].sha256 != stored["sha256"]:
            raise UserError(
                f"{self.path(task)} was replaced while this command ran. Run it again to score the new file."
            )
        return tensors, stored

    def card(self, task: str, verify: bool = True) -> Card:
        """Whoever does not `verify` it leaves the checksum until the task is used."""
        if not verify:
            with suppress(UserError, KeyError, TypeError, AttributeError, ValueError, SyntaxError):
                return read_card(self.load(task, verify=False)[1])
        return read_card(self.load(task)[1])  # which names any damage

    def learnt(self, model: GPT2, method: Method, task: str, lender: Lender | None = None) -> Learnt:
        card, tensors = self.cards[task], self.load(task)[0]
        lent = {owner: lender(owner) if lender else self.load(owner)[0] for owner in card.builds_on}
        borrowed = {name: lent[owner][theirs] for name, (owner, theirs) in card.borrowed.items()}
        try:
            modules = blank_modules(model, method, makers(self.cards, [card]), weights_of(tensors) | borrowed)
        except CannotScore as error:
            raise CannotScore(f"{self.path(task)} {error}. Train it with --redo {task}.") from None
        tie(modules, borrowed)
        rest = {name: tensors[name].to(model.device) for name in tensors.keys() - weights_of(tensors) if "/" in name}
        return as_learnt(method, card, modules, rest, card.memory or ())

    def statistics(self, task: str) -> Tensors:
        return under(ROUTE, self.load(task)[0])

    def save(
        self, model: GPT2, method: Method, card: Card, learnt: Learnt, statistics: Tensors, announce: Announce
    ) -> list[Card]:
        assert learnt.adapters is not None
        check_read_back(model, method, makers(self.cards, [card]), learnt)
        own = {name: tensor for name, tensor in state_of(learnt).items() if name not in card.borrowed}
        own |= halved(learnt.adapters, own) if card.settings.is_small else {}
        tensors = own | remembered(learnt) | prefixed(ROUTE, statistics)
        added = sum(weight.numel() for name, weight in learnt.adapters.named_parameters() if name in own)
        card = with_growth(card, added, n_bytes(tensors), n_bytes(statistics))
        stored = with_checksum(tensor_digest(tensors), card.stored())
        announce(saved := [replace(card, sha256=stored["sha256"])])
        save_tensors(self.path(card.task), "adapter", tensors, stored, card.has_users_text)
        return saved

    def how_to_retrain(self, task: str) -> str:
        is_built_on = any(task in card.builds_on for card in self.cards.values())
        return "give --out another folder" if is_built_on else f"add --redo {task}"


class ModelFile:
    """One file for all tasks, where they share something that later ones change: the model, or some modules."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / MODEL_FILE
        self.cards: dict[str, Card] = {}
        self.learnts: dict[str, Learnt] = {}  # the very objects that the method has, and may go on to change
        self.routing: dict[str, Tensors] = {}  # by task, if the tasks do not all have the same modules
        self.tensors: Tensors = {}  # until they are handed to a model
        self.layout: Json = {}
        if self.file.exists():
            with with_advice("Restore it from a copy, or use another run folder."):
                self.tensors, self.layout = load_tensors(self.file, "model")
            self.cards = {card["task"]: read_card(card, in_one_file=True) for card in self.layout.pop("cards")}
            routing = {task: under(f"{ROUTE}{task}/", self.tensors) for task in self.cards}
            self.routing = {task: statistics for task, statistics in routing.items() if statistics}
        self.n_bytes = n_bytes(self.tensors)  # as it was last stored

    @property
    def has_router(self) -> bool:
        return bool(self.routing)

    def hand_weights_to(self, model: GPT2, method: Method) -> None:
        """All is then as it was when it was stored: also what was one tensor, and what was frozen."""
        if weights := {name: self.tensors.pop(name) for name in weights_of(self.tensors)}:
            model.load_state_dict(weights)
        tensors = {name: tensor.to(model.device) for name, tensor in self.tensors.items()}
        live = model.state_dict(keep_vars=True)
        tensors |= {name: (live | tensors)[first].detach() for name, first in self.layout.get("ties", {}).items()}
        owners = self.layout.get("owners", {})
        modules: dict[str | None, nn.Module] = {}
        for owner in dict.fromkeys(owners.values()):
            users = [card for task, card in self.cards.items() if owners.get(task) == owner]
            weights = under(prefix := f"{MODULES}{owner}/", tensors)
            try:
                modules[owner] = blank_modules(model, method, makers(self.cards, users), weights)
            except CannotScore as error:
                raise UserError(f"{self.file} {error}. Undo the edit, or train in another folder.") from None
            tie(modules[owner], weights)
            live |= prefixed(prefix, modules[owner].state_dict(keep_vars=True))
        for name in self.layout.get("learning", ()):
            live[name].requires_grad_(True)
        for task, card in self.cards.items():
            names = self.layout.get("memory", {}).get(task, card.memory or ())
            self.learnts[task] = as_learnt(method, card, modules.get(owners.get(task)), tensors, names)
        self.tensors = {}

    def path(self, task: str) -> Path:
        return self.file

    def tasks(self) -> list[str]:
        return list(self.cards)

    def card(self, task: str, verify: bool = True) -> Card:
        return self.cards[task]

    def learnt(self, model: GPT2, method: Method, task: str, lender: Lender | None = None) -> Learnt:
        return self.learnts[task]

    def statistics(self, task: str) -> Tensors:
        return self.routing[task]

    def gather(self, model: GPT2, method: Method, cards: Mapping[str, Card], is_stock: bool) -> Tensors:
        """Every task as it is by now, and each tensor once. The layout says how they belong together."""
        tensors = {} if is_stock else model.state_dict(keep_vars=True)
        users: dict[nn.Module, list[str]] = {}
        for task, learnt in self.learnts.items():
            if learnt.adapters is not None:
                users.setdefault(learnt.adapters, []).append(task)
        for tasks in users.values():
            check_read_back(model, method, makers(cards, [cards[task] for task in tasks]), self.learnts[tasks[-1]])
            tensors |= prefixed(f"{MODULES}{tasks[0]}/", state_of(self.learnts[tasks[-1]]))
        learning = [name for name, tensor in tensors.items() if tensor.requires_grad]
        for task, learnt in self.learnts.items():
            tensors |= remembered(learnt) | prefixed(f"{ROUTE}{task}/", self.routing.get(task, {}))
        first_names: dict[object, str] = {}
        firsts = {name: first_names.setdefault(place_in_memory(tensor), name) for name, tensor in tensors.items()}
        self.layout = {
            "method": method.name,
            "owners": {task: tasks[0] for tasks in users.values() for task in tasks},
            "ties": {name: first for name, first in firsts.items() if name != first},
            "learning": learning,
            "memory": {task: list(learnt.memory) for task, learnt in self.learnts.items()},
        }
        return {name: tensors[name] for name in first_names.values()}

    def save(self, model: GPT2, method: Method, new: Sequence[Card], is_stock: bool, announce: Announce) -> list[Card]:
        """The `new` tasks have to be among `learnts` already."""
        tensors = self.gather(model, method, self.cards | {card.task: card for card in new}, is_stock)
        weights = [w for each in self.learnts.values() if each.adapters is not None for w in each.adapters.parameters()]
        added = sum({place_in_memory(weight): weight.numel() for weight in weights}.values())
        added -= sum(card.size.added for card in self.cards.values() if card.size)
        router_bytes = sum(map(n_bytes, self.routing.values()))
        router_bytes -= sum(card.size.router_bytes or 0 for card in self.cards.values() if card.size)
        digest = tensor_digest(tensors)
        first, *rest = new
        grown = [
            with_growth(first, added, n_bytes(tensors) - self.n_bytes, router_bytes, not is_stock),
            *(with_growth(card, 0, 0, 0, not is_stock) for card in rest),
        ]
        announce(saved := [replace(card, sha256=checksum(digest, card.stored())) for card in grown])
        cards = [*(self.cards | {card.task: card for card in saved}).values()]
        stored = with_checksum(digest, self.layout | {"cards": [card.stored() for card in cards]})
        save_tensors(self.file, "model", tensors, stored, any(card.has_users_text for card in cards))
        self.n_bytes = n_bytes(tensors)
        return saved

    def how_to_retrain(self, task: str) -> str:
        return "give --out another folder"


def has_weights(folder: Path) -> bool:
    return (folder / MODEL_FILE).exists() or bool(AdapterFiles(folder).tasks())
