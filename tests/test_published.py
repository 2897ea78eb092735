"""The publishers' formats become the right examples, and a broken file is named with its place and cure."""

import json
from dataclasses import astuple

import pytest
from helpers import mutants

from app.tasks.builtin import CORPORA, SAMPLE_FOLDER, DataFolder, read_amazon
from data import READERS, read_split, read_srl, read_sst, read_woz, untokenize
from plumbing.datasets import PUBLISHED
from plumbing.errors import BadFile, UserError


@pytest.fixture
def read(tmp_path):
    def rows(reader, text):
        (tmp_path / "file").write_text(text, encoding="utf-8")
        return [tuple(part for part in astuple(row) if part is not None) for row in reader(tmp_path / "file")]

    return rows


@pytest.mark.parametrize("delimiter", ",;\t")
def test_sst(read, delimiter):
    question = "Is this review negative or positive?"
    text = 'label|sentence\n1|"Fine, ""really"" fine."\n\n0|Dull café\n'.replace("|", delimiter)
    assert read(CORPORA["sst"].reader, text) == [
        ('Fine, "really" fine.', question, ("positive",)),
        ("Dull café", question, ("negative",)),
    ]


def test_srl(read):
    text = (
        "ID_0\t1\nThe mill -LRB- now shut -RRB- did n't pay Ann 's well - known firm .\n7\tpay\t2\n"
        "who\tdid n't\t_\tpay\tsomeone\t_\t_\t?\tthe mill ### The mill -LRB- now shut -RRB-\n"
        "who\twas n't\t_\tpaid\t_\t_\t_\t?\tann 's well - known firm\n"
    )
    context = "The mill (now shut) didn't pay Ann's well-known firm."
    assert read(read_srl, text) == [
        (context, "who didn't pay someone?", ("The mill", "The mill (now shut)")),
        (context, "who wasn't paid?", ("Ann's well-known firm",)),
    ]


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ("He said : `` It 's $ 5 , or 10 % . ''", "He said: It's $5, or 10%."),
        ("the boys ' hats ; a .45 gun ?", "the boys' hats; a .45 gun?"),
        ("We 're in the '90s", "We're in the '90s"),
    ],
)
def test_untokenize(tokens, text):
    assert untokenize(tokens) == text


def test_woz(read):
    def turn(acts, text, informs, requests=()):
        beliefs = [{"act": "inform", "slots": [pair]} for pair in informs.items()]
        beliefs += [{"act": " Request", "slots": [["slot", slot]]} for slot in requests]
        return {"system_acts": acts, "transcript": text, "belief_state": beliefs}

    thai, greek = {"food": "thai", "area": "north"}, {"food": "greek", "area": "north"}
    turns = [
        turn([], "Thai, north. ", thai),
        turn(["area", ["food", "thai"]], "Greek. Phone?", greek, ["phone"]),
        turn([], "Both?", greek, ["phone", "address"]),
        turn([], "Bye", greek),
    ]
    question = "What is the change in state?"
    assert read(read_woz, json.dumps([{"dialogue_idx": 7, "dialogue": turns}])) == [
        ("Thai, north.", question, ("food: thai, area: north;",), 7, 0),
        ("area, food: thai -- Greek. Phone?", question, ("food: greek; phone",), 7, 1),
        ("Both?", question, ("; phone, address",), 7, 2),
        ("Bye", question, ("None",), 7, 3),
    ]


def test_amazon(read):
    reviews = [
        {"label": "very negative", "sentence": "Title: No\nText: Bad. "},
        {"Label": "Neutral ", "Sentence": "Ok"},
    ]
    question = "Is this sentence very negative, negative, neutral, positive, or very positive?"
    assert read(read_amazon, json.dumps(reviews)) == [
        ("Title: No\nText: Bad.", question, ("very negative",)),
        ("Ok", question, ("neutral",)),
    ]


@pytest.mark.parametrize("task", CORPORA)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_saved_another_way_gives_the_same_rows(data_dir, task, encoding, line_end):
    source = DataFolder(data_dir)
    clean, path = source.read(task, "dev"), source.path(task, "dev")
    path.write_bytes((path.read_text(encoding="utf-8") + "\n\n").replace("\n", line_end).encode(encoding))
    assert source.read(task, "dev") == clean


