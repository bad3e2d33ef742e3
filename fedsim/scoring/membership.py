"""Scoring a membership attack: whom it confirms, and whose values it links to their records."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc

from fedsim.decision.leaks import count_p_value
from fedsim.decision.policy import POLICY
from fedsim.models import Tokenizer
from fedsim.models.text import as_text
from fedsim.scoring import roc
from fedsim.scoring.blind import blind_test
from fedsim.scoring.permutation import has_few_batches
from fedsim.scoring.ranking import Ranking
from fedsim.store.attempts import Attempt, Lineup
from fedsim.store.evidence import (
    Count,
    LinkingEvidence,
    MembershipEvidence,
    RiskiestPeople,
    ScoredRecord,
    Separation,
    auc_limits,
)
from fedsim.store.people import Ids, Person, people_of
from fedsim.store.truth import TrueRecord, Truth


def score_membership(
    attempt: Attempt, truths: Sequence[Sequence[Truth]], tokenizer: Tokenizer
) -> MembershipEvidence | None:
    """`truths` has, for each pooled round, one entry a contributor. A repeated candidate counts once."""
    places = {tuple(ids): place for place, ids in enumerate(attempt.candidates)}
    everyone = _with_strangers(people_of(list(zip(*truths, strict=True))), truths, places)
    tested = [replace(each, records=[r for r in each.records if tuple(r.ids) in places]) for each in everyone]
    in_sample = _in_sample(tested)[[bool(each.records) for each in tested]]
    people = [each for each in tested if each.records]
    sample = [each for each, is_drawn in zip(people, in_sample, strict=True) if is_drawn]
    if len({each.is_member for each in sample}) < 2:
        return None
    columns = np.array([attempt.scores, *attempt.baselines.values()]).T
    record_scores = [columns[[places[tuple(record.ids)] for record in each.records]] for each in people]
    ranking, names = Ranking.of(people, record_scores), list(attempt.baselines)
    evidence = compare(ranking, people, in_sample, names)
    best = ranking.scores[:, _best_column(evidence.tests, evidence.members, evidence.non_members)]
    found = roc.confirmed(best, best[in_sample & ~ranking.is_member])
    trained = {tuple(record.ids) for parts in truths for truth in parts for record in truth.records}
    claimed = [
        tuple(ids) for ids, sure in zip(attempt.candidates, attempt.certified or (), strict=False) if sure
    ]
    records = [
        ScoredRecord(truth=as_text(record.ids, tokenizer), confirmed=bool(found[row]))
        for row in np.argsort(-best, kind="stable").tolist()
        if people[row].is_member
        for record in people[row].records
    ]
    blind_auc, unlike = _blind(sample)
    return evidence.model_copy(
        update={
            "proven": bool(claimed) and trained.issuperset(claimed),
            "records": records,
            "people_trained": sum(each.is_member for each in everyone),
            "blind_auc": blind_auc,
            "unlike": unlike,
        }
    )


def _with_strangers(
    people: list[Person], truths: Sequence[Sequence[Truth]], candidates: Mapping[Ids, int]
) -> list[Person]:
    """A candidate that the truth does not know is an unused person, and everyone may then be their peer."""
    known = {
        tuple(each.ids) for parts in truths for truth in parts for each in (*truth.records, *truth.others)
    }
    strangers = [Person([TrueRecord.bare(list(ids))]) for ids in candidates if ids not in known]
    return [*strangers, *(replace(each, client=0) for each in people)] if strangers else people


def _in_sample(people: Sequence[Person]) -> np.ndarray:
    """Each side's candidates are its first people, which is a random sample, and its riskiest after those."""
    in_sample = np.ones(len(people), dtype=bool)
    for side in {(each.client, each.is_member) for each in people}:
        places = [place for place, each in enumerate(people) if (each.client, each.is_member) == side]
        ordinary = [place for place in places if people[place].records and not people[place].is_riskiest]
        left_out = [
            place for place in places if ordinary and place > ordinary[-1] and not people[place].records
        ]
        in_sample[[place for place in places if left_out and place > left_out[0]]] = False
    return in_sample


def _blind(people: Sequence[Person]) -> tuple[float | None, bool]:
    """By one record each, since a person's records are alike."""
    sides = ([each.records[0].ids for each in people if each.is_member == side] for side in (True, False))
    if not (blind := blind_test(*sides)):
        return None, False
    auc = roc.auc(*blind[:2])
    return auc, blind[2] <= POLICY.unlike_p and auc >= POLICY.unlike_auc


