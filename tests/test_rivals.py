"""Each rival computes what its paper defines, written out a second time, and has the effect that its paper claims."""

import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import plain_logits, plain_loss
from torch.testing import assert_close

import route
import train
from adapter import Adapters, plugged_in
from data import Example, Task, encode_all, tokenize
from evaluate import predict
from examples import (
    der,
    ewc,
    ewc_whole,
    frozen,
    joint,
    lda,
    lora,
    lwf,
    means,
    merge,
    orthogonal,
    progressive,
    prompts,
    replay,
    shared,
)

STREAM = [
    Task("mood", [Example("good", "", ("up",)), Example("awful", "", ("down",))], ("up", "down")),
    Task("side", [Example("xx", "", ("left",)), Example("yyy", "", ("right",))], ("left", "right")),
    Task("size", [Example("QQQQ", "", ("big",)), Example("z", "", ("small",))], ("big", "small")),
]
RECIPE = replace(train.FAST, lr=0.01, widths=(16, 16))


@pytest.fixture
def model(model):
    model.ln_f.weight *= 3  # a frozen output layer has to be able to make confident predictions
    return model


def learn(method, model, tasks=STREAM[:2], earlier=(), **settings):
    recipe = replace(RECIPE, **{"epochs": 5} | settings)
    return list(method.lifelong(model, [(task, recipe) for task in tasks], 0, earlier))


def knows(model, learnt, task):
    """With no task named."""
    form = replace(learnt.form, labels=("up", "down", "left", "right"), answer_limit=9)
    return predict(model, replace(learnt, form=form), task.examples) == [e.answers[0] for e in task.examples]


def encoded(model, learnt, task):
    return encode_all(model, learnt.form, task.examples)


def answer_logits(model, example):
    return plain_logits(model, example.prompt + example.answer)[len(example.prompt) - 1 : -1]


