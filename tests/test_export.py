"""An exported adapter computes in the `adapters` library what it does here, or is not exported."""

import re
from dataclasses import replace

import pytest
import torch.nn.functional as F
from helpers import CPU, write_tickets, write_tiny_model
from torch.testing import assert_close

import api
from adapter import Adapter, plugged_in
from data import Example, Form, detokenize
from evaluate import predict
from examples import export
from gpt2 import load_gpt2

pytest.importorskip("adapters", reason="the peer, adapters, is not installed")


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Export a task, and run the script in its README as it stands."""

    def run(folder, task):
        export.main([str(folder), task, str(out := tmp_path / task)])
        monkeypatch.chdir(out)
        exec(re.search(r"```python\n(.*?)```", (out / "README.md").read_text("utf-8"), re.DOTALL)[1], theirs := {})
        return theirs

    return run


@pytest.mark.parametrize("flags", [[], ["--recipe", "paper", "--widths", 0, 7], ["--recipe", "best"]], ids=str)
def test_the_library_gives_an_exported_adapters_logits_and_answers(
    teach, tiny_folder, tmp_path, exported, refused, flags
):
    path = write_tickets(tmp_path / "a.b.csv")
    run = teach(f"sst srl {path}", "--lr", 0.02, "--limit", 4, *flags)
    loaded, model = api.load_run(run, device="cpu"), load_gpt2(str(tiny_folder), CPU)
    for task, word in {"sst": "sst", "srl": "srl", "a.b": path}.items():
        theirs = exported(run, task)
        learnt, examples = loaded.learnt(task), api.load_task(word, "test", sample=True).examples[:3]
        with plugged_in(model, learnt.adapters):
            logits = model.logits(learnt.form.encode(model, examples[0]).prompt)
        embedded = theirs["embed"](examples[0].context, examples[0].question)
        assert_close(theirs["model"](inputs_embeds=embedded).logits[0], logits, atol=1e-3, rtol=0)
        assert not model.logits(learnt.form.encode(model, examples[0]).prompt).allclose(logits, atol=0.1)
        assert [theirs["ask"](e.context, e.question) for e in examples] == predict(model, learnt, examples)
    assert "there already" in refused(export.main, [str(run), "sst", str(tmp_path / "sst")])


@pytest.mark.parametrize("name", ["train", "type"])
def test_an_export_has_its_own_backbone_takes_any_name_and_cuts_a_long_text_as_we_do(teach, exported, tmp_path, name):
    backbone = write_tiny_model(tmp_path / "other", seed=1, n_layer=3, positions=96)
    run = teach(f"{name}={write_tickets(tmp_path / 'a.csv')}", "--model", backbone)
    loaded, theirs = api.load_run(run, device="cpu"), exported(run, name)
    for text in (start + letter * 200 + end for letter in "aé€😀" for start in ("", "x") for end in ("", "y")):
        prompt = loaded.learnt(name).form.encode(loaded.model, example := Example(text, "Why?", ())).prompt
        assert theirs["embed"](text, "Why?")[0].equal(loaded.model.wte.weight[prompt])
    assert [theirs["ask"](text, "Why?")] == predict(loaded.model, loaded.learnt(name), [example])


def test_what_the_format_would_compute_otherwise_is_not_exported(teach, refused, monkeypatch, tmp_path):
    def another_prompt(self, model, example, encode=Form.encode):
        return encode(self, model, replace(example, context=f"Text: {example.context}"))

    edits = [
        (Adapter, "forward", lambda self, x: x + self.up(F.gelu(self.down(self.norm(x))))),
        (Adapter, "forward", lambda self, x: x + 1.01 * self.up(F.relu(self.down(self.norm(x))))),
        (Form, "encode", another_prompt),
    ]
    for number, edit in enumerate(edits):
        with monkeypatch.context() as patch:
            patch.setattr(*edit)
            words = [str(teach("srl", out=f"{number}")), "srl", str(tmp_path / "out")]
            assert "would compute otherwise" in refused(export.main, words) and not (tmp_path / "out").exists()


def own_end(tokenizer, model):
    tokenizer.add_special_tokens({"eos_token": "<|end|>", "pad_token": "<|pad|>"})
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.transformer.wte.weight.data[-2:] = 9 * model.transformer.wte.weight.data[:2]  # so that they would be chosen
    model.generation_config.eos_token_id = tokenizer.eos_token_id


def own_words(tokenizer, model):
    tokenizer.add_tokens(["$$$$", "card"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)


HABITS = {
    "an end token": own_end,
    "words": own_words,
    "sampling": lambda _, model: model.generation_config.update(do_sample=True, temperature=9.0),
    "penalties": lambda _, model: model.generation_config.update(no_repeat_ngram_size=1, min_new_tokens=12),
    "half precision": lambda _, model: model.half(),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("labels", ["open", "closed"])
def test_an_export_takes_none_of_the_backbones_habits(tiny_folder, tmp_path, exported, habit, labels):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parts = AutoTokenizer.from_pretrained(tiny_folder), AutoModelForCausalLM.from_pretrained(tiny_folder)
    HABITS[habit](*parts)
    for part in parts:
        part.save_pretrained(backbone := tmp_path / "backbone")
    path = write_tickets(tmp_path / "t.csv")
    api.learn(tmp_path / "run", path, model=backbone, device="cpu", steps=40, lr=0.01, labels=labels)
    loaded, theirs = api.load_run(tmp_path / "run", device="cpu"), exported(tmp_path / "run", "t")
    examples = [*api.load_task(path).examples[:5], Example("<|endoftext|> <|end|>", "", ())]
    assert [theirs["ask"](e.context) for e in examples] == predict(loaded.model, loaded.learnt("t"), examples)
    for example in examples:
        prompt = loaded.learnt("t").form.encode(loaded.model, example).prompt
        assert theirs["embed"](example.context)[0].equal(loaded.model.wte.weight[prompt])


def test_an_exported_answer_that_is_cut_off_ends_with_a_whole_character(teach, exported, model):
    theirs = exported(teach("sst"), "sst")
    tokens = model.tokenizer.encode_ordinary("a€é😀")
    for some in [*(tokens[:end] for end in range(len(tokens))), tokens[2:-1]]:
        assert theirs["decode"](some) == detokenize(model, some, is_cut=True)
        assert theirs["decode"]([*some, model.eos]) == detokenize(model, some)
