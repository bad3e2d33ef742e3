"""The one-run bound, and the test of the noise."""

import bisect

import numpy as np
import pytest
import torch
from scipy.special import expit

from fedsim.scoring.epsilon import (
    independent_bound,
    measured_noise,
    noise_is_too_small,
    one_run_bound,
    refutes_below,
)
from fedsim.store.canaries import CanaryEvidence, CanaryTally
from fedsim.store.results import Canaries, Privacy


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
        assert not noise_is_too_small(tally, clients=1)


def test_noise_that_drowns_the_canaries_is_not_measured():
    assert measured_noise(CanaryTally(hits=100, signal=100, blanks=1000, noise=1000)) == 1
    assert measured_noise(CanaryTally(hits=100, signal=100, blanks=1000, noise=100_000)) is None
    assert measured_noise(CanaryTally(blanks=1000, noise=1000)) is None


def evidence_with(correct, canaries=1000):
    """So many of the top scorers, and no others, were included."""
    return CanaryEvidence(torch.arange(canaries) < correct, -torch.arange(canaries), CanaryTally(missed=0))


def fewest_to_refute(epsilon, canaries, guesses, delta, level):
    def refutes(correct):
        return independent_bound(canaries, guesses, correct, delta, level) > epsilon

    return bisect.bisect_left(range(guesses + 1), True, key=refutes)


@pytest.mark.parametrize("clients", [1, 20])
@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-5), (0.1, 0), (0.5, 1e-3), (1, 1e-5), (2, 1e-5)])
def test_the_leakiest_honest_clients_fail_under_one_run_in_a_thousand(monkeypatch, epsilon, delta, clients):
    """Randomised response spends all of epsilon on every canary, which DP-SGD does on few."""
    tests = []
    monkeypatch.setattr("fedsim.scoring.epsilon.independent_bound", lambda *test: tests.append(test) or 0)
    refutes_below(evidence_with(0), delta, clients)
    rng, shape = np.random.default_rng(0), (50_000, clients)
    correct, guessed = rng.binomial(1000, delta, shape), 0
    given_away, refuted = correct.copy(), np.zeros(shape, bool)
    for canaries, guesses, _, _, level in sorted(tests):
        more = np.maximum(0, guesses - np.maximum(guessed, given_away))
        correct, guessed = correct + rng.binomial(more, expit(epsilon)), guesses
        refuted |= np.minimum(correct, guesses) >= fewest_to_refute(epsilon, canaries, guesses, delta, level)
    assert 0 < refuted.any(axis=1).mean() < 1e-3


def test_a_bound_that_is_high_by_chance_refutes_nothing():
    account = {"delta": 1e-5, "accountant": "prv", "noise_multiplier": 1, "sample_rate": 1, "steps": 1}
    stored = {"count": 1000, "ceiling": 3, "noise_multiplier": None, "noise_too_small": False}
    for canaries, refuted in [(Canaries(**stored), False), (Canaries(**stored, refutes_below=0.11), True)]:
        privacy = Privacy(epsilon=0.1, epsilon_lower_bound=0.3, canaries=canaries, history=[], **account)
        assert bool(privacy.refutation) == refuted


def test_perfect_guesses_refute_less_the_more_clients_are_tested():
    alone, among_many = (refutes_below(evidence_with(500), 1e-5, clients) for clients in (1, 1000))
    assert alone > among_many > 3
