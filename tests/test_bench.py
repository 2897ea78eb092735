"""The benchmark's two sides do the same work, and it counts that work rightly. Nothing here is timed."""

import os
import re
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from helpers import CPU, UNEVEN, encode, results, write_tickets, write_tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import api
import speed
from adapter import Adapters, plugged_in
from app.evaluate import main as evaluate_main
from app.tasks.builtin import SAMPLE_FOLDER, DataFolder
from app.tasks.source import load
from bench import compare, confidence, parts, routing, small_data
from bench.compare import useful_flops
from bench.harness import windows
from bench.sides import Ours, Peer, peer_precisions
from bench.techniques import IN_BFLOAT16, TRIALS, WITHOUT, Switchable, question_last
from data import Example, plan_epoch
from train import backward


@pytest.fixture
def examples(model):
    return encode(model, load(DataFolder(SAMPLE_FOLDER), "srl", "dev", limit=10)[0], 40)


def test_both_sides_have_the_same_parameters_losses_and_answers(teach, tiny_folder, model, examples):
    pytest.importorskip("adapters", reason="the peer, adapters, is not installed")
    path = teach("srl", "--widths", 4, 8, "--lr", 0.05) / "adapters/srl.safetensors"
    ours, peer = Ours(str(tiny_folder), path), Peer(str(tiny_folder), path)
    steps = plan_epoch(examples, 4, 8, seed=0)
    assert ours.trainable() == peer.trainable()
    assert ours.train(steps) == pytest.approx(peer.train(steps), abs=1e-4)
    assert ours.answer(examples) == peer.answer(examples, batch_size=4)
    for precision in ("mixed", "bfloat16"):
        rounded = Peer(str(tiny_folder), path, precision=precision).train(steps)
        assert rounded != peer.train(steps) and rounded == pytest.approx(peer.train(steps), rel=0.05)


@pytest.mark.parametrize("has_it", [True, False])
def test_the_comparison_covers_each_precision_that_the_cpu_has(teach, monkeypatch, has_it):
    monkeypatch.setattr(compare, "find_spec", lambda _: True)
    run, raced = teach("sst"), []
    monkeypatch.delenv("LIFELONG_PLAIN_CPU")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_it})
    monkeypatch.setattr(compare, "race", lambda *_: raced.append(peer_precisions(CPU)[-1]) or {"answering": 1.0})
    compare.main([str(run), "--device", "cpu"])
    assert raced == ["bfloat16"] * has_it + ["float32"]


def test_useful_flops_are_what_torch_counts_in_the_linear_layers(model, examples):
    with plugged_in(model, Adapters(model, (4, 8), True)), FlopCounterMode(display=False) as counter:
        backward(model, examples)
    counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm"))
    assert useful_flops(model, (4, 8), [examples]) == counted


class Kernels(TorchDispatchMode):
    """Notes each kernel that runs, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        self.seen[kernel, tuple(arg.shape for arg in args if isinstance(arg, torch.Tensor))] += 1
        return kernel(*args, **kwargs or {})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that is wide enough for every technique, and an adapter whose lowest block is untrained."""
    folder = write_tiny_model(tmp_path_factory.mktemp("wide"), channels=256, scale=0.05)
    api.learn(folder / "run", "sst", model=folder, device="cpu", sample=True, limit=4, epochs=1, widths=(4, 6), lr=0.01)
    return str(folder), folder / "run/adapters/sst.safetensors"


OPEN = ("the output layer in slices", "dropping finished rows")  # the techniques that need answers without labels


def first_row_ends_at_once(rule, so_far):
    return (so_far == rule.eos).any(1) | ((torch.arange(len(so_far)) == 0) & (so_far.size(1) == 1))


@pytest.mark.parametrize("technique", WITHOUT)
def test_switching_a_technique_off_changes_the_work_and_no_result(trained, examples, monkeypatch, request, technique):
    def outcome(call, *args):
        with Kernels() as kernels:
            return call(*args), kernels.seen

    if rounds := technique in IN_BFLOAT16:
        request.getfixturevalue("packing")
        monkeypatch.setattr(speed, "has_bfloat16", lambda _: not os.environ.get("LIFELONG_PLAIN_CPU"))
        request.addfinalizer((restored := patch.dict(os.environ, LIFELONG_PLAIN_CPU="")).stop)
        restored.start()
    monkeypatch.setattr(speed, "SLICE", 100)
    monkeypatch.setattr(speed, "BAND", 16)
    if technique == "dropping finished rows":
        monkeypatch.setattr("gpt2.TopK.is_finished", first_row_ends_at_once)
    ours, work = Switchable(*trained), {"train": [examples[:3]], "answer": examples[:3]}
    ours.labels = () if technique in OPEN else ("yes, it is", "no, it is not")
    ours.limit = 16
    for method in [method for method in TRIALS if technique in TRIALS[method]]:
        _, (usual, its_work), (_, again) = (outcome(getattr(ours, method), work[method]) for _ in range(3))
        plain, other_work = outcome(ours.without, technique, method, work[method])
        assert plain == (usual if method == "answer" else pytest.approx(usual, abs=0.03 if rounds else 1e-5))
        assert other_work != its_work == again  # the first call is another, since it makes the weights' copies


