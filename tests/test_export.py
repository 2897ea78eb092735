"""An exported adapter computes in the `adapters` library what it does here, or is not exported."""

import re
from dataclasses import replace

import pytest
import torch.nn.functional as F
from helpers import CPU, write_tickets, write_tiny_model
from torch.testing import assert_close

import api
from adapter import Adapter, plugged_in
from data import Example, Form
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
