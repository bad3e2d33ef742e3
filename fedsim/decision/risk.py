"""The floor that the audit measured, the ceiling that a guarantee proves, and whether the two agree."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scipy.special import betaincinv

from fedsim.decision.facts import ClientFacts
from fedsim.decision.leaks import is_significant, margin
from fedsim.decision.policy import Policy
from fedsim.store.attack_result import AttackResult
from fedsim.store.evidence import auc_limits
from fedsim.store.results import Risk

Clients = Mapping[str, ClientFacts]


class Refutation(NamedTuple):
    """A test that confirms more people of 100 than a guarantee allows."""

    result: AttackResult
    floor: float
    ceiling: float


def main_test(results: Sequence[AttackResult], observer: str) -> AttackResult | None:
    """The test of membership that the counts go by.

    Of those that leak, it has the highest floor. Otherwise it is the observer's own of most rounds, since the
    highest of many counts by chance would overstate the risk.
    """

    def rank(result: AttackResult) -> tuple[float, ...]:
        assert result.membership
        share, (floor, _) = result.membership.exposed_share
        leak = (1, not result.update.tampered, floor, share) if result.leak else (0, 0, 0, 0)
        is_own, rounds = result.update.observer == observer, len(result.outcome.pooled_rounds) or 1
        return *leak, is_own, result.update.summed, rounds, -result.round, share

    return max((each for each in results if each.membership), key=rank, default=None)


def measured_risk(result: AttackResult, clients: Clients, is_proved: bool, policy: Policy) -> Risk:
    """A ceiling counts on people who are never drawn into a batch, so the floor beside it counts them too."""
    test = result.membership
    assert test
    drawn = (_share_drawn(result, clients) if is_proved else None) or 1.0
    share, interval = test.exposed_share
    measured, low, high = (
        round(100 * (drawn * each + (1 - drawn) * policy.false_positive_rate), 2)
        for each in (share, *interval)
    )
    return Risk(
        measured=measured,
        interval=(low, high),
        false_alarms=round(100 * policy.true_false_alarm_rate(test.non_members), 2),
        people=test.members,
        unused_people=test.non_members,
        share_drawn=round(drawn, 4),
    )


def _share_drawn(result: AttackResult, clients: Clients) -> float | None:
    """Of the people in the training split, those whom the update holds."""
    counts = [clients[name].people for name in result.update.contributors]
    trained = result.membership and result.membership.people_trained
    return min(1.0, trained / sum(filter(None, counts))) if trained and all(counts) else None


def refutation_by(result: AttackResult, observer: str, clients: Clients, policy: Policy) -> Refutation | None:
    """A mean can refute only what holds for all of its clients."""
    test, drawn = result.membership, _share_drawn(result, clients)
    ceilings = [clients[name].claimed_ceiling(observer) for name in result.update.contributors]
    if not (test and drawn and all(ceilings)) or test.unlike or not is_significant(result, policy):
        return None
    ceiling, rate = max(filter(None, ceilings)), policy.false_positive_rate
    level = policy.refuting_p / (3 * result.tests * len(test.tests))
    # Clopper and Pearson's limits on both rates. Accusing only some of those people scales both alike.
    found, rank = test.exposed_records.exposed, policy.threshold_rank(test.non_members)
    least_found = betaincinv(found, test.members / drawn - found + 1, level) if found else 0.0
    most_accused = betaincinv(rank, test.non_members - rank + 1, 1 - level)
    by_count = least_found * min(1, rate / most_accused)
    # A trade-off curve is concave and symmetric. With odds s at 1%, its area is about s / (1 + s) at most.
    least_auc = auc_limits(test.best_auc, test.members, test.non_members, 1 - level)[0]
    area = 0.5 + drawn * (least_auc - 0.5) - rate * ceiling / 100
    floor = 100 * min(1.0, max(float(by_count), rate * area / (1 - area)))
    return Refutation(result, floor, ceiling) if floor > ceiling else None


def is_more_than_a_signal(result: AttackResult, policy: Policy) -> bool:
    """Whether text or words were read, or something was proved. Private training shows only in statistics."""
    if not result.leak:
        return False
    if result.evidence is None or result.evidence.proven or result.leak == "text":
        return True
    if test := result.extraction:
        shares = (100 * each.exposed / max(1, each.of) for each in (test.exposed_records, test.unused))
        return next(shares) - next(shares) >= policy.words_margin
    return margin(result, "token_recovery", policy) >= policy.words_margin
