"""How well scores tell members from others: pure functions of the two sides' scores."""

import numpy as np
from scipy.special import stdtr

from fedsim.decision.policy import POLICY
from fedsim.store.evidence import Interval, Separation

_DRAWS = 4000


def separation(inside: np.ndarray, outside: np.ndarray) -> Separation:
    return Separation(auc=auc(inside, outside), tpr_at_1pct_fpr=float(confirmed(inside, outside).mean()))


def auc(inside: np.ndarray, outside: np.ndarray) -> float:
    """How often a member outranks another. A tie is half."""
    ordered = np.sort(outside)
    beaten = ordered.searchsorted(inside, "left") + ordered.searchsorted(inside, "right")
    return float(beaten.mean() / (2 * len(outside)))


def confirmed(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    return inside > np.sort(outside)[-POLICY.threshold_rank(len(outside))]


def share_interval(inside: np.ndarray, outside: np.ndarray) -> Interval:
    """Of the share of members above the true threshold for 1% false alarms, which the others only estimate.

    The number of others above that threshold is binomial, and it lies between that one of them and the next.
    The share of members above each of those two has Clopper and Pearson's distribution. If it lies above all
    the others, an attacker can still accuse at random some of those who beat them, which scales both rates.
    """
    rng, members, others, rate = (
        np.random.default_rng(0),
        len(inside),
        len(outside),
        POLICY.false_positive_rate,
    )
    scores = np.concatenate([inside, outside])
    # Ties are broken at random, as they must be to reach the rate.
    is_member = np.lexsort((rng.random(len(scores)), -scores)) < members
    ahead_of = np.append(is_member.cumsum()[~is_member], members)
    accused = rng.binomial(others, rate, _DRAWS)
    fewest, most = ahead_of[np.maximum(accused - 1, 0)], ahead_of[accused]
    scale = np.where(accused, 1, rate / (rate + (1 - rate) * rng.beta(1, others, _DRAWS)))
    low = scale * np.where(fewest, rng.beta(np.maximum(fewest, 1), members - fewest + 1), 0)
    high = np.where(most < members, rng.beta(most + 1, np.maximum(members - most, 1)), 1)
    tail, measured = (1 - POLICY.confidence) / 2, float(confirmed(inside, outside).mean())
    limits = round(float(np.quantile(low, tail)), 4), round(float(np.quantile(high, 1 - tail)), 4)
    return min(measured, limits[0]), max(measured, limits[1])


def curve(inside: np.ndarray, outside: np.ndarray) -> list[Interval]:
    """At false-positive rates that lie evenly on a log scale."""
    alarms = np.unique(np.geomspace(1, len(outside), 40).round().astype(int))
    thresholds = np.append(np.sort(outside)[::-1], -np.inf)[alarms]
    return [
        (round(count / len(outside), 5), round(float((inside > threshold).mean()), 5))
        for count, threshold in zip(alarms.tolist(), thresholds, strict=True)
    ]


def above_noise_p_value(inside: np.ndarray, outside: np.ndarray) -> float:
    """How far the weakest member lies beyond the others, by Student's prediction interval."""
    if not len(inside) or len(outside) < 2 or inside.min() <= outside.max() or not outside.std():
        return 1.0
    distance = (inside.min() - outside.mean()) / (outside.std(ddof=1) * (1 + 1 / len(outside)) ** 0.5)
    return float(stdtr(len(outside) - 1, -distance))
