"""Metrics, against values worked by hand."""

import random

import pytest
from helpers import texts

from app.tasks import metrics
from app.tasks.metrics import all_marks, by_label
from app.tasks.source import load
from data import Example
from evaluate import Score, grade, nf1, parse_turn

DIALOGUE = ("joint_goal", "request", "turn_goal", "dialogue_average")


def summarize(examples, predictions, *more):
    return metrics.summarize(examples, Score({}, predictions), *more)


def dialogue(answers, index=0):
    return [Example(f"turn {turn}", "?", (answer,), index, turn) for turn, answer in enumerate(answers)]


def dialogue_scores(examples, predictions):
    return list(summarize(examples, predictions, DIALOGUE)[0].values())


@pytest.mark.parametrize(
    ("prediction", "gold", "f1"),
    [
        ("The Cat!", "a cat", 1),
        ("red fox", "the quick red fox", 0.8),
        ("go go go", "go home", 0.4),
        ("theatre", "atre", 0),
        ("", "cat", 0),
    ],
)
def test_nf1(prediction, gold, f1):
    assert nf1(prediction, gold) == pytest.approx(f1)


def test_any_gold_answer_counts_and_exact_means_exact():
    example = Example("", "", ("in 1911", "after the flood"))
    marks = grade([example] * 3, ["after the flood", "After the flood.", "1911"])
    assert [(mark["em"], mark["nf1"]) for mark in marks] == [(1, 1), (0, 1), (0, pytest.approx(2 / 3))]
    assert [mark["nf1_first"] for mark in marks] == [0, 0, pytest.approx(2 / 3)]


def test_parse_turn():
    assert parse_turn("food: thai, price range: cheap;") == ({"food": "thai", "price range": "cheap"}, [])
    assert parse_turn("; phone, address") == ({}, ["phone", "address"])
    assert parse_turn("None") == parse_turn("food: thai") == parse_turn("food: thai; a; b") == ({}, None)


def test_a_dialogue_worked_by_hand():
    turns = [  # gold, prediction: joint goal, request, turn goal
        ("food: thai, area: east;", "area: east, food: thai;"),  # yes, yes, yes
        ("area: west;", "area: north;"),  # no, yes, no
        ("; phone, address", "; address, phone"),  # no, no, yes
        ("area: south;", "area: south;"),  # yes, yes, yes
        ("None", ";"),  # yes, no, yes
    ]
    gold, predictions = zip(*turns, strict=True)
    assert dialogue_scores(dialogue(gold), predictions) == [60, 60, 80, 60]


def test_shuffled_rows_score_the_same_with_more_than_ten_turns():
    gold = ["None"] * 12
    gold[2], gold[10] = "food: thai;", "food: greek;"
    examples = dialogue(gold) + dialogue(["None"] * 4, index=1)
    predictions = ["None"] * 16
    predictions[2], predictions[10] = "food: wrong;", "food: greek;"  # turns 2 to 9 have the wrong state
    rows = list(zip(examples, predictions, strict=True))
    for seed in range(5):
        random.Random(seed).shuffle(rows)
        assert dialogue_scores(*zip(*rows, strict=True)) == [50, 100, 93.75, 75]


def test_always_answering_none_scores_what_outside_logs_show(real_data):
    examples, _ = load(real_data, "woz", "test")
    scores = dialogue_scores(examples, ["None"] * len(examples))
    assert [round(score, 2) for score in scores] == [0.00, 32.32, 52.31, 16.16]


@pytest.mark.parametrize(("unit_size", "half_width"), [(1, 4.9), (4, 9.8)])
def test_an_interval_is_as_wide_as_the_independent_units_allow(unit_size, half_width):
    examples = [Example(str(i // unit_size), "", ("yes",)) for i in range(400)]
    low, high = summarize(examples, ["yes"] * 200 + ["no"] * 200, ["em"])[1]["em"]
    assert (50 - low, high - 50) == pytest.approx((half_width, half_width), rel=0.2)  # 1.96 * 50 / sqrt(units)


@pytest.mark.parametrize(
    ("prediction", "gold", "mark"),
    [
        *((text, text, 1) for text in ("A", "+", "-4", "?", "the", "-", "字")),
        *(("4", "-4", 0), ("B", "A", 0), ("-", "+", 0), ("15", "1.5", 0), ("5", ".5", 0), ("", "A", 0)),
        ("The well-known cat!", "the well known cat", 1),
        ("C", "C++", 0.5),
        *(("मार", "राम", 0), ("राम", "राम।", 1), ("東京タワー", "東京タワーです。", pytest.approx(10 / 12))),
        *(("cafe\u0301", "café", 1),),
    ],
)  # fmt: skip
def test_token_f1_keeps_what_decanlps_f1_drops(prediction, gold, mark):
    assert all_marks([Example("", "", ("other", gold))], [prediction])[0]["token_f1"] == mark


def test_macro_f1_worked_by_hand():
    examples = [Example(str(number), "", (label,)) for number, label in enumerate("aaab")]
    predictions, labels = list("aabc"), list("abcd")
    assert by_label(examples, predictions, labels) == {"a": (1, 2 / 3, 0.8), "b": (0, 0, 0), "c": (0, 0, 0)}
    assert summarize(examples, predictions, ["em", "macro_f1"], labels)[0] == {"em": 50, "macro_f1": 26.6667}


@pytest.mark.parametrize(
    ("right", "n", "expected"), [(6, 6, [60.97, 100]), (0, 6, [0, 39.03]), (99, 100, [94.55, 99.82])]
)
def test_few_rows_or_few_mistakes_get_wilsons_interval(right, n, expected):
    examples = [Example(str(number), "", ("yes",)) for number in range(n)]
    assert summarize(examples, ["yes"] * right + ["no"] * (n - right), ["em"])[1]["em"] == expected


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