def test_putting_the_question_back_gives_the_papers_order(model):
    assert [question_last(e) for e in encode(model, UNEVEN, 50, question_first=True)] == encode(model, UNEVEN, 50)


def test_windows_are_spread_evenly_and_never_overlap():
    assert windows(list(range(20)), 2, 4) == [3, 4, 5, 6, 13, 14, 15, 16]
    assert windows(list(range(20)), 1, 4) == [8, 9, 10, 11]
    assert windows(list(range(5)), 3, 4) == [0, 1, 2, 3, 4]


def test_the_routing_benchmark_counts_what_evaluate_does(teach, tiny_folder, capsys):
    evaluate_main([str(teach("sst srl", "--limit", 999, "--epochs", 1)), "--context-only", "--device", "cpu"])
    shares = re.findall(r"[\d.]+%", capsys.readouterr().out.split("from \\ to")[1])
    routing.main(["sst", "srl", "--context-only", "--model", str(tiny_folder), "--data-dir", str(SAMPLE_FOLDER)])
    assert len(shares) == 3 and re.findall(r"[\d.]+%", capsys.readouterr().out) == shares


def test_auroc_on_pairs_counted_by_hand():
    assert confidence.auroc([3, 2], [1, 2, 4]) == pytest.approx(100 * (2 + 1.5) / 6)


def test_the_confidence_benchmark_asks_with_each_task_left_out(teach, tmp_path, capsys, monkeypatch):
    files = f"{write_tickets(tmp_path / 'train.csv')},{write_tickets(tmp_path / 'test.csv', first=100)}"
    run = teach(f"tickets={files}", "--parts", 2, "--limit", 99, "--lr", 0.01)
    routers, values, ask = [], [], confidence.ask

    def recorded(loaded, examples):
        routers.append(list(loaded.router.by_task))
        answered = ask(loaded, examples)
        values.append([value for value, _ in answered])
        return answered

    monkeypatch.setattr(confidence, "ask", recorded)
    confidence.main([str(run), "sst", "--limit", "9", "--data-dir", str(SAMPLE_FOLDER)])
    assert routers == [["tickets-1", "tickets-2"]] * 2 + [["tickets-2"]] * 2 + [["tickets-1"]] * 2
    printed = re.findall(r"AUROC, (?:texts|each).*: ([\d.]+)", capsys.readouterr().out)
    areas = [confidence.auroc(*values[first : first + 2]) for first in (0, 2, 4)]
    assert printed == [f"{areas[0]:.1f}", f"{(areas[1] + areas[2]) / 2:.1f}"]


def test_the_confidence_benchmark_needs_two_tasks_to_leave_one_out(teach, tmp_path, capsys):
    confidence.main([str(teach(str(write_tickets(tmp_path / "tickets.csv"))))])
    assert "No task can be left out" in capsys.readouterr().out


def test_the_small_data_benchmark_scores_both_sides_on_the_same_rows(tiny_folder, tmp_path, capsys):
    pytest.importorskip("sklearn", reason="scikit-learn is not installed")
    pytest.importorskip("transformers", reason="the peer, transformers, is not installed")
    (tmp_path / "yahoo").mkdir()
    write_tickets(tmp_path / "yahoo/test.csv", first=1000)
    rows = "".join(f"{n} {text}\n" for n in range(101) for text in ("refund $$$$,refund", "card ####,card"))
    (tmp_path / "yahoo/train.csv").write_text("text,label\n" + rows, encoding="utf-8")
    models = ["--model", str(tiny_folder), "--encoder", str(tiny_folder)]
    small_data.main([str(tmp_path), "--sets", "yahoo", *models, "--out", str(tmp_path / "out")])
    stored = results(tmp_path / "out/yahoo")
    ours, *_, words, encoder = map(float, re.findall(r"[\d.]+", capsys.readouterr().out.splitlines()[-1]))
    assert (ours, words) == (round(stored["scores"]["mine"]["em"], 1), 75) and encoder <= 75  # one in four is untaught
    taught, unseen = ([Example(f"{sign * 9}{n}", "", (sign,)) for sign in "$#" for n in some] for some in ("123", "45"))
    assert small_data.sentence_encoder(str(tiny_folder), taught, unseen) == 100
    assert stored["trained_on"]["mine"]["examples"] == 200


def test_the_parts_benchmark_counts_what_grows(tiny_folder, capsys):
    parts.main(["--parts", "2", "6", "--model", str(tiny_folder), "--device", "cpu"])
    for line in capsys.readouterr().out.splitlines()[1:]:
        n, scored, reads, parses = map(int, line.split()[:4])
        assert scored == n * (n + 1) // 2 and reads <= 2 * scored + 2 * n and parses == 2
