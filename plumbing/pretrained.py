"""A pretrained GPT-2's four files: finding them, and reading them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tiktoken
from torch import Tensor

from plumbing.download import download
from plumbing.files import BadFile, cure, read_json, read_tensors, read_text
from plumbing.process import UserError, cache_home

FILES = ("config.json", "vocab.json", "merges.txt", "model.safetensors")
SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
}
SIZES = ("n_layer", "n_head", "n_embd", "n_positions", "vocab_size")
# Settings that gpt2.py has no code for. Another value would give wrong logits without any error.
ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
# How GPT-2 splits text into words before it merges bytes.
WORDS = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
EOS_TEXT = "<|endoftext|>"


def byte_alphabet() -> dict[str, int]:
    """vocab.json spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


@dataclass(frozen=True)
class ModelFiles:
    paths: dict[str, Path]
    advice: str  # what to do about a damaged one

    def config(self) -> dict[str, Any]:
        path = self.paths["config.json"]
        with cure(self.advice):
            config = read_json(path)
            for key in SIZES:
                if not (isinstance(config, dict) and isinstance(config.get(key), int) and config[key] > 0):
                    raise BadFile(f"{path} is not a GPT-2's config: it gives no {key}")
        for key, value in ASSUMED.items():
            if config.get(key, value) != value:
                raise UserError(f"{path} has {key} = {config[key]}. Choose a model with GPT-2's own, {value}.")
        return {key: config[key] for key in (*SIZES, "layer_norm_epsilon") if key in config}

    def tokenizer(self) -> tiktoken.Encoding:
        vocab_path, merges_path, alphabet = (self.paths["vocab.json"], self.paths["merges.txt"], byte_alphabet())
        with cure(self.advice):
            vocab = read_json(vocab_path)
            lines = read_text(merges_path).splitlines()
            merged = [line.replace(" ", "") for line in lines if line and not line.startswith("#version")]
            # tiktoken merges in the order of the token ids, so that has to be merges.txt's order.
            spellings = [*alphabet, *merged, EOS_TEXT]
            if vocab != {spelling: token for token, spelling in enumerate(spellings)}:
                raise BadFile(f"{vocab_path} and {merges_path} do not make a GPT-2 vocabulary together")
        if len(vocab) != self.config()["vocab_size"]:
            raise UserError(f"{vocab_path} does not have the vocab_size in config.json. {self.advice}")
        ranks = {bytes(alphabet[c] for c in spelling): vocab[spelling] for spelling in spellings[:-1]}
        return tiktoken.Encoding("gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={EOS_TEXT: len(ranks)})

    def weights(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """The tensors that `shapes` names, in float32 and laid out for nn.Linear."""
        path, weights = self.paths["model.safetensors"], {}
        with cure(self.advice):
            stored = {name.removeprefix("transformer."): t for name, t in read_tensors(path)[0].items()}
            for name, shape in shapes.items():
                if name not in stored:
                    raise BadFile(f"{path} has no tensor {name}")
                tensor = stored.pop(name).float()
                # OpenAI stores a linear layer as (inputs, outputs), and torch the other way round.
                weights[name] = tensor.T.contiguous() if ".c_" in name and tensor.dim() == 2 else tensor
                if weights[name].shape != shape:
                    raise BadFile(f"{path} has a tensor {name} of another shape than config.json gives")
        return weights


def hub_snapshots(repository: str) -> list[Path]:
    """Folders of the Hugging Face cache that may hold this model's main branch."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or base / "huggingface")
    hub = Path(os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or home / "hub")
    snapshots = []
    for name in (repository, *(short for short, full in SHORT_NAMES.items() if full == repository)):
        folder = hub.expanduser() / f"models--{name.replace('/', '--')}"
        if (main := folder / "refs" / "main").is_file():
            snapshots.append(folder / "snapshots" / read_text(main).strip())
        else:
            snapshots += sorted(folder.glob("snapshots/*"))
    return snapshots


def is_folder(name_or_folder: str) -> bool:
    return Path(name_or_folder).expanduser().is_dir()


def find(name_or_folder: str) -> ModelFiles:
    if is_folder(name_or_folder):
        paths = {name: Path(name_or_folder).expanduser() / name for name in FILES}
        if missing := [name for name, path in paths.items() if not path.is_file()]:
            raise UserError(f"{name_or_folder} has no {missing[0]}. A model's folder needs {', '.join(FILES)}.")
        return ModelFiles(paths, "Copy the model's files there again.")

    repository = SHORT_NAMES.get(name_or_folder, name_or_folder)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(
            f"There is no model folder {name_or_folder}. Give --model a folder, "
            f"one of {', '.join(SHORT_NAMES)}, or a Hugging Face name of the form OWNER/MODEL."
        )
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    own, paths = cache_home() / "models" / repository, {}
    folders = [own, *hub_snapshots(repository)]
    for name in FILES:
        paths[name] = next((folder / name for folder in folders if (folder / name).is_file()), own / name)
        if not paths[name].is_file():
            way_out = "Or set HF_ENDPOINT to a mirror, or give --model a folder with the model's files."
            download(f"{endpoint}/{repository}/resolve/main/{name}", paths[name], None, way_out)
    return ModelFiles(paths, f"Delete it, and it will be downloaded again from {endpoint}/{repository}.")