def compare(
    ranking: Ranking, people: Sequence[Person], in_sample: np.ndarray, baselines: Sequence[str] = ()
) -> MembershipEvidence:
    """All that follows from the scores alone. Shares and the AUC are those of the random sample."""
    sample = ranking.among(in_sample)
    inside, outside = sample.sides()
    members, others = len(inside), len(outside)
    main, *simpler = tests = [roc.separation(*sample.sides(each)) for each in range(sample.scores.shape[1])]
    best = _best_column(tests, members, others)
    riskiest = _riskiest(ranking.among(np.array([each.is_riskiest for each in people])))
    average, top, strata = sample.average_p_value(), sample.top_p_value(), sample.strata()
    parts = zip((average, top, riskiest.p_value if riskiest else None), POLICY.membership_shares, strict=True)
    combined = min(1.0, *(part / share for part, share in parts if part is not None))
    # A text that the data repeats is a good guess without the update.
    unrepeated = in_sample & np.array([each.is_member and each.held == each.texts for each in people])
    above_noise = roc.above_noise_p_value(ranking.scores[unrepeated, 0], outside)
    # Scores that run the wrong way tell members apart as well.
    farthest = max(1 - main.auc, *(each.auc for each in tests))
    interval = roc.share_interval(inside, outside)
    return MembershipEvidence(
        **dict(main),
        p_value=None if average is None else combined,
        p_average=average,
        p_top=top,
        p_most_records=ranking.most_records_p_value(),
        p_above_noise=above_noise,
        riskiest=riskiest,
        few_records=has_few_batches(strata, [len(each.values) for each in strata]),
        above_noise=above_noise < POLICY.above_noise_p,
        exposed_records=Count(exposed=round(tests[best].tpr_at_1pct_fpr * members), of=members),
        exposed_interval=roc.share_interval(*sample.sides(best)) if best else interval,
        auc_interval=auc_limits(main.auc, members, others, (1 + POLICY.confidence) / 2),
        tpr_interval=interval,
        false_alarm_rate=POLICY.true_false_alarm_rate(others),
        members=members,
        non_members=others,
        found=round(main.tpr_at_1pct_fpr * members),
        auc_at_most=auc_limits(farthest, members, others, POLICY.confidence)[1],
        baselines=dict(zip(baselines, simpler, strict=True)),
        blind_auc=None,
        unlike=False,
        roc=roc.curve(inside, outside),
    )


def _best_column(tests: Sequence[Separation], members: int, others: int) -> int:
    """An attacker would use the best test. A baseline that leads by luck would inflate the count."""
    shares = [each.tpr_at_1pct_fpr for each in tests]
    best = int(np.argmax(shares))
    is_real = count_p_value(round(shares[best] * members), members, others, POLICY) <= POLICY.sign_p
    return best if is_real else 0


def _riskiest(group: Ranking) -> RiskiestPeople | None:
    inside, outside = group.sides()
    if not len(inside) or not len(outside):
        return None
    return RiskiestPeople(
        members=len(inside),
        non_members=len(outside),
        auc=roc.auc(inside, outside),
        p_value=group.average_p_value(),
    )


def score_linking(lineups: Sequence[Lineup], truths: Sequence[Sequence[Truth]]) -> LinkingEvidence | None:
    trained = {tuple(record.ids) for parts in truths for truth in parts for record in truth.records}
    trials = defaultdict(list)
    for lineup in lineups:
        is_true = [tuple(ids) in trained for ids in lineup.records]
        if sum(is_true) == 1:
            # Records are shuffled, so the first of equal scores is a fair guess.
            trials[lineup.type].append((is_true[int(np.argmax(lineup.scores))], 1 / len(is_true)))

    def tally(outcomes: Sequence[tuple[bool, float]], **more: dict[str, LinkingEvidence]) -> LinkingEvidence:
        right, chance = sum(hit for hit, _ in outcomes), sum(each for _, each in outcomes) / len(outcomes)
        p = float(bdtrc(right - 1, len(outcomes), chance))
        return LinkingEvidence(
            exposed=right, of=len(outcomes), rate=right / len(outcomes), chance=chance, p_value=p, **more
        )

    by_type = {kind: tally(kind_trials) for kind, kind_trials in sorted(trials.items())}
    return (
        tally([trial for kind_trials in trials.values() for trial in kind_trials], by_type=by_type)
        if trials
        else None
    )