@pytest.mark.parametrize(
    ("task", "content", "place"),
    [
        ("sst", b"", "line 1"),
        ("sst", b"label,sentence\n", "no examples"),
        ("sst", b"<html>Not found</html>", "line 1"),
        ("sst", b"label,sentence\n1,good\n2,odd\n", "line 3"),
        ("sst", b"label,sentence\n1,good, very\n", "line 2"),
        ("sst", b'label,sentence\n1,"cut off', "line 2"),
        ("sst", b"label,sentence\n1,caf\x81\n", "not text"),
        ("srl", b"ID\t1\nIt rains .\n1\trains\t2\nwhat\t_\t_\trains\t_\t_\t_\t?\tIt\n", "line 5"),
        ("srl", b"ID\t1\nIt rains .\n1\trains\t1\nwhat\t_\t_\trains\t_\t_\t_\t?\t\n", "line 4"),
        ("srl", b"ID\tmany\n", "line 1"),
        ("woz", b'[\n{"dialogue_idx": 0', "line 2"),
        ("woz", b'[{"dialogue_idx": 0, "dialogue": [{}]}]', "dialogue 1, turn 1"),
        ("woz", b'[{"dialogue_idx": 0, "dialogue": []}, {"dialogue_idx": 0}]', "dialogue 2"),
        ("woz", b'[{"dialogue_idx": Infinity}]', "dialogue 1"),
        (
            "woz",
            b'[{"dialogue_idx":0,"dialogue":[{"system_acts":[],"transcript":"","belief_state":[{"act":"tell"}]}]}]',
            "'tell' is neither inform nor request",
        ),
        ("woz", b"3", "at the top"),
        ("amazon", b"{}", "Call them sentence and label"),
        ("amazon", b'[{"label": "neutral", "sentence": "Ok"}, {"label": 5, "sentence": "Great"}]', "item 2"),
        ("amazon", b'[{"label": "neutral", "sentence": " "}]', "item 1"),
        ("amazon", b"[{}, null]", "item 2"),
    ],
)
def test_a_damaged_file_is_named_with_the_place_its_address_and_the_way_out(data_dir, task, content, place):
    source = DataFolder(data_dir)
    path = source.path(task, "train")
    path.write_bytes(content)
    with pytest.raises(UserError) as error:
        source.read(task, "train")
    for part in (str(path), place, PUBLISHED[task].address + path.name, "--sample"):
        assert part in str(error.value)
    assert path.read_bytes() == content


@pytest.mark.parametrize("task", CORPORA)
def test_a_damaged_data_set_gives_rows_or_a_refusal(tmp_path, task):
    path, n_refused = tmp_path / "file", 0
    for raw in mutants((SAMPLE_FOLDER / task / PUBLISHED[task].file("test")[0]).read_bytes(), 150):
        path.write_bytes(raw)
        try:
            assert all(isinstance(row.answers[0], str) for row in (CORPORA[task].reader or READERS[task])(path))
        except BadFile as error:
            assert str(path) in str(error)
            n_refused += 1
    assert 0 < n_refused < 150


@pytest.mark.parametrize("task", READERS)
@pytest.mark.parametrize("split", ["train", "dev", "test"])
def test_the_one_call_gives_the_commands_rows(real_data, task, split):
    assert read_split(task, split, real_data.folder) == real_data.read(task, split)


@pytest.mark.parametrize(
    "text", ["label,sentence\n1,good, very\n", "label,sentence\n2,odd\n", "label;sentence\n1;good\n"]
)
def test_the_plain_reader_of_sst_refuses_what_it_would_misread(read, text):
    with pytest.raises(BadFile, match="line 2"):
        read(read_sst, text)


@pytest.mark.parametrize(("name", "split"), [("amazon", "train"), ("sst", "valid")])
def test_the_one_call_names_what_it_takes(name, split):
    with pytest.raises(UserError, match=r"is .*, not '"):
        read_split(name, split, "sample")
