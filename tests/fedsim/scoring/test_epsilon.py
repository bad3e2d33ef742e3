"""The one-run bound, and the test of the noise."""

import numpy as np
import pytest
from scipy.special import expit

from fedsim.scoring.epsilon import measured_noise, noise_is_too_small, one_run_bound
from fedsim.store.canaries import CanaryTally


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "published"),
    [
        (100, 100, 75, 0, 0.702),
        (100, 100, 75, 1e-4, 0.699),
        (1000, 100, 75, 1e-4, 0.673),
        (100_000, 1510, 1439, 1e-5, 2.675),
    ],
)
def test_the_bound_equals_the_papers(canaries, guesses, correct, delta, published):
    assert one_run_bound(canaries, guesses, correct, delta) == pytest.approx(published, abs=1e-3)


@pytest.mark.parametrize(
    ("guesses", "correct", "delta"), [(100, 50, 0), (100, 0, 0), (1, 1, 0), (100, 100, 0.9)]
)
def test_what_chance_or_delta_explains_shows_nothing(guesses, correct, delta):
    assert one_run_bound(1000, guesses, correct, delta) == 0


def test_on_randomised_response_the_bound_is_tight_and_too_high_in_at_most_one_run_of_twenty():
    right = np.random.default_rng(0).binomial(400, expit(1), size=1000)
    counts, times = np.unique(right, return_counts=True)
    bounds = np.repeat([one_run_bound(400, 400, count, 0) for count in counts], times)
    assert 0.02 < (bounds > 1).mean() < 0.06
    assert np.median(bounds) > 0.75


@pytest.mark.parametrize(("hits", "blanks"), [(1, 50), (50, 50), (500, 20_000)])
@pytest.mark.parametrize("booked", [1e-3, 1, 30])
def test_noise_as_booked_is_never_called_too_small(hits, blanks, booked):
    rng = np.random.default_rng(0)
    for _ in range(50):
        signal, noise = rng.normal(1, booked, hits).sum(), booked**2 * rng.chisquare(blanks)
        tally = CanaryTally(hits=hits, signal=signal, blanks=blanks, noise=noise, booked_noise=booked)
        assert not noise_is_too_small(tally)


def test_noise_that_drowns_the_canaries_is_not_measured():
    assert measured_noise(CanaryTally(hits=100, signal=100, blanks=1000, noise=1000)) == 1
    assert measured_noise(CanaryTally(hits=100, signal=100, blanks=1000, noise=100_000)) is None
    assert measured_noise(CanaryTally(blanks=1000, noise=1000)) is None
