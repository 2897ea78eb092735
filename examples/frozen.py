"""No learning at all: the pretrained model answers as it is, which shows what the backbone gives for free.

This is the zero-shot setting of Radford et al. 2019, "Language Models are Unsupervised Multitask Learners". They write
a prompt for each task. We use the form that the other methods get, so only a task's labels tell the model what to say.
"""

from collections.abc import Iterable, Iterator

from data import Task
from evaluate import Learnt
from gpt2 import GPT2
from train import AdapterRecipe, form_for


def lifelong(model: GPT2, tasks: Iterable[tuple[Task, AdapterRecipe]], seed: int = 0) -> Iterator[Learnt]:
    for task, recipe in tasks:
        yield Learnt(task.name, form_for(model, task, recipe), None)
