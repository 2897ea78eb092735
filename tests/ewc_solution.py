"""One solution of the guide's exercise: paste this under lamol.py's own lifelong(). EWC is Kirkpatrick et al. 2017."""

from data import encode_all, form_of, stable_hash
from evaluate import Learnt
from train import backward as answer_backward
from train import fit

STRENGTH = 100.0


def lifelong(model, tasks, seed=0, checkpoint_of=lambda name, form: None, *_):
    weights = list(model.requires_grad_(True).parameters())
    anchors = []  # for each earlier task and weight: that weight, how much the task needs it, and its value then

    def with_penalty(model, examples, dropout):
        loss, n_tokens = answer_backward(model, examples, dropout)
        for weight, need, value in anchors:
            (STRENGTH / 2 * (need * (weight - value) ** 2).sum()).backward()
        return loss, n_tokens

    for task, recipe in tasks:
        form = form_of(model, task, recipe.question_first, recipe.one_pass)
        examples = encode_all(model, form, task.examples)
        fit(model, examples, recipe, stable_hash(seed, task.name), checkpoint_of(task.name, form), with_penalty)
        needs, some = [0] * len(weights), examples[:64]
        for example in some:  # the Fisher information's diagonal: the mean square of an example's gradient
            answer_backward(model, [example])
            needs = [need + weight.grad**2 / len(some) for need, weight in zip(needs, weights, strict=True)]
            model.zero_grad()
        anchors += [(weight, need, weight.detach().clone()) for weight, need in zip(weights, needs, strict=True)]
        yield Learnt(task.name, form, adapters=None)
