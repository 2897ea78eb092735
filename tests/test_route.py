"""The router's features and distances, against the plain formulas."""

import pytest
import torch
from helpers import CPU, write_tiny_model
from torch.testing import assert_close

import route
from app.run.older import router_of
from data import Example, Task, tokenize
from gpt2 import load_gpt2, pack
from plumbing.devices import ON_CPU

SIGNS = {"e": "$$$", "d": "###", "c": "???", "b": "+++", "a": "==="}


@pytest.mark.parametrize("length", [64, 1023])
@pytest.mark.parametrize("cells", [10_000, 70])
def test_packed_features_equal_those_of_one_text_at_a_time(tmp_path, monkeypatch, cells, length):
    monkeypatch.setattr(ON_CPU, "batch_cells", cells)
    texts, model = (
        ["x" * 200, "a", "one text", "one other", "a"],
        load_gpt2(str(write_tiny_model(tmp_path, n_layer=12)), CPU),
    )
    states = []
    for depth in (1, 4, 8):
        model.h[depth - 1].register_forward_hook(lambda _module, _inputs, output: states.append(output[1:].mean(0)))
    for text in texts:
        model(pack([[model.eos, *route.without_middle(tokenize(model, text), length)]], [1], model.device))
    assert_close(torch.stack(states).view(5, 3, -1), route.mean_states(model, texts, length), atol=1e-3, rtol=1e-4)


def test_released_statistics_give_the_released_distance_in_any_order(model):
    texts = {"digits": [str(i * 7919) for i in range(30)], "words": [f"the {'ab' * i} is in" for i in range(30)]}
    x = {task: route.mean_states(model, some, 1023)[:, 1].double() for task, some in texts.items()}
    moments = {
        task: {"mean": rows.mean(0).float(), "covariance": torch.cov(rows.T, correction=0).float()}
        for task, rows in x.items()
    }
    stats = {task: {f"{v}.{key}": t for v in route.VIEWS for key, t in moments[task].items()} for task in x}
    pooled = sum(torch.cov(rows.T, correction=0) for rows in x.values()) / 2
    shrunk = 0.9 * pooled + 0.1 * pooled.trace() / 32 * torch.eye(32)
    gap = route.mean_states(model, ["31415"], 1023)[0, 1] - x["digits"].mean(0)
    examples = [Example("31415", "", ()), Example("the ab is on", "", ())]
    first, second = choices = router_of(model, stats)(examples)
    assert first == ("digits", -1, pytest.approx(float(gap @ shrunk.inverse() @ gap) ** 0.5, rel=1e-3))
    assert second[0] == "words" and router_of(model, dict(reversed(stats.items())))(examples) == choices
    stats["words"] = route.route_statistics(model, Task("words", [Example(t, "", ("a",)) for t in texts["words"]]))
    assert router_of(model, stats)(examples) == [(task, -1, pytest.approx(far, rel=1e-3)) for task, _, far in choices]


def test_tasks_of_one_example_each_can_be_routed(model):
    stats = {text: route.route_statistics(model, Task(text, [Example(text, "q", ("a",))])) for text in ("a", "b")}
    assert [task for task, *_ in route.Router(model, stats)([Example("b", "q", ()), Example("a", "", ())])] == [
        "b",
        "a",
    ]


def test_distance_and_angle_are_to_a_labels_mean_by_the_covariance_within_labels(model, monkeypatch):
    monkeypatch.setattr(route, "N_PER_LABEL", 40)
    texts = {label: [f"{sign}{number * 7919}" for number in range(40)] for label, sign in SIGNS.items()}
    task = Task("t", [Example(text, "", (label,)) for label in texts for text in texts[label]], tuple("abcde"))
    stored = route.route_statistics(model, task)
    assert {name: t.numel() for name, t in stored.items()} == {
        "labels": 5,
        "length": 1,
        "context.reach": 1,
        "context.means": 5 * 96,
        "context.triangle": 96 * 97 // 2,
    }
    x = [route.mean_states(model, some, 1023).flatten(1).double() for some in texts.values()]
    within = sum(torch.cov(rows.T, correction=0) for rows in x) / 5
    inverse = (0.99 * within + 0.01 * within.trace() / 96 * torch.eye(96)).inverse()
    gaps = [route.mean_states(model, ["#?1"], 1023).flatten() - rows.mean(0) for rows in x]
    router = route.Router(model, {"t": stored})
    assert [task.labels[place] for _, place in router.labels] == list(texts)
    expected = [float(gap @ inverse @ gap) ** 0.5 for gap in gaps]
    assert router.measure([Example("#?1", "", ())], torch.cdist)[0].tolist() == pytest.approx(expected, rel=1e-3)
    centre = torch.stack([rows.mean(0) for rows in x]).mean(0)
    point, *means = (rows.mean(0) - centre for rows in (route.mean_states(model, ["#?1"], 1023).flatten(1), *x))
    expected = [float(point @ inverse @ m / (point @ inverse @ point * (m @ inverse @ m)).sqrt()) for m in means]
    assert router.measure([Example("#?1", "", ())], router.cosines)[0].tolist() == pytest.approx(expected, abs=1e-3)
    sides = torch.stack(means[1:], 1)
    on_span = sides @ torch.linalg.solve(sides.T @ inverse @ sides, sides.T @ inverse @ point)
    off_span = (point - on_span) @ inverse @ (point - on_span)
    squares = torch.stack([(on_span - m) @ inverse @ (on_span - m) + 0.01 * off_span for m in means])
    expected = squares**-5 / ((squares**-5).sum() + (squares.mean() / 2) ** -5)
    assert router.log_probs([Example("#?1", "", ())])[0].tolist() == pytest.approx(expected.log().tolist(), abs=0.01)
    monkeypatch.setattr(route, "N_PER_LABEL", 1)
    assert not route.route_statistics(model, task)["context.triangle"].any()


def test_each_task_is_compared_with_as_much_of_a_text_as_its_statistics_read(model):
    def task(name, sign):
        return Task(name, [Example(f"{'x' * 70} {number} {sign}", "", ("a",)) for number in range(9)])

    stats = {name: route.route_statistics(model, task(name, sign)) for name, sign in (("new", "$$$"), ("old", "###"))}
    del stats["old"]["length"]
    endings = [Example(f"{'x' * 70} 1 {sign}", "", ()) for sign in ("$$$", "###")]
    (new, old), (other_new, other_old) = router_of(model, stats).measure(endings, torch.cdist).tolist()
    assert old == other_old and new < other_new / 2
