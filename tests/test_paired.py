"""The distance between two methods, and its interval."""

import random

import numpy as np
import pytest

from app.report.paired import Marks, difference, t_bound
from app.tasks.metrics import by_label, unit_marks
from data import Example


def run_of(*marks, examples="same"):
    return {f"task {n}": Marks(examples, 100 * np.array(each, float)) for n, each in enumerate(marks)}


@pytest.mark.parametrize(("freedom", "printed"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042), (10_000, 1.960)])
def test_the_bound_is_that_of_the_printed_tables(freedom, printed):
    assert t_bound(freedom) == pytest.approx(printed, rel=0.002)


def test_one_run_of_one_task_gets_the_paired_t_test():
    gap, radius = difference([run_of([1, 1, 1, 0, 1, 1])], [run_of([1, 0, 0, 0, 1, 0])])
    assert (gap, radius) == pytest.approx((50, 2.571 * 100 * (0.3 / 6) ** 0.5), rel=0.002)


def test_seeds_that_agree_do_not_make_a_difference_of_three_rows_real():
    one, other = [1] * 41 + [1] * 9 + [0] * 6 + [0] * 8, [1] * 41 + [0] * 9 + [1] * 6 + [0] * 8  # 78.1 and 73.4
    gap, radius = difference([run_of(one)] * 3, [run_of(other)] * 3)
    assert gap == pytest.approx(100 * 3 / 64) and radius > 2 * gap
    assert radius == pytest.approx(difference([run_of(one)], [run_of(other)])[1])


def share_called_different(n_runs, has_draws, luck_of_a_run, lead=0.0, n_trials=600):
    """Both find the same rows hard. Each has rows that suit it, and each of its runs is more or less lucky."""
    rng, shape = np.random.default_rng(0), (n_runs if has_draws else 1, 2, 100)

    def method(hardness, skill):
        skill = skill + rng.normal(0, 0.6, shape) + rng.normal(0, luck_of_a_run, (n_runs, 1, 1))
        marks = skill + rng.normal(0, 0.6, (n_runs, 2, 100)) > hardness
        return [run_of(*tasks, examples=str(run * has_draws)) for run, tasks in enumerate(marks)]

    trials = (rng.normal(0, 1.5, shape) for _ in range(n_trials))
    found = [difference(method(hardness, lead), method(hardness, 0)) for hardness in trials]
    return np.mean([abs(gap) > radius for gap, radius in found])


@pytest.mark.parametrize("has_draws", [False, True])
@pytest.mark.parametrize(("n_runs", "luck_of_a_run"), [(1, 0), (2, 0.5), (3, 0.05), (3, 0.15), (3, 0.5), (6, 0.15)])
def test_equal_methods_are_called_different_about_one_time_in_twenty(n_runs, has_draws, luck_of_a_run):
    assert 0.02 <= share_called_different(n_runs, has_draws, luck_of_a_run) <= 0.08


def test_a_real_lead_is_found():
    assert share_called_different(3, True, 0.05, lead=0.6, n_trials=100) > 0.8


def test_runs_are_paired_by_their_examples_or_not_at_all():
    a, b, c = (run_of(marks, examples=name) for name, marks in {"a": [1, 0], "b": [0, 0, 1], "c": [1, 1]}.items())
    assert difference([a, b], [b, a]) == (0, 0)
    assert difference([a], [c]) is difference([a, a], [a]) is difference([{}], [{}]) is None


def test_related_examples_have_one_mark():
    examples = [Example(context, "?", ("yes",)) for context in "abaa"]
    assert unit_marks(examples, ["yes", "yes", "no", "yes"], "em") == (2, 1)


def test_the_marks_of_macro_f1_have_its_mean_and_the_spread_of_a_bootstrap():
    rng = random.Random(0)
    examples = [Example(str(n), "", (rng.choice("aaaabbc"),)) for n in range(400)]
    said = [example.answers[0] if rng.random() < 0.6 else rng.choice("abc") for example in examples]

    def macro_f1(rows):
        return np.mean([f1 for *_, f1 in by_label([examples[i] for i in rows], [said[i] for i in rows]).values()])

    marks = unit_marks(examples, said, "macro_f1", "abc")
    drawn = [macro_f1(rng.choices(range(400), k=400)) for _ in range(500)]
    assert np.mean(marks) == pytest.approx(macro_f1(range(400)), abs=1e-4)
    assert np.std(marks) / 20 == pytest.approx(np.std(drawn), rel=0.1)
