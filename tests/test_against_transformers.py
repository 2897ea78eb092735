"""Against Hugging Face's transformers and safetensors, where they are installed."""

import json

import pytest
import torch
from helpers import CPU
from torch.testing import assert_close

from app.tasks.source import load
from gpt2 import generate, load_gpt2, pack
from plumbing.tensors import raw_bytes, read_tensors, write_tensors

transformers = pytest.importorskip("transformers", reason="the peer, transformers, is not installed")

TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "The quick answer isn't always right , is it ?",
    "  Crème brûlée,\tnaïve 日本語 🙂👍🏽\n\n 1234567 WE'LL  ",
    "x",
]


def check_logits_and_greedy_text(folder):
    ours, theirs = load_gpt2(str(folder), CPU), transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    prompts = [ours.tokenizer.encode_ordinary(text) for text in TEXTS]
    with torch.no_grad():
        expected = torch.cat([theirs(torch.tensor([prompt])).logits[0] for prompt in prompts])
    assert_close(ours(pack(prompts, [len(prompt) for prompt in prompts], CPU)), expected, atol=1e-3, rtol=0)
    for prompt, answer in zip(prompts, generate(ours, prompts, 8), strict=True):
        tokens = theirs.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, eos_token_id=ours.eos)
        assert answer == [token for token in tokens[0, len(prompt) :].tolist() if token != ours.eos]


def test_tiny_model_matches(tiny_folder):
    check_logits_and_greedy_text(tiny_folder)


def test_a_folder_as_transformers_writes_it_is_read_also_from_a_hub(tiny_folder, model, tmp_path, server, monkeypatch):
    folder = tmp_path / "saved"
    theirs = transformers.GPT2LMHeadModel.from_pretrained(tiny_folder, activation_function="gelu_pytorch_tanh")
    theirs.resize_token_embeddings(320, mean_resizing=False)
    theirs.save_pretrained(folder, max_shard_size="100KB")
    transformers.AutoTokenizer.from_pretrained(tiny_folder).save_pretrained(folder, legacy_format=False)
    names = {path.name for path in folder.iterdir()}
    assert "tokenizer.json" in names and not {"vocab.json", "model.safetensors"} & names
    server.files |= {f"/some/model/resolve/main/{name}": (folder / name).read_bytes() for name in names}
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    for place in (str(folder), "some/model", "some/model"):
        server.log.clear()
        ours = load_gpt2(place, CPU)
        assert_close(ours.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert ours.tokenizer.encode_batch(TEXTS) == model.tokenizer.encode_batch(TEXTS)
    assert not server.log  # the second time


def test_real_weights_match(real_folder):
    check_logits_and_greedy_text(real_folder)


def check_token_ids(folder, texts):
    ours, theirs = (load_gpt2(str(folder), CPU).tokenizer, transformers.GPT2TokenizerFast.from_pretrained(folder))
    assert ours.eot_token == theirs.eos_token_id == 50256
    assert [ours.encode_ordinary(text) for text in texts] == theirs(texts)["input_ids"]


def test_token_ids_match(real_folder):
    check_token_ids(real_folder, TEXTS)


def test_token_ids_match_on_the_real_data(real_folder, real_data):
    examples = [example for task in ("sst", "srl", "woz") for example in load(real_data, task, "train")[0]]
    check_token_ids(real_folder, sorted({" " + text for e in examples for text in (e.context, e.question, *e.answers)}))


def test_an_adapter_file_opens_in_the_safetensors_library(teach):
    from safetensors.torch import load_file

    path = teach("sst") / "adapters" / "sst.safetensors"
    assert_close(load_file(path), read_tensors(path)[0], atol=0, rtol=0)


def test_tensors_of_any_shape_and_type_pass_both_ways_between_us_and_the_library(tmp_path):
    from safetensors.torch import load_file, save_file

    shapes, dtypes = [(), (0, 3), (1,), (3, 5), (2, 1, 7)], (torch.float32, torch.float16, torch.bfloat16)
    tensors = {f"é {shape} {dtype}": torch.randn(shape).to(dtype) for shape in shapes for dtype in dtypes}
    write_tensors(tmp_path / "ours", tensors, {"note": "ü"})
    assert_close(load_file(tmp_path / "ours"), tensors, atol=0, rtol=0)
    save_file(tensors, tmp_path / "theirs", {"note": "ü"})
    found, metadata = read_tensors(tmp_path / "theirs")
    assert_close(found, tensors, atol=0, rtol=0)
    assert metadata == {"note": "ü"}


@pytest.mark.parametrize(
    "name", ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"]
)
def test_the_rarer_types_have_the_formats_names_and_a_file_with_torchs_still_opens(tmp_path, name):
    from safetensors.torch import load_file, save_file

    def described(tensors):
        return [(tensor.dtype, tensor.float().tolist()) for tensor in tensors.values()]

    tensors = {"x": torch.tensor([1, 2]).to(getattr(torch, name))}
    write_tensors(tmp_path / "ours", tensors, {})
    save_file(tensors, tmp_path / "theirs")
    header = json.dumps({"x": {"dtype": f"torch.{name}", "shape": [2], "data_offsets": [0, tensors["x"].nbytes]}})
    (tmp_path / "older").write_bytes(len(header).to_bytes(8, "little") + header.encode() + raw_bytes(tensors["x"]))
    for found in (load_file(tmp_path / "ours"), *(read_tensors(tmp_path / file)[0] for file in ("theirs", "older"))):
        assert described(found) == described(tensors)
