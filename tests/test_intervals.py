"""The intervals of scores, against SciPy's."""

import numpy as np
import pytest
from scipy import stats

from viewmill.evaluation import intervals


@pytest.mark.parametrize(("hits", "samples"), [(0, 7), (7, 7), (1, 1), (42, 100), (8123, 10_000)])
def test_a_share_has_wilsons_interval(hits, samples):
    expected = stats.binomtest(hits, samples).proportion_ci(method="wilson")
    estimate = intervals.share(hits, samples)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))
    assert estimate.low <= estimate.value == hits / samples <= estimate.high


def test_a_mean_has_students_interval_and_the_bootstrap_agrees():
    values = np.random.default_rng(0).random(400)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    exact = intervals.mean(values)
    resampled = intervals.bootstrap(lambda rows: values[rows].mean(), len(values))
    assert (exact.low, exact.high) == pytest.approx(tuple(expected))
    assert (resampled.low, resampled.high) == pytest.approx(tuple(expected), abs=0.004)
    assert intervals.mean([0.3]) == intervals.Estimate(0.3, 0, 1, 1)


def test_a_score_that_resampling_biases_still_lies_inside_its_interval():
    distinct = intervals.bootstrap(lambda rows: len(set(rows)), 500, resamples=100)
    assert distinct.low < distinct.value == 500 < distinct.high


def test_a_score_is_shown_with_its_interval_and_count():
    result = intervals.share(42, 100).percent().named("top1") | {"k": 20, "lr": 0.123456}
    assert intervals.readable(result) == {"top1": "42 (95% interval 32.8 to 51.79, n = 100)", "k": "20", "lr": "0.1235"}
