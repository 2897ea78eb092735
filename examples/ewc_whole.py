"""EWC on all of GPT-2, with no adapters (Kirkpatrick et al. 2017). It solves the guide's last exercise.

Paste it under lamol.py's own lifelong(). The run folder then stores each task's memory, twice the model's size.
"""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from data import Encoded, Task, encode_all, form_of
from evaluate import Learnt
from gpt2 import GPT2
from train import Journal, Recipe, fit
from train import backward as answer_backward  # lamol.py has a backward of its own

STRENGTH = 100.0


def lifelong(
    model: GPT2,
    tasks: Iterable[tuple[Task, Recipe]],
    seed: int = 0,
    earlier: Sequence[Learnt] = (),
    journal: Journal = Journal(),
) -> Iterator[Learnt]:
    weights = dict(model.requires_grad_(True).named_parameters())

    def with_springs(model: GPT2, examples: Sequence[Encoded], dropout: float) -> tuple[Tensor, int]:
        for old in earlier:
            for name, weight in weights.items():
                moved = weight - old.memory[f"value {name}"]
                (STRENGTH / 2 * (old.memory[f"need {name}"] * moved**2).sum()).backward()
        return answer_backward(model, examples, dropout)

    for task, recipe in tasks:
        form = form_of(model, task, recipe.question_first)
        examples = encode_all(model, form, task.examples)
        journal.begin(task.name, form)
        fit(model, examples, recipe, seed, journal, with_springs)
        memory = {f"value {name}": weight.detach().clone() for name, weight in weights.items()}
        for example in (some := examples[:64]):  # the Fisher information's diagonal: a gradient's mean square
            answer_backward(model, [example])
            for name, weight in weights.items():
                assert weight.grad is not None
                memory[f"need {name}"] = memory.get(f"need {name}", 0) + weight.grad**2 / len(some)
            model.zero_grad()
        learnt = Learnt(task.name, form, None, memory)
        yield learnt
        earlier = [*earlier, learnt]
