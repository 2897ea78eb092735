"""A pretrained GPT-2's files: finding them, and reading them."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tiktoken
from torch import Tensor

from plumbing.download import Check, NotThere, check_digest, download
from plumbing.files import BadFile, read_json, read_tensors, read_text, with_advice
from plumbing.process import UserError, cache_home

SHORT_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
}
WEIGHTS_SHA256 = {  # other models' weights can only be checked for their form
    "openai-community/gpt2": "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707",
    "distilbert/distilgpt2": "e1ff18884359fe8beb795a5f414feb85a6ce3d929ad019c0d958c039d2b94a1b",
}
SIZES = ("n_layer", "n_head", "n_embd", "n_positions", "vocab_size")
# Settings that gpt2.py has no code for. Another value would give wrong logits without any error.
ASSUMED = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),  # two names for one function
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
}
INDEX = "model.safetensors.index.json"
# How GPT-2 splits text into words before it merges bytes.
WORDS = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
EOS_TEXT = "<|endoftext|>"


def byte_alphabet() -> dict[str, int]:
    """vocab.json spells a printable byte as itself, and the others as the characters from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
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
    tokens, merged = set(byte_alphabet()), []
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


def read_weights(path: Path, sha256: str | None = None) -> dict[str, Tensor]:
    if sha256:
        check_digest(sha256, path)
    return {name.removeprefix("transformer."): tensor for name, tensor in read_tensors(path)[0].items()}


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
        path, alphabet = self.paths.get("vocab.json") or self.paths["tokenizer.json"], byte_alphabet()
        with with_advice(self.advice):
            if merges_path := self.paths.get("merges.txt"):
                vocab, merged = read_vocabulary(path), read_merges(merges_path)
            else:
                vocab, merged = read_tokenizer(path)
            # tiktoken merges in the order of the token ids, so that has to be the merges' order.
            spellings = [*alphabet, *merged, EOS_TEXT]
            if vocab != {spelling: token for token, spelling in enumerate(spellings)}:
                raise BadFile(f"{path} and {merges_path or 'its merges'} do not make a GPT-2 vocabulary together")
        if len(vocab) > self.config()["vocab_size"]:
            raise UserError(f"{path} has more tokens than the vocab_size in config.json. {self.advice}")
        ranks = {bytes(alphabet[c] for c in spelling): vocab[spelling] for spelling in spellings[:-1]}
        return tiktoken.Encoding("gpt2", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={EOS_TEXT: len(ranks)})

    def weights(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """The tensors that `shapes` names, in float32 and laid out for nn.Linear."""
        path, weights = self.paths.get(INDEX) or self.paths["model.safetensors"], {}
        with with_advice(self.advice):
            shards = [shard for name, shard in self.paths.items() if name.endswith(".safetensors")]
            stored = {name: t for shard in shards for name, t in read_weights(shard, self.sha256).items()}
            for name, shape in shapes.items():
                if name not in stored:
                    raise BadFile(f"{path} has no tensor {name}")
                tensor = stored.pop(name).float()
                if not tensor.sum().isfinite():
                    raise BadFile(f"{path} has a tensor {name} that is not finite")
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


def gather(folders: Sequence[Path], fetch: Callable[[str, Path], None], advice: str, sharded: bool) -> dict[str, Path]:
    """A model's files. One that is in none of the folders is fetched into the first."""

    def place(name: str) -> Path:
        return next((folder / name for folder in folders if (folder / name).is_file()), folders[0] / name)

    def either(*layouts: Sequence[str]) -> dict[str, Path]:
        """What is on disk comes first, so that a model needs the network only once."""
        errors = []
        for names in sorted(layouts, key=lambda names: not all(place(name).is_file() for name in names)):
            try:
                for name in names:
                    if not place(name).is_file():
                        fetch(name, place(name))
                return {name: place(name) for name in names}
            except NotThere as error:
                errors.append(error)
        raise errors[0]

    paths = either(["config.json"]) | either(["vocab.json", "merges.txt"], ["tokenizer.json"])
    paths |= either(["model.safetensors"], *[[INDEX]] * sharded)
    with with_advice(advice):
        return paths | (either(read_index(paths[INDEX])) if INDEX in paths else {})


def find(name_or_folder: str) -> ModelFiles:
    def missing(name: str, path: Path) -> None:
        needed = "config.json, weights as safetensors, and tokenizer.json or vocab.json with merges.txt"
        raise NotThere(f"{name_or_folder} has no {name}. A model's folder needs {needed}.")

    if is_folder(name_or_folder):
        advice = "Copy the model's files there again."
        return ModelFiles(gather([Path(name_or_folder).expanduser()], missing, advice, sharded=True), advice)

    repository = SHORT_NAMES.get(name_or_folder, name_or_folder)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository):
        raise UserError(
            f"There is no model folder {name_or_folder}. Give --model a folder, "
            f"one of {', '.join(SHORT_NAMES)}, or a Hugging Face name of the form OWNER/MODEL."
        )
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    sha256, token = WEIGHTS_SHA256.get(repository), os.environ.get("HF_TOKEN", "").strip()

    def from_hub(name: str, path: Path) -> None:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise UserError(f"There is no {path}, and HF_HUB_OFFLINE is set. Unset it, or give --model a folder.")
        check = partial(read_weights, sha256=sha256) if name.endswith(".safetensors") else (FILES | OTHER_FILES)[name]
        way_out = (
            "Or set HF_ENDPOINT to a mirror, or HF_TOKEN for a private model, or give --model a folder with its files."
        )
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        download(f"{endpoint}/{repository}/resolve/main/{name}", path, check, way_out, headers)

    folders = [cache_home() / "models" / repository, *hub_snapshots(repository)]
    advice = f"Delete it, and it will be downloaded again from {endpoint}/{repository}."
    return ModelFiles(gather(folders, from_hub, advice, sharded=not sha256), advice, sha256)
