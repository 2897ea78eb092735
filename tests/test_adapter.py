"""Table 5, and what plugging adapters in and out does."""

import pytest
import torch
from helpers import CPU

from adapter import Adapters, plugged_in, restore
from gpt2 import GPT2, Config, pack
from train import FAST, FAST_BY_TASK, PAPER


def count(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("recipe", [PAPER, FAST, *FAST_BY_TASK.values()])
def test_every_cell_of_table_5(model, recipe):
    with torch.device("meta"):
        small = GPT2(Config(), model.tokenizer)
        adapters = Adapters(small, recipe.widths, recipe.normalize)

    def column():
        # The table misses one 768-wide vector in each block, and the final LayerNorm.
        return [count(small.h[0]) - 768, count(small.h) - 12 * 768, count(small) - 12 * 768 - count(small.ln_f)]

    assert count(small) == 124_442_880 == 124_439_808 + 4 * 768
    lamol = column()
    with plugged_in(small, adapters):
        ours = column()
    assert ours == [8_072_320, 96_867_840, 136_254_720]
    assert lamol == [7_087_104, 85_045_248, 124_432_128]
    increase = [a - b for a, b in zip(ours, lamol, strict=True)]
    assert increase == [985_216, 11_822_592, 11_822_592]
    assert [round(100 * a / b, 2) for a, b in zip(increase, lamol, strict=True)] == [13.90, 13.90, 9.50]


def test_only_the_adapters_that_are_plugged_in_count(model):
    batch = pack([[5, 6, 7]], [3], CPU)
    pretrained = model(batch)
    with plugged_in(model, Adapters(model, (4, 6), True)):
        assert model(batch).equal(pretrained)  # a zero start
    with pytest.raises(KeyError), plugged_in(model, Adapters(model, (4, 6), True, up_std=0.5)):
        assert not model(batch).allclose(pretrained)
        raise KeyError
    assert model(batch).equal(pretrained)


def test_the_outer_adapters_are_back_after_an_inner_with(model):
    outer, inner = (Adapters(model, (4, 6), True, up_std=0.5) for _ in range(2))
    pretrained = model.logits([5, 6])
    with plugged_in(model, outer):
        before = model.logits([5, 6])
        with plugged_in(model, inner):
            assert not model.logits([5, 6]).allclose(before)
        with plugged_in(model, None):
            assert model.logits([5, 6]).equal(pretrained)
        assert model.logits([5, 6]).equal(before)


def test_new_adapters_are_all_that_can_train_and_restored_ones_are_frozen(model):
    adapters = Adapters(model, (4, 6), True)
    with plugged_in(model, adapters):
        assert {id(w) for w in model.parameters() if w.requires_grad} == {id(w) for w in adapters.parameters()}
    with plugged_in(model, restore(model, adapters.state_dict(), (4, 6), True)):
        assert not any(weight.requires_grad for weight in model.parameters())
