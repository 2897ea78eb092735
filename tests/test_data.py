"""Tokens, subsets and steps."""

import random
from collections import Counter

import pytest
from helpers import CPU, encode, texts

from app.tasks.builtin import CORPORA, SAMPLE_FOLDER, DataFolder
from app.tasks.source import load
from app.tasks.splits import subset
from data import Example, Task, answer_limit, batches, detokenize, form_of, plan_epoch, tokenize
from evaluate import answer
from gpt2 import load_gpt2
from plumbing.errors import UserError

SAMPLE = DataFolder(SAMPLE_FOLDER)
SPLITS = ("train", "dev", "test")
AWKWARD = ["a ? b , c", "two  spaces", " edges ", "🙂 naïve 日本語", "line\nbreak", "", "a <|endoftext|> b"]


def check_round_trips(model):
    for text in AWKWARD:
        tokens = tokenize(model, text)
        assert max(tokens) < model.eos
        assert detokenize(model, tokens) == text


def test_text_survives_a_round_trip_and_is_never_a_special_token(model):
    check_round_trips(model)


def test_the_real_vocabulary_and_its_added_rows(real_folder):
    model = load_gpt2(str(real_folder), CPU)
    check_round_trips(model)
    wte = model.wte.weight
    assert (model.eos, model.ans, len(wte)) == (50256, 50257, 50261)
    assert wte[model.ans].equal((wte[23998] + wte[25]) / 2)  # " Answer" and ":"


def test_the_targets_are_the_answers_and_one_eos_each(model):
    examples = [Example("some <|endoftext|> text", "why?", (text, "unused")) for text in AWKWARD]
    [(batch, targets)] = batches(encode(model, examples, 30), CPU)
    assert targets.tolist() == [token for text in AWKWARD for token in [*tokenize(model, text), model.eos]]
    assert batch.tokens[batch.outputs].tolist() == [t for text in AWKWARD for t in [model.ans, *tokenize(model, text)]]


@pytest.mark.parametrize("length", [1023, 1024, 5000])
@pytest.mark.parametrize("question_first", [False, True])
def test_a_long_context_is_cut_and_counted(model, capsys, length, question_first):
    examples = [Example("x" * (length - 1), "what is it?", ("many letters",)), Example("short", "what?", ("no",))]
    assert len(tokenize(model, examples[0].context)) == length
    limit = answer_limit(model, ["many letters", "no"])
    long, _ = encoded = encode(model, examples, limit, question_first)
    assert "1 of 2 contexts" in capsys.readouterr().err
    assert len(long.prompt) + limit == 1024
    parts = [detokenize(model, long.context), "what is it?"]
    assert detokenize(model, long.prompt[:-1]) == " ".join(reversed(parts) if question_first else parts)
    assert long.prompt[-1] == model.ans
    assert detokenize(model, long.answer[:-1]) == "many letters"
    assert all(model(batch).isfinite().all() for batch, _ in batches(encoded, CPU))
    assert len(answer(model, encoded, limit)) == 2


def test_a_question_that_cannot_fit_is_refused(model):
    with pytest.raises(UserError, match="Shorten"):
        encode(model, [Example("text", "x" * 1024, ("no",))], 8)


@pytest.mark.parametrize("share", [1, 3, 8])
def test_an_epoch_has_each_example_once(model, share):
    encoded = encode(model, load(SAMPLE, "srl", "train")[0], 40)
    steps = plan_epoch(encoded, 4, share, seed=0)
    assert Counter(id(example) for step in steps for example in step) == Counter(map(id, encoded))
    assert all(4 <= len(step) < 4 + share for step in steps[:-1])
    assert steps == plan_epoch(encoded, 4, share, seed=0) != plan_epoch(encoded, 4, share, seed=1)


def test_sharing_computes_each_context_once(model):
    encoded = encode(model, load(SAMPLE, "srl", "train")[0], 40)
    contexts = sum(map(len, {tuple(example.context) for example in encoded}))
    rest = sum(len(example.prompt) - len(example.context) + len(example.answer) - 1 for example in encoded)
    steps = plan_epoch(encoded, 4, 8, seed=0)
    assert sum(len(batch.tokens) for step in steps for batch, _ in batches(step, CPU)) <= contexts + rest


