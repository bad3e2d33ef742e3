"""Scoring a membership attack: whom it confirms, and whose values it links to their records."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtrc, ndtri, stdtr
from scipy.stats import binomtest, rankdata

from fedsim.decision.policy import POLICY
from fedsim.models import Tokenizer
from fedsim.models.text import as_text
from fedsim.scoring.blind import blind_test
from fedsim.scoring.permutation import Stratum, has_few_batches, p_value
from fedsim.store.attempts import Attempt, Lineup
from fedsim.store.evidence import (
    Count,
    Evidence,
    LinkingEvidence,
    MembershipEvidence,
    ScoredRecord,
    Separation,
    auc_error,
)
from fedsim.store.truth import Truth

# Raised to this power, ranks favour a few members at the very top.
_POWER = 16


def score_membership(
    attempt: Attempt, truths: Sequence[Sequence[Truth]], tokenizer: Tokenizer
) -> MembershipEvidence | None:
    """`truths` has, for each pooled round, one entry a contributor. A repeated candidate counts once."""
    owners = {
        tuple(record.ids): index
        for parts in truths
        for index, truth in enumerate(parts)
        for record in truth.others
    }
    trained = {
        tuple(record.ids): index
        for parts in truths
        for index, truth in enumerate(parts)
        for record in truth.records
    }
    places = {tuple(ids): place for place, ids in enumerate(attempt.candidates)}
    members, others = ([ids for ids in places if (ids in trained) == side] for side in (True, False))
    if not members or not others:
        return None
    columns = np.array([attempt.scores, *attempt.baselines.values()]).T
    inside, outside = (columns[[places[ids] for ids in side]] for side in (members, others))
    # Members are compared with records of their own client, where that is known of all.
    known = all(ids in owners for ids in others)
    clients = np.array([trained.get(ids, owners.get(ids)) if known else 0 for ids in (*members, *others)])
    ranks = rankdata(np.vstack([inside, outside]), axis=0) / len(clients)
    values, is_member = (
        np.column_stack([ranks, ranks[:, 0] ** _POWER]),
        np.arange(len(clients)) < len(members),
    )
    strata = [
        Stratum(values[clients == client], int(is_member[clients == client].sum())) for client in set(clients)
    ]
    # A server would use whichever test does best, so the counts of records go by that one.
    tests = list(map(separation, inside.T, outside.T))
    best = max(range(len(tests)), key=lambda column: (tests[column].tpr_at_1pct_fpr, tests[column].auc))
    found = _found(inside[:, best], outside[:, best])
    claimed = [
        tuple(ids) for ids, sure in zip(attempt.candidates, attempt.certified or (), strict=False) if sure
    ]
    repeated = any(_on_both_sides(truth).intersection(members) for parts in truths for truth in parts)
    order = np.argsort(-inside[:, best], kind="stable").tolist()
    shared = Evidence(
        p_value=p_value(strata),
        few_records=has_few_batches(strata, [len(each.values) for each in strata]),
        # A text that unused records hold too is a good guess without the update.
        above_noise=not repeated and _is_above_noise(inside[:, 0], outside[:, 0]),
        proven=bool(claimed) and all(ids in trained for ids in claimed),
        exposed_records=Count(exposed=int(found.sum()), of=len(members)),
        records=[
            ScoredRecord(truth=as_text(members[row], tokenizer), confirmed=bool(found[row])) for row in order
        ],
    )
    return _summary(shared, inside, outside, list(attempt.baselines), members, others)


def _on_both_sides(truth: Truth) -> set[tuple[int, ...]]:
    return {tuple(each.ids) for each in truth.records} & {tuple(each.ids) for each in truth.others}


def separation(inside: np.ndarray, outside: np.ndarray) -> Separation:
    return Separation(
        auc=float(_placements(inside, outside).mean()), tpr_at_1pct_fpr=float(_found(inside, outside).mean())
    )


def _placements(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each of `first`, the share of `second` that it beats. A tie is half."""
    ordered = np.sort(second)
    return (ordered.searchsorted(first, "left") + ordered.searchsorted(first, "right")) / (2 * len(second))


def _found(inside: np.ndarray, outside: np.ndarray) -> np.ndarray:
    return inside > np.sort(outside)[-1 - int(POLICY.false_positive_rate * len(outside))]


def _auc_limits(auc: float, members: int, others: int, confidence: float) -> tuple[float, float]:
    """The true values that the measured one does not rule out, so that a perfect score still has a margin."""
    grid, z = np.linspace(0, 1, 1001), ndtri(confidence)
    kept = [each for each in grid.tolist() if abs(each - auc) <= z * auc_error(members, others, each) + 5e-4]
    return round(kept[0], 3), round(kept[-1], 3)


def _summary(
    shared: Evidence,
    inside: np.ndarray,
    outside: np.ndarray,
    baselines: Sequence[str],
    members: Sequence[Sequence[int]],
    others: Sequence[Sequence[int]],
) -> MembershipEvidence:
    main, *simpler = map(separation, inside.T, outside.T)
    found, blind = round(main.tpr_at_1pct_fpr * len(members)), blind_test(members, others)
    blind_auc = separation(*blind[:2]).auc if blind else None
    # Scores that run the wrong way tell members apart as well.
    farthest = max(1 - main.auc, main.auc, *(each.auc for each in simpler))
    low, high = binomtest(found, len(members)).proportion_ci()
    return MembershipEvidence(
        **dict(shared),
        **dict(main),
        auc_interval=_auc_limits(main.auc, len(members), len(others), (1 + POLICY.confidence) / 2),
        tpr_interval=(low, high),
        members=len(members),
        non_members=len(others),
        found=found,
        auc_at_most=_auc_limits(farthest, len(members), len(others), POLICY.confidence)[1],
        baselines=dict(zip(baselines, simpler, strict=True)),
        blind_auc=blind_auc,
        unlike=bool(blind and blind[2] <= POLICY.unlike_p and (blind_auc or 0) >= POLICY.unlike_auc),
        roc=_roc(inside[:, 0], outside[:, 0]),
    )


def _roc(inside: np.ndarray, outside: np.ndarray) -> list[tuple[float, float]]:
    """At false-positive rates that lie evenly on a log scale."""
    alarms = np.unique(np.geomspace(1, len(outside), 40).round().astype(int))
    thresholds = np.append(np.sort(outside)[::-1], -np.inf)[alarms]
    return [
        (round(count / len(outside), 5), round(float((inside > threshold).mean()), 5))
        for count, threshold in zip(alarms.tolist(), thresholds, strict=True)
    ]


def _is_above_noise(inside: np.ndarray, outside: np.ndarray) -> bool:
    """Whether the weakest member lies far beyond the others, by Student's prediction interval."""
    if len(outside) < 2 or inside.min() <= outside.max() or not outside.std():
        return False
    distance = (inside.min() - outside.mean()) / (outside.std(ddof=1) * (1 + 1 / len(outside)) ** 0.5)
    return bool(stdtr(len(outside) - 1, -distance) < POLICY.above_noise_p)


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
