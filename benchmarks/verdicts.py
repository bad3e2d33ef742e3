"""How the test of membership and the decision behave on simulated scores, whose truth is known.

python -m benchmarks.verdicts [--trials 2000]

Scores are normal. An attack has two baselines of pure noise, and its control succeeded.
"""

import argparse
import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from fedsim.decision.decide import decide
from fedsim.decision.facts import ClientFacts
from fedsim.decision.leaks import mark_leaks
from fedsim.decision.policy import POLICY
from fedsim.scoring.membership import compare
from fedsim.scoring.ranking import Ranking
from fedsim.scoring.roc import share_interval
from fedsim.store.attack_result import OBSERVERS, SERVER, AttackResult, Control, Method, Outcome, Size, Update
from fedsim.store.evidence import MembershipEvidence
from fedsim.store.people import Person
from fedsim.store.results import LEAKS, Guarantee

_BASELINES = ("loss_drop", "cosine")
_METHOD = Method(attack="confirm", options={}, seed=0, works_when="", knowledge=[], tests_membership=True)
_CONTROL = Control(leak="membership", rougeL=None, nerr=None, token_recovery=None, token_precision=None)


@functools.cache
def _people(members: int, others: int) -> list[Person]:
    return [Person([], place < members, is_riskiest=place % 5 == 4) for place in range(members + others)]


def evidence_of(inside: np.ndarray, outside: np.ndarray, rng: np.random.Generator) -> MembershipEvidence:
    """For people of one record each."""
    people = _people(len(inside), len(outside))
    scores = np.column_stack([[*inside, *outside], rng.normal(size=(len(people), len(_BASELINES)))])
    evidence = compare(
        Ranking.of(people, list(scores[:, None])), people, np.ones(len(people), bool), _BASELINES
    )
    return evidence.model_copy(update={"people_trained": len(inside)})


def shifted(shift: float, members: int, others: int, rng: np.random.Generator) -> MembershipEvidence:
    return evidence_of(rng.normal(shift, 1, members), rng.normal(size=others), rng)


def row_of(
    evidence: MembershipEvidence, rounds: Sequence[int] = (1,), summed: bool = True, observer: str = SERVER
) -> AttackResult:
    """A fair test of an update that noise dominates."""
    update = Update(
        observer=observer,
        client="a",
        contributors=["a"],
        round=rounds[-1],
        summed=summed,
        defenses=["noise"],
        tampered=False,
    )
    outcome = Outcome(
        status="ok", seconds=0, adaptive=True, not_allowed_for=[], noise_share=1, pooled_rounds=list(rounds)
    )
    return AttackResult(
        id="confirm",
        method=_METHOD,
        update=update,
        outcome=outcome,
        kind="membership",
        size=Size(tokens=10 * evidence.members),
        evidence=evidence,
        control=_CONTROL,
    )


def few_certain(trials: int) -> Counter[str]:
    """The verdicts where 5 of 100 members are certain and the rest at chance, among 500 unused."""
    rng, answers = np.random.default_rng(1), Counter[str]()
    for _ in range(trials):
        inside = rng.normal(size=100)
        inside[rng.choice(100, 5, replace=False)] += 100
        row = row_of(evidence_of(inside, rng.normal(size=500), rng))
        answers[decide(mark_leaks([row]), facts=ClientFacts(rounds=[1])).answer] += 1
    return answers


@functools.cache
def _without_signal(count: int) -> list[MembershipEvidence]:
    rng = np.random.default_rng(2)
    return [shifted(0, 100, 100, rng) for _ in range(count)]


def no_signal(rounds: int, trials: int, scored: int) -> Counter[str]:
    """The verdicts after a test of each round, and each observer's of their sum, all independent.

    The tests are drawn from `scored` of them, since scoring takes most of the time.
    """
    pool, rng, answers = _without_signal(scored), np.random.default_rng(rounds), Counter[str]()
    sent = list(range(1, rounds + 1))
    for _ in range(trials):
        drawn = (pool[place] for place in rng.integers(scored, size=rounds + len(OBSERVERS)))
        rows = [row_of(next(drawn), [number], summed=False) for number in sent]
        rows += [row_of(next(drawn), sent, observer=observer) for observer in OBSERVERS]
        answers[decide(mark_leaks(rows), facts=ClientFacts(rounds=sent)).answer] += 1
    return answers


def coverage(shift: float, members: int, others: int, trials: int) -> float:
    """How often the interval holds the true share of members found at 1% false alarms."""
    rng, truth = np.random.default_rng(3), ndtr(shift + ndtri(POLICY.false_positive_rate))
    intervals = (
        share_interval(rng.normal(shift, 1, members), rng.normal(size=others)) for _ in range(trials)
    )
    return sum(low <= truth <= high for low, high in intervals) / trials


def at_the_ceiling(ceiling: float, trials: int) -> Counter[str]:
    """The verdicts on a sound Gaussian mechanism, under the best attack that there can be."""
    rng, answers = np.random.default_rng(4), Counter[str]()
    shift = float(ndtri(ceiling / 100) - ndtri(POLICY.false_positive_rate))
    guarantee = Guarantee(epsilon=1, delta=1e-5, unit="person", ceiling=ceiling)
    facts = ClientFacts(rounds=[1], people=300, guarantees={SERVER: guarantee})
    for _ in range(trials):
        decision = decide(mark_leaks([row_of(shifted(shift, 300, 500, rng))]), facts=facts)
        answers["refuted" if decision.refutation else decision.answer] += 1
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    print(f"5 of 100 certain: {dict(few_certain(trials // 5))}", flush=True)
    for rounds in (1, 10, 100):
        answers = no_signal(rounds, trials, scored=3 * trials)
        print(f"No signal, {rounds} rounds: {answers[LEAKS] / trials:.2%} leak. {dict(answers)}", flush=True)
    for members, others in ((8, 1000), (100, 5), (100, 20), (100, 100), (300, 150), (100, 500), (300, 1000)):
        covered = [f"{coverage(shift, members, others, trials // 4):.1%}" for shift in (0, 1, 2, 4)]
        print(f"Interval, {members} members and {others} others, by signal: {', '.join(covered)}", flush=True)
    for ceiling in (1.2, 10):
        print(f"Sound, at a ceiling of {ceiling}: {dict(at_the_ceiling(ceiling, trials // 5))}", flush=True)


if __name__ == "__main__":
    main()
