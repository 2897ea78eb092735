"""The benchmark's two sides do the same work, and it counts that work rightly. Nothing here is timed."""

import pytest
from torch.utils.flop_counter import FlopCounterMode

from adapter import Adapters, plugged_in
from bench.compare import useful_flops
from bench.sides import Ours, Peer
from data import encode, load, plan_epoch
from plumbing.corpora import SAMPLE_FOLDER, Source
from train import backward


@pytest.fixture
def examples():
    return load(Source(SAMPLE_FOLDER), "srl", "dev", limit=10)[0]


def test_both_sides_have_the_same_parameters_losses_and_answers(teach, tiny_folder, model, examples):
    pytest.importorskip("adapters", reason="the peer, adapters, is not installed")
    path = teach("srl", "--widths", 4, 8, "--lr", 0.05) / "adapters/srl.safetensors"
    ours, peer = Ours(str(tiny_folder), path), Peer(str(tiny_folder), path)
    steps = plan_epoch(encode(model, examples, 40), 4, 8, seed=0)
    assert ours.trainable() == peer.trainable()
    assert ours.train(steps) == pytest.approx(peer.train(steps), abs=1e-4)
    assert ours.answer(examples) == peer.answer(examples, batch_size=4)


def test_useful_flops_are_what_torch_counts_in_the_linear_layers(model, examples):
    step = encode(model, examples, 40)
    with plugged_in(model, Adapters(model, (4, 8), True)), FlopCounterMode(display=False) as counter:
        backward(model, step)
    counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm"))
    assert useful_flops(model, (4, 8), [step]) == counted