def trained_in(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def gradients_in(model):
    found = {name: weight.grad for name, weight in trained_in(model).items()}
    model.zero_grad()
    return found


def assert_the_third_task_has_the_loss(method, model, monkeypatch, naive_loss, moved=0.05):
    """In place of its training: move the weights, and compare one step's gradient with the naive loss's, by name."""
    earlier, checked = learn(method, model), []

    def compare(model, examples, recipe, seed, journal, backward):
        for weight in trained_in(model).values():
            weight.data.add_(torch.randn_like(weight), alpha=moved)
        torch.manual_seed(1)
        backward(model, examples, 0.0)
        found = gradients_in(model)
        torch.manual_seed(1)
        naive_loss(earlier, examples).backward()
        assert_close(found, gradients_in(model), atol=1e-4, rtol=1e-3)
        plain_loss(model, examples).backward()
        checked.append(any(not found[name].allclose(plain, atol=1e-3) for name, plain in gradients_in(model).items()))

    monkeypatch.setattr(method, "fit", compare)
    learn(method, model, STREAM[2:], earlier)
    assert checked == [True]  # it is not just the plain loss


def test_shared_adapters_are_one_set_that_is_trained_on_each_task_in_turn(model):
    [first] = learn(shared, model, STREAM[:1])
    with plugged_in(model, expected := copy.deepcopy(first.adapters).requires_grad_(True)):
        train.fit(model, encoded(model, first, STREAM[1]), replace(RECIPE, epochs=5), 0)
    [second] = learn(shared, model, STREAM[1:2], [first])
    assert second.adapters is first.adapters
    assert_close(first.adapters.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_shared_adapters_forget(model):
    [first] = learn(shared, model, STREAM[:1], epochs=100)
    assert knows(model, first, STREAM[0])
    [second] = learn(shared, model, STREAM[1:2], [first], epochs=100)
    assert knows(model, second, STREAM[1]) and not knows(model, first, STREAM[0])


@pytest.mark.parametrize(
    ("method", "on", "off"),
    [(replay, {}, {"RATIO": 0}), (der, {}, {"ALPHA": 0, "BETA": 0}), (der, {"ALPHA": 1, "BETA": 0}, {"ALPHA": 0})],
)
def test_replay_keeps_the_old_task_beside_the_new_one_unless_it_is_switched_off(model, monkeypatch, method, on, off):
    def known(constants):
        for name, value in constants.items():
            monkeypatch.setattr(method, name, value)
        return [knows(model, *pair) for pair in zip(learn(method, model, epochs=120), STREAM, strict=False)]

    assert [known(on), known(off)] == [[True, True], [False, True]]


def test_replays_loss_is_that_of_the_step_and_as_many_old_examples(model, monkeypatch):
    def naive(earlier, examples):
        buffer = [example for old in earlier for example in encode_all(model, old.form, old.examples)]
        assert len(buffer) == 4
        return plain_loss(model, [*examples, *(buffer[index] for index in torch.randperm(4)[:2])])

    assert_the_third_task_has_the_loss(replay, model, monkeypatch, naive)


@pytest.mark.parametrize("method", [replay, der])
def test_the_buffer_has_a_fixed_size_and_is_shared_out_among_tasks_and_labels(model, monkeypatch, method):
    monkeypatch.setattr(method, "BUFFER", 12)
    monkeypatch.setattr(method, "PER_LABEL", 2)
    labelled = Task("sorted", [Example(str(n), "", ("abc"[n // 10],)) for n in range(30)], ("a", "b", "c"))
    free = [Task(name, [Example(str(n), "", (str(n),)) for n in range(30)]) for name in "xy"]
    learnt, sizes = [], []
    for each in method.lifelong(model, [(task, replace(RECIPE, steps=1)) for task in (labelled, *free)]):
        learnt.append(each)
        sizes.append([len(old.examples) for old in learnt])
    assert sizes == [[6], [6, 6], [4, 4, 4]]
    assert sorted(Counter(example.answers for example in learnt[0].examples).values()) == [1, 1, 2]
    assert learnt[1].examples != free[0].examples[:4]
    assert [len(each.memory) for each in learnt] == [4 * (method is der)] * 3


def test_der_notes_each_kept_examples_logits_when_its_task_ends(model):
    [learnt] = learn(der, model, STREAM[:1])
    with plugged_in(model, learnt.adapters):
        logits = [answer_logits(model, example) for example in encode_all(model, learnt.form, learnt.examples)]
    expected = [each - each.mean(1, keepdim=True) for each in logits]
    assert_close([noted.float() for noted in learnt.memory.values()], expected, atol=0.01, rtol=0.001)


def test_ders_loss_is_the_new_one_and_old_logits_and_old_answers(model, monkeypatch):
    def naive(earlier, examples):
        old = [example for each in earlier for example in encode_all(model, each.form, each.examples)]
        noted = [each.memory[str(number)] for each in earlier for number in range(2)]
        for_logits, for_answers = torch.randperm(4)[:2], torch.randperm(4)[:2]
        gaps = [
            now - now.mean() - then
            for i in for_logits
            for now, then in zip(answer_logits(model, old[i]), noted[i], strict=True)
        ]
        dark = sum(gap.square().mean() for gap in gaps) / len(gaps)
        return plain_loss(model, examples) + 0.3 * dark + 0.7 * plain_loss(model, [old[i] for i in for_answers])

    monkeypatch.setattr(der, "ALPHA", 0.3)
    monkeypatch.setattr(der, "BETA", 0.7)
    assert_the_third_task_has_the_loss(der, model, monkeypatch, naive)


def test_joint_trains_on_every_example_so_far_in_the_others_steps_and_knows_all(model, monkeypatch):
    calls, fit = [], joint.fit
    monkeypatch.setattr(joint, "fit", lambda *args: calls.append(args[1:3]) or fit(*args))
    first, second = learn(joint, model, epochs=120, batch_size=2)
    examples, recipe = calls[1]
    assert examples == encoded(model, first, STREAM[0]) + encoded(model, second, STREAM[1])
    assert [len(step) for step in train.plan_steps(examples, recipe, 0)] == [4] * 120
    assert knows(model, first, STREAM[0]) and knows(model, second, STREAM[1])  # which shared adapters alone do not


def old_answers(model, example, *tasks):
    """The logits of the tokens in the tasks' answers."""
    tokens = sorted(
        {token for task in tasks for label in task.labels for token in tokenize(model, label)} | {model.eos}
    )
    return answer_logits(model, example)[:, tokens]


@pytest.mark.parametrize("heads", [[STREAM[:2]], [STREAM[:1], STREAM[1:2]]], ids=["one head", "two"])
def test_lwfs_loss_is_the_new_one_and_the_old_tasks_softened_answers(model, monkeypatch, heads):
    def softened(logits):  # as the paper has it: the probabilities to the power of 1 / T
        powers = logits.softmax(1) ** (1 / 3)
        return powers / powers.sum(1, keepdim=True)

    def naive(_, examples):
        loss = plain_loss(model, examples)
        for example, tasks in ((example, tasks) for example in examples for tasks in heads):
            with plugged_in(model, teacher):
                said = softened(old_answers(model, example, *tasks))
            kept = -(said * softened(old_answers(model, example, *tasks)).log()).sum()
            loss = loss + 0.7 * kept / sum(len(each.answer) for each in examples)
        return loss

    monkeypatch.setattr(lwf, "ONE_HEAD", len(heads) == 1)
    monkeypatch.setattr(lwf, "STRENGTH", 0.7)
    monkeypatch.setattr(lwf, "TEMPERATURE", 3)
    teacher = learn(lwf, model)[1].adapters
    assert_the_third_task_has_the_loss(lwf, model, monkeypatch, naive)


def test_lwf_keeps_the_old_tasks_outputs_on_the_new_inputs_unless_it_is_switched_off(model, monkeypatch):
    def change(strength):
        monkeypatch.setattr(lwf, "STRENGTH", strength)
        [first] = learn(lwf, model, STREAM[:1], epochs=60)
        before = outputs(first)
        learn(lwf, model, STREAM[1:2], [first], epochs=100)
        return F.kl_div(outputs(first), before, log_target=True, reduction="batchmean")

    def outputs(learnt):
        with plugged_in(model, learnt.adapters):
            logits = [old_answers(model, example, STREAM[0]) for example in encoded(model, learnt, STREAM[1])]
        return torch.cat(logits).log_softmax(1)

    assert change(10) < change(0) / 10


each_ewc = pytest.mark.parametrize("method", [ewc, ewc_whole])


def weights_by_name(model, learnt):
    return dict((learnt.adapters or model).named_parameters())


@each_ewc
def test_ewcs_needs_are_the_fisher_information_up_to_one_factor(model, method):
    [learnt] = learn(method, model, STREAM[:1])
    weights = {name: weight.requires_grad_(True) for name, weight in weights_by_name(model, learnt).items()}
    fisher = dict.fromkeys(weights, 0)
    with plugged_in(model, learnt.adapters):
        for example in encoded(model, learnt, STREAM[0]):
            log_probability = answer_logits(model, example).log_softmax(1)[range(len(example.answer)), example.answer]
            for name, weight in weights.items():
                fisher[name] += torch.autograd.grad(log_probability.sum(), weight, retain_graph=True)[0] ** 2
    mean = sum(map(torch.sum, fisher.values())) / sum(map(torch.numel, fisher.values()))
    for name, weight in weights.items():
        assert_close(learnt.memory[f"need {name}"], fisher[name] / mean, atol=1e-2, rtol=1e-2)
        assert learnt.memory[f"value {name}"].equal(weight)


@each_ewc
def test_ewcs_rows_come_from_all_of_a_sorted_file(model, monkeypatch, method):
    task, seen = Task("sorted", [Example(str(n), "", ("ab"[n // 50],)) for n in range(100)]), []
    monkeypatch.setattr(method, "N_ROWS", 20)
    monkeypatch.setattr(method, "fit", lambda *_: None)
    monkeypatch.setattr(ewc, "backward", lambda m, rows: seen.append(tuple(rows[0].answer)) or train.backward(m, rows))
    learn(method, model, [task])
    assert len(seen) == 20 and len(set(seen)) == 2


@each_ewc
def test_ewcs_loss_has_a_spring_from_each_weight_to_its_own_value_after_each_task(model, monkeypatch, method):
    def naive(earlier, examples):
        loss = plain_loss(model, examples)
        for old in earlier:
            for name, weight in weights_by_name(model, old).items():
                loss = loss + 3 / 2 * (old.memory[f"need {name}"] * (weight - old.memory[f"value {name}"]) ** 2).sum()
        return loss

    monkeypatch.setattr(method, "STRENGTH", 3)
    assert_the_third_task_has_the_loss(method, model, monkeypatch, naive)


@each_ewc
def test_ewcs_springs_have_a_gradient_of_exactly_0_before_anything_has_moved(model, monkeypatch, method):
    def only_the_springs(model, examples, recipe, seed, journal, backward):
        with monkeypatch.context() as patch:
            patch.setattr(ewc, "backward", lambda *_: None)
            backward(model, examples, 0.0)
        pulls.extend(gradients_in(model).values())

    earlier, pulls = learn(method, model, STREAM[:1]), []
    monkeypatch.setattr(method, "fit", only_the_springs)
    learn(method, model, STREAM[1:2], earlier)
    assert pulls and not any(pull.any() for pull in pulls)


@each_ewc
def test_stiff_springs_cut_the_weighted_drift_a_hundredfold(model, monkeypatch, method):
    def drift(strength):
        monkeypatch.setattr(method, "STRENGTH", strength)
        old, new = (learnt.memory for learnt in learn(method, copy.deepcopy(model), epochs=40))
        names = [name.removeprefix("need ") for name in old if name.startswith("need ")]
        return sum((old[f"need {n}"] * (new[f"value {n}"] - old[f"value {n}"]) ** 2).sum() for n in names)

    assert drift(100) < drift(0) / 100


def merged(model, loras_by_block, alpha):
    """A copy of the model in which each product is added to the weights of the queries or the values."""
    model, C = copy.deepcopy(model), model.config.n_embd
    for block, loras in zip(model.h, loras_by_block, strict=True):
        for each in loras:
            rank = len(each.down_q.weight)
            block.attn.c_attn.weight[:C] += alpha / rank * each.up_q.weight @ each.down_q.weight
            block.attn.c_attn.weight[2 * C :] += alpha / rank * each.up_v.weight @ each.down_v.weight
    return model


def test_lora_adds_a_scaled_product_of_its_own_to_the_queries_and_to_the_values(model):
    [learnt] = learn(lora, model, STREAM[:1], widths=(4, 0))
    expected, plain = (
        plain_logits(merged(model, [[each] for each in learnt.adapters], 32), [1, 2]),
        model.logits([1, 2]),
    )
    with learnt.plugged_in(model, learnt.adapters):
        assert_close(model.logits([1, 2]), expected, atol=1e-3, rtol=0)
    with lora.plugged_in(model, lora.blank(model, [RECIPE])):
        assert model.logits([1, 2]).equal(plain) and not plain.allclose(expected, atol=0.1)
    assert not learnt.adapters[0].down_q.weight.allclose(learnt.adapters[0].down_v.weight)


@pytest.mark.parametrize(("method", "lr"), [(lora, 0.01), (prompts, 0.1)])
def test_small_modules_learn_each_task_and_keep_it_unless_they_cannot_learn(model, method, lr):
    def losses(rate):
        for learnt, task in zip(learn(method, model, epochs=150, lr=rate), STREAM, strict=False):
            with learnt.plugged_in(model, learnt.adapters):
                yield train.backward(copy.deepcopy(model).requires_grad_(True), encoded(model, learnt, task))[0]

    assert all(trained < untrained / 2 for trained, untrained in zip([*losses(lr)], [*losses(0)], strict=True))


def test_orthogonal_loras_add_up_and_leave_the_old_ones_alone(model):
    [first] = learn(orthogonal, model, STREAM[:1])
    before = copy.deepcopy(first.adapters.state_dict())
    [second] = learn(orthogonal, model, STREAM[1:2], [first])
    assert_close({name: second.adapters.state_dict()[name] for name in before}, before, atol=0, rtol=0)
    expected = plain_logits(merged(model, second.adapters, 32), [1, 2])
    with first.plugged_in(model, first.adapters):
        assert_close(model.logits([1, 2]), expected, atol=1e-3, rtol=0)
    assert [len(loras) for loras in first.adapters] == [2, 2]


def overlap_of(sums):
    """Of each row that the newest LoRA reads with each that an older one does."""
    pairs = [(old, loras[-1]) for loras in sums for old in list(loras)[:-1]]
    downs = [
        (getattr(old, name).weight, getattr(new, name).weight) for old, new in pairs for name in ("down_q", "down_v")
    ]
    return sum((one @ other).abs() for old, new in downs for one in old for other in new)


def test_orthogonals_loss_adds_the_absolute_overlaps(model, monkeypatch):
    def naive(earlier, examples):
        return plain_loss(model, examples) + 0.5 * overlap_of(earlier[0].adapters)

    monkeypatch.setattr(orthogonal, "STRENGTH", 0.5)
    assert_the_third_task_has_the_loss(orthogonal, model, monkeypatch, naive)


def test_o_loras_own_strength_cuts_the_overlap_tenfold(model, monkeypatch):
    def overlap(strength):
        monkeypatch.setattr(orthogonal, "STRENGTH", strength)
        return overlap_of(learn(orthogonal, model, epochs=60, widths=(4, 0))[1].adapters)

    assert overlap(0.5) < overlap(0) / 10


def test_a_soft_prompt_stands_where_the_embeddings_of_tokens_before_the_text_would(model):
    [learnt] = learn(prompts, model, STREAM[:1], lr=0.1)
    [example, _] = encoded(model, learnt, STREAM[0])
    text = [*tokenize(model, "good"), model.ans]
    with learnt.plugged_in(model, learnt.adapters):
        found = model.logits(example.prompt)[-1]
    assert learnt.adapters.weight.shape == (prompts.LENGTH, 32) and example.prompt[prompts.LENGTH :] == text
    spare = [token for token in range(100, 256) if token not in text][: prompts.LENGTH]
    model.wte.weight[spare] = learnt.adapters.weight
    assert_close(found[:100], plain_logits(model, spare + text)[-1, :100], atol=1e-3, rtol=0)


def test_a_soft_prompt_leaves_room_for_itself_beside_a_text_that_is_too_long(model):
    [learnt] = learn(prompts, model, STREAM[:1], epochs=1)
    assert predict(model, learnt, [Example("x" * 2000, "", ())])[0] in STREAM[0].labels


def test_means_answers_with_the_class_whose_mean_of_features_is_nearest(model):
    def features(text):
        states = []
        with model.ln_f.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0])):
            model.logits([model.eos, *tokenize(model, text)])
        pooled = states[0][1:].mean(0)
        return pooled / pooled.norm()

    def task(name, letters):
        return Task(name, [Example(letter * n + "q", "", (letter,)) for letter in letters for n in (4, 6, 9)])

    tasks, asked = [task("one", "ab"), task("two", "cde")], ["aaaab", "bbbbbq", "ccdcc", "deddd", "eeee", "xyz", "ad"]
    learnt = learn(means, model, tasks)
    classes = {letter: sum(features(letter * n + "q") for n in (4, 6, 9)) / 3 for letter in "abcde"}
    assert_close(learnt[0].memory | learnt[1].memory, classes, atol=1e-4, rtol=0)
    found = means.predict(model, learnt, examples := [Example(text, "", ()) for text in asked])
    assert found == [min(classes, key=lambda name: (features(text) - classes[name]).norm()) for text in asked]
    assert found[:5] == list("abcde") and set(means.predict(model, learnt[:1], examples)) == {"a", "b"}
    assert means.predict(model, learn(means, model, tasks[::-1]), examples) == found  # so nothing is forgotten


def test_frozen_gives_the_label_that_the_stock_model_spells_and_changes_nothing(model):
    before = copy.deepcopy(model.state_dict())
    [learnt] = frozen.lifelong(model, [(STREAM[0], RECIPE)])
    texts = [f"{letter * n}" for letter in "abQ$z" for n in (1, 7)]
    firsts = [tokenize(model, label)[1] for label in STREAM[0].labels]  # after the space that both begin with
    space = tokenize(model, "up")[:1]
    chosen = [plain_logits(model, [*tokenize(model, text), model.ans, *space])[-1, firsts].argmax() for text in texts]
    assert predict(model, learnt, [Example(text, "", ()) for text in texts]) == [STREAM[0].labels[i] for i in chosen]
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_lda_answers_by_the_discriminant_of_all_tasks_covariance_within_classes(model):
    def task(name, letters):
        return Task(name, [Example(f"{letter * 3} {7**n}", "", (letter,)) for letter in letters for n in range(9)])

    def features(examples):
        return route.mean_states(model, [example.context for example in examples], 1023).flatten(1).double()

    tasks = [task("one", "ab"), task("two", "cde")]
    rows = {letter: features(task("", letter).examples) for letter in "abcde"}
    within = sum(torch.cov(x.T, correction=0) for x in rows.values()) / 5
    inverse = ((1 - lda.SHRINKAGE) * within + lda.SHRINKAGE * within.trace() / 96 * torch.eye(96)).inverse()
    centres = torch.stack([x.mean(0) for x in rows.values()])
    asked = [Example(f"{one}{other} {'z' * n}", "", ()) for one in "abcde" for other in "abcde" for n in (1, 9)]
    scores = features(asked) @ inverse @ centres.T - (centres @ inverse * centres).sum(1) / 2  # the paper's W and b
    for stream in (tasks, tasks[::-1]):
        learnt = list(lda.lifelong(model, [(each, RECIPE) for each in stream]))
        assert lda.predict(model, learnt, asked) == ["abcde"[best] for best in scores.argmax(1)]
    assert lda.predict(model, learnt[1:], asked) == ["ab"[best] for best in scores[:, :2].argmax(1)]
    assert (scores.argmax(1) != torch.cdist(features(asked), centres).argmin(1)).any()  # the covariance has a say


def test_progressive_prompts_are_read_newest_first_and_only_the_newest_learns(model):
    [first] = learn(progressive, model, STREAM[:1], lr=0.1)
    old = first.adapters.weight.clone()
    [second] = learn(progressive, model, STREAM[1:2], [first], lr=0.1)
    new = second.adapters[1].weight
    assert first.adapters.weight.equal(old) and second.adapters[0] is first.adapters[0]
    assert torch.cdist(new, model.wte.weight).amin(1).min() > 0.1  # it has left the tokens that it began as
    [example, _] = encoded(model, second, STREAM[1])
    with second.plugged_in(model, second.adapters):
        found = model.logits(example.prompt)[-1]
    text = [*tokenize(model, "xx"), model.ans]
    spare = [token for token in range(100, 256) if token not in text][: 2 * progressive.LENGTH]
    model.wte.weight[spare] = torch.cat([new, old])
    assert_close(found[:100], plain_logits(model, spare + text)[-1, :100], atol=1e-3, rtol=0)


def test_merging_takes_each_weights_largest_move_in_a_stream_of_plain_fine_tuning(model):
    def flat(adapters):
        return torch.nn.utils.parameters_to_vector(adapters.parameters()).detach()

    torch.manual_seed(0)
    start = flat(Adapters(model, RECIPE.widths, RECIPE.normalize))
    tasks = [(task, replace(RECIPE, epochs=5)) for task in STREAM]
    vectors = torch.stack([flat(learnt.adapters) - start for learnt in shared.lifelong(model, tasks)])
    largest = vectors.abs().argmax(0, keepdim=True)
    *earlier, last = merge.lifelong(model, tasks)
    is_clear = vectors.abs().topk(2, 0).values.diff(dim=0)[0] < -1e-6  # or rounding decides
    expected = start + merge.SCALE * vectors.gather(0, largest)[0]
    assert_close(flat(last.adapters)[is_clear], expected[is_clear], atol=1e-6, rtol=0)
    assert len(largest[0, is_clear].unique()) == 3 and all(
        each.adapters is last.adapters and not each.memory for each in earlier
    )
