"""The two sides of the benchmark. Each loads one task's trained adapters, and can train and answer with them."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from adapter import plugged_in, restore
from app.run.envelope import load_tensors
from app.run.learnt import weights_of
from app.run.older import read_card
from data import Encoded, detokenize
from evaluate import answer
from gpt2 import load_gpt2
from plumbing.hub import find_model
from plumbing.process import keep_freed_memory
from speed import KERNELS, has_bfloat16, tune
from train import AdapterRecipe, backward

CPU = torch.device("cpu")


def peer_precisions(device: torch.device) -> list[str]:
    """Mixed is autocast, with the frozen products' weights held in bfloat16."""
    return ["float32", "mixed", "bfloat16"] if has_bfloat16(device) else ["float32"]


class Side(ABC):
    model: Any

    def read(self, adapter_path: Path) -> dict[str, Tensor]:
        tensors, stored = load_tensors(adapter_path, "adapter")
        record = read_card(stored)
        assert isinstance(record.settings.recipe, AdapterRecipe)
        self.recipe, self.limit, self.labels = record.settings.recipe, record.form.answer_limit, record.form.labels
        return weights_of(tensors)

    @cached_property
    def weights(self) -> list[Tensor]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.weights, lr=0.0, fused=True)

    @abstractmethod
    def backward(self, examples: list[Encoded]) -> Tensor:
        """Add up one step's gradient, and return its loss."""

    def train(self, steps: list[list[Encoded]]) -> list[float]:
        """Whole steps, but at a rate of zero, so that every round works on the same weights. Returns the losses."""
        losses = []
        for examples in steps:
            losses.append(self.backward(examples))
            nn.utils.clip_grad_norm_(self.weights, 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return torch.stack(losses).tolist()  # which waits for all that a GPU has been given

    def trainable(self) -> int:
        return sum(weight.numel() for weight in self.weights)


class Ours(Side):
    def __init__(
        self, model_place: str, adapter_path: Path, keep_memory: bool = True, device: torch.device = CPU
    ) -> None:
        if keep_memory:
            keep_freed_memory()  # as the commands do
        self.model = tune(load_gpt2(model_place, device))
        weights = self.read(adapter_path)
        adapters = restore(self.model, weights, self.recipe.widths, self.recipe.normalize)
        self.plug = plugged_in(self.model, adapters.requires_grad_(True))
        self.plug.__enter__()  # for the life of the process

    def backward(self, examples: list[Encoded]) -> Tensor:
        return backward(self.model, examples)[0]

    def answer(self, examples: list[Encoded]) -> list[str]:
        return answer(self.model, examples, self.limit)


class Peer(Side):
    def __init__(
        self, model_place: str, adapter_path: Path, device: torch.device = CPU, precision: str = "float32"
    ) -> None:
        import adapters
        import transformers

        transformers.logging.set_verbosity_error()
        tensors = self.read(adapter_path)
        self.ours = load_gpt2(model_place, CPU)
        embedding = self.ours.wte.weight  # with ANS
        self.ours.to("meta")  # only its tokenizer is needed from here on, and its weights must not count as the peer's
        folder = find_model(model_place).paths["config.json"].parent
        self.model = transformers.GPT2LMHeadModel.from_pretrained(folder, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
        self.model.transformer.wte.weight = nn.Parameter(embedding)
        self.model.lm_head.weight = nn.Parameter(embedding[: self.ours.config.vocab_size])
        adapters.init(self.model)
        channels = self.ours.config.n_embd
        widths = self.recipe.widths
        configs = [
            adapters.BnConfig(
                mh_adapter=first, output_adapter=not first, reduction_factor=channels / width, non_linearity="relu"
            )
            for first, width in zip((True, False), widths, strict=True)
        ]
        self.model.add_adapter("task", adapters.ConfigUnion(*configs))
        self.model.train_adapter("task")
        for layer, block in enumerate(self.model.transformer.h):
            for slot, holder in (("after_attn", block.attention_adapters), ("after_mlp", block.output_adapters)):
                theirs = holder.adapters["task"]
                for part, linear in (("down", theirs.adapter_down[0]), ("up", theirs.adapter_up)):
                    linear.load_state_dict({k: tensors[f"{slot}.{layer}.{part}.{k}"] for k in ("weight", "bias")})
                if self.recipe.normalize:
                    theirs.adapter_down.insert(0, nn.LayerNorm(channels, elementwise_affine=False))
        self.device = device
        self.untrained = list(range(int(self.recipe.untrained * self.ours.config.n_layer)))
        self.model.to(device, torch.bfloat16 if precision == "bfloat16" else torch.float32)
        self.autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "mixed")
        for module in self.model.modules() if precision == "mixed" else ():
            if isinstance(module, transformers.Conv1D) or module is self.model.lm_head:
                module.bfloat16()

    def backward(self, examples: list[Encoded]) -> Tensor:
        self.model.set_active_adapters("task")
        tokens = padded([example.prompt + example.answer for example in examples], self.ours.eos, "right")
        labels = padded([[-100] * len(example.prompt) + example.answer for example in examples], -100, "right")
        mask = padded([[1] * len(example.prompt + example.answer) for example in examples], 0, "right")
        tokens, labels, mask = (part.to(self.device, non_blocking=True) for part in (tokens, labels, mask))
        with self.autocast, sdpa_kernel(KERNELS):  # as ours
            loss = self.model.train()(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def answer(self, examples: list[Encoded], batch_size: int) -> list[str]:
        self.model.set_active_adapters("task", skip_layers=self.untrained)  # which add nothing, as we skip them too
        limit = self.limit
        eos = self.ours.eos
        answers = {}
        prompts = [example.prompt for example in examples]
        order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            tokens = padded([prompts[i] for i in rows], eos, "left").to(self.device)
            mask = padded([[1] * len(prompts[i]) for i in rows], 0, "left").to(self.device)
            options = {"max_new_tokens": limit, "do_sample": False, "eos_token_id": eos, "pad_token_id": eos}
            with self.autocast, sdpa_kernel(KERNELS):
                output = self.model.eval().generate(input_ids=tokens, attention_mask=mask, **options)
            for i, new in zip(rows, output[:, tokens.size(1) :].tolist(), strict=True):
                answers[i] = detokenize(self.ours, [token for token in new if token != eos])
        return [answers[i] for i in range(len(prompts))]


def padded(rows: list[list[int]], filler: int, side: str) -> Tensor:
    return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, filler, side)
