"""One solution of the guide's exercise: paste this under lamol.py's own lifelong(). EWC is Kirkpatrick et al. 2017."""

from data import encode_all, form_of, stable_hash
from evaluate import Learnt
from train import Journal, fit
from train import backward as answer_backward

STRENGTH = 100.0


def lifelong(model, tasks, seed=0, earlier=(), journal=Journal()):
    weights = dict(model.requires_grad_(True).named_parameters())

    def with_penalty(model, examples, dropout):
        loss, n_tokens = answer_backward(model, examples, dropout)
        for memory in (learnt.memory for learnt in earlier):
            moves = [(memory[f"need {name}"], weight - memory[f"value {name}"]) for name, weight in weights.items()]
            (STRENGTH / 2 * sum((need * move**2).sum() for need, move in moves)).backward()
        return loss, n_tokens

    for task, recipe in tasks:
        form = form_of(model, task, recipe.question_first, recipe.one_pass)
        examples = encode_all(model, form, task.examples)
        journal.begin(task.name, form)
        fit(model, examples, recipe, stable_hash(seed, task.name), journal, with_penalty)
        memory = {f"value {name}": weight.detach().clone() for name, weight in weights.items()}
        for example in (some := examples[:64]):  # the Fisher information's diagonal: a gradient's mean square
            answer_backward(model, [example])
            for name, weight in weights.items():
                memory[f"need {name}"] = memory.get(f"need {name}", 0) + weight.grad**2 / len(some)
            model.zero_grad()
        learnt = Learnt(task.name, form, None, memory)
        yield learnt
        earlier = [*earlier, learnt]
