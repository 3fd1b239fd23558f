from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flash.errors import RunError
from flash.evaluation.comparison import compare, paired_interval, pass_at_k


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_share_of_draws_that_hold_a_pass(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    expected = fmean(any(draw) for draw in combinations(passes, k))
    assert pass_at_k(len(passes), sum(passes), k) == pytest.approx(expected)


@given(st.lists(st.integers(-2, 6), min_size=6, max_size=10))
def test_the_interval_leaves_out_zero_exactly_when_a_sign_flip_test_rejects(differences):
    flipped = np.array(list(product((-1, 1), repeat=len(differences)))) @ differences
    tail = min(np.mean(flipped >= sum(differences)), np.mean(flipped <= sum(differences)))
    low, high = paired_interval(differences)
    assert (low > 0 or high < 0) == (2 * tail <= 0.05)
    assert low <= fmean(differences) <= high


@pytest.mark.parametrize(
    "draw, mean",
    [
        (lambda chance: chance.normal(0.3, 1, 20), 0.3),
        (lambda chance: chance.choice([-1, 0, 1], 40, p=[0.1, 0.7, 0.2]), 0.1),
    ],
)
def test_the_interval_holds_the_true_mean_as_often_as_it_claims(draw, mean):
    chance = np.random.default_rng(0)
    intervals = [paired_interval(draw(chance)) for _ in range(300)]
    assert 0.92 <= fmean(low <= mean <= high for low, high in intervals) <= 0.99


def rows(*pairs):
    def samples(values):
        return [{"value": value, "tokens": 1} for value in np.atleast_1d(values).tolist()]

    return [
        {"row": str(n), "baseline": samples(before), "adapter": samples(after)}
        for n, (before, after) in enumerate(pairs)
    ]


@pytest.mark.parametrize(
    "pairs, measure, verdict",
    [
        ([(0, 1)] * 5, "reward", "too few rows"),
        ([(0, 1)] * 6, "reward", "better"),
        ([(0, 1)] * 6, "loss", "worse"),
        ([(0, 1)] * 4 + [(0, 0)] * 60, "reward", "within noise"),
        ([(0, 1)] * 7 + [(0, 0)] * 60, "reward", "better"),
        ([(0.3, 0.1 + 0.2)] * 30, "reward", "within noise"),
    ],
)
def test_verdicts(pairs, measure, verdict):
    assert compare(rows(*pairs), measure, 1.0)["verdict"] == verdict


def test_what_has_no_score_is_left_out_and_never_counts_as_zero():
    result = compare(rows(([0, 1], [1, None]), ([None], [1]), ([0, 0], [0, 1])), "reward", 1.0)
    assert (result["rows"], result["rows_left_out"], result["difference"]) == (2, 1, 0.5)
    assert (result["adapter"]["mean"], result["adapter"]["unscored"]) == (0.75, 1)
    assert result["baseline"]["pass_at_k"] == {"1": 0.25, "2": 0.0}
    assert result["examples"][-1]["row"] == "1"
    with pytest.raises(RunError, match="No row was scored"):
        compare(rows((None, 1)), "reward", 1.0)