def test_a_fixed_question_that_goes_first_is_computed_once(model):
    examples = [Example(context, "good or bad?", ("ok",)) for context in ("x", "yy", "zzz")]
    last, first = (next(batches(encode(model, examples, 9, flag), CPU))[0] for flag in (False, True))
    question = tokenize(model, "good or bad?")
    assert first.tokens[: len(question)].tolist() == question
    assert len(last.tokens) - len(first.tokens) == 2 * len(question)


def test_a_limit_chooses_by_text_and_is_stable_as_a_file_grows():
    examples = load(SAMPLE, "sst", "train")[0]
    chosen = set(subset(examples, 40))
    assert len(chosen) == 40 and chosen != set(examples[:40])
    assert set(subset(random.Random(0).sample(examples, len(examples)), 40)) == chosen
    assert chosen & set(examples[:150]) <= set(subset(examples[:150], 40))
    assert subset(examples, 10_000) == examples


def test_a_limit_keeps_dialogues_whole():
    examples = load(SAMPLE, "woz", "train")[0]
    chosen = subset(examples, 21)
    assert 21 <= len(chosen) < 25
    assert chosen == [example for example in examples if example.dialogue in {e.dialogue for e in chosen}]


@pytest.mark.parametrize("task", CORPORA)
def test_the_sample_is_as_its_readme_says(task):
    splits = [load(SAMPLE, task, split)[0] for split in SPLITS]
    row = f"| {task} | " + " | ".join(str(len(examples)) for examples in splits)
    assert row in (SAMPLE_FOLDER / "README.md").read_text(encoding="utf-8")
    contexts = [{example.context.lower() for example in examples} for examples in splits]
    assert len(set.union(*contexts)) == sum(map(len, contexts))


@pytest.mark.parametrize(
    ("task", "counts"), [("sst", [6920, 872, 1821]), ("srl", [6414, 2183, 2201]), ("woz", [2536, 830, 1646])]
)
def test_the_counts_of_table_1(real_data, task, counts):
    descriptions = [load(real_data, task, split)[1] for split in SPLITS]
    assert [description.examples for description in descriptions] == counts
    assert {description.origin for description in descriptions} == {"published"}


def test_amazons_dev_split_is_a_tenth_of_its_training_file(real_data):
    train, dev, test = (load(real_data, "amazon", split)[0] for split in SPLITS)
    assert (len(train) + len(dev), len(test)) == (5000, 7600) and 450 < len(dev) < 550
    assert not {example.context for example in train} & {example.context for example in dev}
    assert real_data.origin("amazon", "dev") == real_data.origin("amazon", "test") == "published"


def test_two_million_spaces_are_cut_before_they_are_tokenised(model, capsys):
    [example] = encode(model, [Example("a" + " " * 2_000_000 + "b", "", ("yes",))], 8)
    assert example.context == [
        *tokenize(model, "a"),
        *tokenize(model, "") * (len(example.context) - 2),
        *tokenize(model, "b")[1:],
    ]
    assert len(example.context) > 1000 and "cut 1 of" in capsys.readouterr().err


@pytest.mark.parametrize("length", [1500, 2_000_000])
def test_a_long_context_keeps_both_its_ends(model, length):
    example = Example("start " + "x" * length + " the last turn", "", ("yes",))
    encoded = form_of(model, Task("t", [example])).encode(model, example)
    text = detokenize(model, encoded.context)
    assert encoded.is_cut and text.startswith("start x") and text.endswith("x the last turn")


def test_any_text_comes_back_from_its_tokens_and_none_is_special(model):
    for text in texts(500):
        assert detokenize(model, tokens := tokenize(model, text)) == text and max(tokens) < model.eos


@pytest.mark.parametrize("question_first", [False, True])
def test_any_example_fits_the_model_with_one_ans_and_one_eos(model, question_first):
    parts = zip(texts(100, longest=900), texts(100), texts(100, longest=40), strict=True)
    for encoded in encode(model, [Example(c, q, (a,)) for c, q, a in parts], 20, question_first):
        tokens = encoded.prompt + encoded.answer
        assert [token for token in tokens if token >= model.eos] == [encoded.prompt[-1], tokens[-1]]
        assert len(tokens) - 1 <= model.config.n_positions
