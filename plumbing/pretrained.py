"""Reading a pretrained GPT-2's files: its sizes, its tokenizer and its weights."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiktoken
import torch
from torch import Tensor

from plumbing.download import Check, check_digest
from plumbing.errors import BadFile, UserError, with_advice
from plumbing.files import read_json, read_text
from plumbing.tensors import read_tensors

SIZES = ("n_layer", "n_head", "n_embd", "n_positions", "vocab_size")
# Settings that gpt2.py has no code for. Another value would give wrong logits without any error.
ASSUMED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),  # two names for one function
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}
INDEX = "model.safetensors.index.json"
# How GPT-2 splits text into words before it merges bytes.
WORDS = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
EOS_TEXT = "<|endoftext|>"
LFS_POINTER = b"version https://git-lfs"


def byte_alphabet() -> dict[str, int]:
    """vocab.json spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    if isinstance(config, dict) and (kind := config.get("model_type", "gpt2")) != "gpt2":
        raise UserError(
            f"The model in {path.parent} is not a GPT-2, but a {kind!r:.40}. "
            "Only GPT-2's architecture is built here, so give --model one such as gpt2-medium or distilgpt2."
        )
    for key in SIZES:
        if not (isinstance(config, dict) and isinstance(config.get(key), int) and config[key] > 0):
            raise BadFile(f"{path} is not a GPT-2's config: it gives no {key}")
    if config["n_embd"] % config["n_head"] or not isinstance(config.get("layer_norm_epsilon", 0.0), float):
        raise BadFile(f"{path} is not a GPT-2's config: its n_head or its layer_norm_epsilon cannot be right")
    return config


def read_vocabulary(path: Path) -> dict[str, Any]:
    if not isinstance(vocab := read_json(path), dict) or EOS_TEXT not in vocab:
        raise BadFile(f"{path} is not a GPT-2's vocabulary")
    return vocab


def merged_tokens(path: Path, lines: Iterable[str], unit: str) -> list[str]:
    """The token that each merge makes. Its two parts are bytes, or tokens that earlier merges have made."""
    tokens = set(byte_alphabet())
    merged = []
    for number, line in enumerate(lines, start=1):
        if line and not line.startswith("#version"):
            if len(parts := line.split(" ")) != 2 or not tokens.issuperset(parts):
                raise BadFile(f"{path}, {unit} {number}: expected two tokens to merge")
            tokens.add("".join(parts))
            merged.append("".join(parts))
    if not merged:
        raise BadFile(f"{path} holds no merges")
    return merged


def read_merges(path: Path) -> list[str]:
    return merged_tokens(path, read_text(path).splitlines(), "line")


def read_tokenizer(path: Path) -> tuple[dict[str, Any], list[str]]:
    """tokenizer.json holds both the vocabulary and the merges, each of which is a line or a pair."""
    try:
        bpe = read_json(path)["model"]
        lines = [merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]]
        return dict(bpe["vocab"]), merged_tokens(path, lines, "merge")
    except (KeyError, TypeError, ValueError):
        raise BadFile(f"{path} is not a GPT-2's tokenizer") from None


def read_index(path: Path) -> list[str]:
    """The files that the weights are spread over. A name with a folder in it could lead anywhere."""
    try:
        names = sorted(set(read_json(path)["weight_map"].values()))
        if all(re.fullmatch(r"\w[\w.-]*\.safetensors", name) for name in names):
            return names
    except (KeyError, TypeError, AttributeError):
        pass
    raise BadFile(f"{path} is not a list of the safetensors files beside it")


def read_weights(path: Path, sha256: str | None = None, mapped: bool = False) -> dict[str, Tensor]:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise UserError(f"{path} is Git LFS's pointer to the weights, not the weights. Run `git lfs pull` there.")
    if sha256:
        check_digest(sha256, path)
    floats = {name: tensor for name, tensor in read_tensors(path, mapped)[0].items() if tensor.is_floating_point()}
    if any(tensor.itemsize == 1 for tensor in floats.values()):  # without their scales, they would load and be wrong
        raise UserError(f"{path} has weights in 8 bits. Choose a copy of the model that has 16 or 32.")
    # torch.compile puts _orig_mod into the names of whatever it has compiled.
    return {name.replace("_orig_mod.", "").removeprefix("transformer."): tensor for name, tensor in floats.items()}


