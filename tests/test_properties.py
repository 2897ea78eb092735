"""What has to hold for any input, tried on seeded random ones. Packing and users' files have theirs beside the rest."""

import random
import shutil
from contextlib import suppress

import pytest
import torch
from helpers import CPU, encode

from app.store.file_format import load_tensors, save_tensors, with_checksum
from app.tasks.builtin import CORPORA, SAMPLE_FOLDER
from app.tasks.columns import parse_columns
from app.tasks.names import parse_task
from data import Example, detokenize, tokenize
from evaluate import grade, nf1, parse_turn
from gpt2 import load_gpt2
from plumbing.errors import BadFile, UserError
from plumbing.files import read_json, read_json_lines
from plumbing.tensors import tensor_digest

PIECES = [*"ab \t\n\r,.;:='\"/\\é字😀\u0301\u2028", " the", "A", "..", "<|endoftext|>", "'s", "12"]


def texts(n, pieces=PIECES, longest=12):
    rng = random.Random(0)
    return ["".join(rng.choices(pieces, k=rng.randint(0, longest))) for _ in range(n)]


def mutants(raw, n, reach=None):
    """Copies with a stretch cut out, or replaced by a few bytes that mean something in the formats."""
    rng = random.Random(0)
    for _ in range(n):
        start, length = rng.randrange(reach or len(raw)), rng.choice([0, 1, 1, 2, 9, len(raw)])
        new = bytes(rng.choices(b'"\t\n,:{}[]-09e. \0\xff', k=rng.choice([0, 1, 1, 2])))
        yield raw[:start] + new + raw[start + length :]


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


def test_nf1_is_a_symmetric_share_that_ignores_order_case_and_articles():
    some = texts(400, ["cat ", "dog ", "The ", "ran, ", "a ", "x "], longest=6)
    for one, other in zip(some[::2], some[1::2], strict=True):
        assert 0 <= nf1(one, other) == nf1(other, one) <= 1
        assert nf1(" ".join(["an", *reversed(one.upper().split())]), other) == nf1(one, other)
        assert nf1(f"cat {one}", f"{one} cat") == 1


def test_gold_answers_get_full_marks_and_a_wrong_turn_spoils_no_earlier_one():
    answers = texts(200, ["area: north", "food: thai", "phone", ", ", ";"], longest=5)
    examples = [Example("", "", (f"x {text}",), dialogue=i // 10, turn=i % 10) for i, text in enumerate(answers)]
    gold = [example.answers[0] for example in examples]
    assert all(set(marks.values()) == {1} for marks in grade(examples, gold))
    for wrong in range(0, 200, 7):
        marks = grade(examples, [*gold[:wrong], "price: wrong;", *gold[wrong + 1 :]])
        assert [i for i in range(200) if not marks[i]["joint_goal"]] == list(range(wrong, wrong // 10 * 10 + 10))


def test_any_turn_is_read_as_it_was_written():
    rng = random.Random(0)
    for _ in range(100):
        slots = ["area", "food", "price range"]
        change = {slot: rng.choice(["north", "modern european"]) for slot in rng.sample(slots, rng.randint(0, 3))}
        requests = rng.sample(slots, rng.randint(0, 3))
        text = ", ".join(f"{slot}: {value}" for slot, value in change.items()) + "; " + ", ".join(requests)
        assert parse_turn(text) == (change, requests)


@pytest.mark.parametrize("task", CORPORA)
def test_a_damaged_data_set_gives_rows_or_a_refusal(tmp_path, task):
    path, n_refused = tmp_path / "file", 0
    for raw in mutants((SAMPLE_FOLDER / task / CORPORA[task].file("test")[0]).read_bytes(), 150):
        path.write_bytes(raw)
        try:
            assert all(isinstance(row.answers[0], str) for row in CORPORA[task].read(path))
        except BadFile as error:
            assert str(path) in str(error)
            n_refused += 1
    assert 0 < n_refused < 150


def test_a_damaged_file_of_tensors_is_refused_or_gives_just_what_was_saved(tmp_path):
    path, tensors = tmp_path / "file", {"a": torch.randn(2, 3), "b": torch.randn(4)}
    card = with_checksum(tensor_digest(tensors), {"task": "sst"}, "adapters")
    save_tensors(path, "adapter", tensors, card, private=False)
    for raw in mutants(path.read_bytes(), 600):
        path.write_bytes(raw)
        try:
            found, found_card = load_tensors(path, "adapter")
        except UserError as error:
            assert str(path) in str(error)
        else:
            assert found_card == card and all(found[name].equal(tensors[name]) for name in tensors)


@pytest.mark.parametrize("name", ["config.json", "vocab.json", "merges.txt", "model.safetensors"])
def test_a_damaged_backbone_loads_or_is_refused(tiny_folder, tmp_path, name):
    path, n_refused = shutil.copytree(tiny_folder, tmp_path / "model") / name, 0
    for raw in mutants(path.read_bytes(), 60, reach=2500 if name == "model.safetensors" else None):
        path.write_bytes(raw)
        try:
            load_gpt2(str(path.parent), CPU)
        except UserError as error:
            assert str(path.parent) in str(error)
            n_refused += 1
    assert n_refused > 30


@pytest.mark.parametrize("read", [read_json, read_json_lines])
def test_json_that_is_too_deep_is_refused_by_name(tmp_path, read):
    (tmp_path / "file").write_text("[" * 200_000, encoding="utf-8")
    with pytest.raises(BadFile, match="file, "):
        read(tmp_path / "file")


def test_any_word_after_tasks_is_refused_or_names_a_file_inside_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").touch()
    names = []
    for word in texts(1000, [*PIECES, "=t.csv", "t.csv", "~"], longest=4):
        with suppress(UserError):
            names.append(parse_task(word)[0])
    assert len(names) > 20
    assert all((tmp_path / name).resolve().parent == tmp_path.resolve() and name[0] != "." for name in names)


def test_any_columns_are_refused_or_read_the_same_when_written_out_again():
    read = []
    for text in texts(2000, ["context=", "answer=", ",question=", ",", "=", "a", "B", " ", "1", "0"], longest=5):
        with suppress(ValueError):
            read.append(parse_columns(text))
    assert len(read) > 20
    assert all(parse_columns(",".join(map("=".join, columns.items()))) == columns for columns in read)
