"""Under torchrun: sharing out the scripts' backward() from outside, and what the workers other than the first do."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import tiktoken
import torch
from torch import Tensor

from adapter import Adapters, plugged_in
from app.method.method import Method
from app.run.envelope import build
from data import Encoded
from gpt2 import GPT2, Config
from lamol import LamolRecipe
from lamol import backward as lamol_backward
from plumbing.devices import blank_weights
from plumbing.errors import UserError
from plumbing.workers import backward_together, from_leader, n_workers, shard, share_weights
from speed import tune
from train import backward as answer_backward


def own_part(
    model: GPT2, examples: Sequence[Encoded], dropout: float, recipe: LamolRecipe | None
) -> tuple[float, Tensor | float, int]:
    """A loss is a mean over tokens, so a worker's counts by its share of the step's."""
    if not (own := shard(examples)):
        return 0.0, 0.0, 0
    share = sum(len(example.answer) for example in own) / sum(len(example.answer) for example in examples)
    if not recipe:
        return share, *answer_backward(model, own, dropout)

    def lm_tokens(some: Sequence[Encoded]) -> float:
        """As lamol.weigh() counts them: all after GEN, and ANS by its weight."""
        return sum(len(each.prompt + each.answer) - recipe.one_pass - 1 + recipe.ans_weight for each in some)

    lm_weight = recipe.lm_weight * lm_tokens(own) / lm_tokens(examples) / share
    return share, *lamol_backward(model, own, dropout, replace(recipe, lm_weight=lm_weight))


def on_all_workers(
    model: GPT2, examples: Sequence[Encoded], dropout: float = 0.0, recipe: LamolRecipe | None = None
) -> tuple[Tensor, int]:
    """Stands for the backward() of train.py, and with a `recipe` for that of lamol.py."""
    from_leader({"seed": torch.initial_seed(), "step": [examples, dropout, recipe]})
    return backward_together(model, partial(own_part, model, examples, dropout, recipe), torch.initial_seed())


@contextmanager
def sharing_out(method: Method) -> Iterator[None]:
    if n_workers() > 1 and method.stamp:
        raise UserError(f"The workers cannot run {method.path}. Train without torchrun.")
    script = vars(method.module) if n_workers() > 1 else {}
    written: dict[str, object] = {name: script[name] for name in ("backward", "answer_backward") if name in script}
    try:
        script.update(dict.fromkeys(written, on_all_workers))
        yield
    finally:
        script.update(written)


def describe_model(model: GPT2, shape: tuple[tuple[int, int], bool] | None) -> None:
    """The leader's part, before each training."""
    if n_workers() > 1:
        learning = [name for name, weight in model.named_parameters() if weight.requires_grad]
        from_leader({"config": model.config, "eos": model.eos, "shape": shape, "learning": learning})
        share_weights(model)


def help_leader(device: torch.device) -> None:
    """A message describes a model or a step. None is the end."""
    with ExitStack() as plugged:
        while (message := from_leader()) is not None:
            if "config" in message:
                plugged.close()
                eos = {"<|endoftext|>": message["eos"]}  # steps come as tokens, so this is all that it has to know
                tokenizer = tiktoken.Encoding("unused", pat_str=".", mergeable_ranks={b" ": 0}, special_tokens=eos)
                with blank_weights():
                    model = GPT2(build(Config, message["config"]), tokenizer)
                tune(model.to(device))
                plugged.enter_context(plugged_in(model, message["shape"] and Adapters(model, *message["shape"])))
                for name, weight in model.named_parameters():
                    weight.requires_grad_(name in message["learning"])
                share_weights(model.train())
            else:
                examples, dropout, recipe = message["step"]
                step = [Encoded(**each) for each in examples], dropout, recipe and build(LamolRecipe, recipe)
                backward_together(model, partial(own_part, model, *step), message["seed"])