FILES: dict[str, Check] = {
    "config.json": read_config,
    "vocab.json": read_vocabulary,
    "merges.txt": read_merges,
    "model.safetensors": read_weights,
}
OTHER_FILES: dict[str, Check] = {"tokenizer.json": read_tokenizer, INDEX: read_index}


@dataclass(frozen=True)
class ModelFiles:
    paths: dict[str, Path]
    advice: str  # what to do about a damaged one
    sha256: str | None = None  # of the weights, if it is known

    def config(self) -> dict[str, Any]:
        path = self.paths["config.json"]
        with with_advice(self.advice):
            config = read_config(path)
        for key, values in ASSUMED.items():
            if config.get(key, values[0]) not in values:
                raise UserError(f"{path} has {key} = {config[key]}. Choose a model with GPT-2's own, {values[0]}.")
        return {key: config[key] for key in (*SIZES, "layer_norm_epsilon") if key in config}

    def tokenizer(self) -> tiktoken.Encoding:
        path = self.paths.get("vocab.json") or self.paths["tokenizer.json"]
        alphabet = byte_alphabet()
        with with_advice(self.advice):
            if merges_path := self.paths.get("merges.txt"):
                vocab, merged = read_vocabulary(path), read_merges(merges_path)
            else:
                vocab, merged = read_tokenizer(path)
            # tiktoken merges in the order of the token ids, so that has to be the merges' order.
            spellings = [*alphabet, *merged, EOS_TEXT]
            if vocab.keys() >= set(spellings) and vocab[EOS_TEXT] == 0:
                raise UserError(
                    f"{path} is a tokenizer of its own, in which {EOS_TEXT} has the id 0. "
                    "Only GPT-2's layout is supported, where it has the last id. Choose a model with such a tokenizer."
                )
            if vocab != {spelling: token for token, spelling in enumerate(spellings)}:
                raise BadFile(f"{path} and {merges_path or 'its merges'} do not make a GPT-2 vocabulary together")
        if len(vocab) > self.config()["vocab_size"]:
            raise UserError(f"{path} has more tokens than the vocab_size in config.json. {self.advice}")
        ranks = {bytes(alphabet[c] for c in spelling): vocab[spelling] for spelling in spellings[:-1]}
        return tiktoken.Encoding("gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={EOS_TEXT: len(ranks)})

    def weights(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """The tensors that `shapes` names, in float32 and laid out for nn.Linear."""
        path = self.paths.get(INDEX) or self.paths["model.safetensors"]
        weights = {}
        with with_advice(self.advice), ThreadPoolExecutor(1) as beside:
            checked = (
                beside.submit(check_digest, self.sha256, path) if self.sha256 else None
            )  # it takes as long as the rest
            shards = [shard for name, shard in self.paths.items() if name.endswith(".safetensors")]
            stored = {name: t for shard in shards for name, t in read_weights(shard, mapped=True).items()}
            if "lm_head.weight" in stored:  # it is tied to the embedding, so a file may have either
                stored.setdefault("wte.weight", stored.pop("lm_head.weight"))
            for name, shape in shapes.items():
                if name not in stored:
                    raise BadFile(f"{path} has no tensor {name}")
                tensor = stored.pop(name).float()
                if not tensor.sum().isfinite():
                    raise BadFile(f"{path} has a tensor {name} that is not finite")
                # OpenAI stores a linear layer as (inputs, outputs), and torch the other way round.
                tensor = tensor.T if ".c_" in name and tensor.dim() == 2 else tensor
                is_copied_later = name == "wte.weight"  # as it gets its added rows
                weights[name] = tensor if is_copied_later else tensor.clone(memory_format=torch.contiguous_format)
                if weights[name].shape != shape:
                    raise BadFile(f"{path} has a tensor {name} of another shape than config.json gives")
            if checked:
                checked.result()
        return weights
