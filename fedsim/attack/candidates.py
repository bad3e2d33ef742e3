"""What a membership attack is granted: true and unused records, shuffled and unmarked, and reference text."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedsim.attack.base import NotApplicable
from fedsim.attack.observation import Candidate
from fedsim.decision.policy import POLICY
from fedsim.store.truth import TrueRecord, Truth

_MOST_REFERENCE = 300
# From this many unused records on, a quarter of them or more serve as reference text.
_ENOUGH_FOR_REFERENCE = 16
_MOST_LINEUPS, _LINEUP_SIZE = 30, 10


@dataclass
class Grant:
    candidates: list[Candidate] = field(default_factory=list)
    reference: list[Candidate] = field(default_factory=list)
    # Each with the type of the value on trial.
    lineups: list[tuple[str, list[Candidate]]] = field(default_factory=list)
    # For candidates from a file: the line or row where each starts.
    places: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def draw_grant(truths: Sequence[Sequence[Truth]], max_length: int, per_token: bool) -> Grant:
    """`truths` has, for each contributor, the truth of each round."""
    trained = {
        tuple(record.ids) for round_truths in truths for truth in round_truths for record in truth.records
    }
    if not trained:
        raise NotApplicable("the update holds no record.")
    # Seeded by the secret itself: the order then tells an attack nothing, and the control gets the same.
    rng = np.random.default_rng(list(hashlib.sha256(repr(sorted(trained)).encode()).digest()))
    grant, taken, has_unused = Grant(), set[tuple[int, ...]](), False
    for round_truths in truths:
        members, unused = (_shuffled(side, taken, rng) for side in _sides(round_truths, trained))
        most_members, most_candidates, most_reference, most_lineups = (
            -(-most // len(truths))
            for most in (POLICY.most_members, POLICY.candidates, _MOST_REFERENCE, _MOST_LINEUPS)
        )
        # A lineup shows its values to be true, so it is made of records that are no candidates.
        can_line_up = len(members) >= POLICY.records_for_lineups and any(record.spans for record in members)
        tested = min(most_members, len(members) - can_line_up * len(members) // 3)
        spared = len(unused) // 4 if len(unused) >= _ENOUGH_FOR_REFERENCE else 0
        compared = min(most_candidates - tested, len(unused) - spared)
        grant.candidates += map(_candidate, [*members[:tested], *unused[:compared]])
        grant.reference += map(_candidate, unused[compared:][:most_reference])
        grant.lineups += _lineups(members[tested:], max_length, per_token, rng)[:most_lineups]
        has_unused |= bool(unused)
    if not has_unused:
        raise NotApplicable(
            "every record was trained on, so there is none to compare with. Keep some out of training, as"
            " `split: [8, 1, 1]` does."
        )
    grant.candidates = [grant.candidates[place] for place in rng.permutation(len(grant.candidates))]
    # Labels on one side alone would mark it.
    if any(each.labels is None for each in grant.candidates):
        grant.candidates = [replace(each, labels=None) for each in grant.candidates]
    return grant


def _sides(rounds: Sequence[Truth], trained: set[tuple[int, ...]]) -> list[list[TrueRecord]]:
    """Members and unused records. A text that the data repeats falls to the larger side more often, and
    would tell the two apart, so it is left out where others remain.
    """
    repeated = set()
    for truth in rounds:
        used = {record.key for record in truth.records}
        copies = Counter([*(ids for _, ids in used), *(tuple(record.ids) for record in truth.others)])
        repeated |= {ids for ids, count in copies.items() if count > 1}
    sides = (
        [record for truth in rounds for record in truth.records],
        [record for truth in rounds for record in truth.others if tuple(record.ids) not in trained],
    )
    single = [[record for record in side if tuple(record.ids) not in repeated] for side in sides]
    return single if all(single) else list(sides)


def _shuffled(
    records: Sequence[TrueRecord], taken: set[tuple[int, ...]], rng: np.random.Generator
) -> list[TrueRecord]:
    distinct = {ids: record for record in records if (ids := tuple(record.ids)) not in taken}
    taken.update(distinct)
    ordered = [distinct[ids] for ids in sorted(distinct)]
    return [ordered[place] for place in rng.permutation(len(ordered))]


def _candidate(record: TrueRecord) -> Candidate:
    return Candidate(record.ids, record.own_labels or None)


def _lineups(
    records: Sequence[TrueRecord], max_length: int, per_token: bool, rng: np.random.Generator
) -> list[tuple[str, list[Candidate]]]:
    """One for each record that can have one. Its values are all in the update, so tokens are no help."""
    values = defaultdict(list)
    for record in records:
        for start, end, kind in record.spans:
            values[kind].append((record.ids[start:end], record.own_labels[start:end]))
    lineups, counts = [], Counter[str]()
    for record in records:
        # The type with the fewest lineups so far goes first.
        spans = sorted(
            (record.spans[place] for place in rng.permutation(len(record.spans))),
            key=lambda span: counts[span[2]],
        )
        for start, end, kind in spans:
            # Drawn by their frequency, as the true value was.
            drawn = [values[kind][place] for place in rng.permutation(len(values[kind]))]
            lineup = _lineup(record, start, end, drawn, max_length, per_token)
            if len(lineup) >= POLICY.smallest_lineup:
                lineups.append((kind, [lineup[place] for place in rng.permutation(len(lineup))]))
                counts[kind] += 1
                break
    return lineups


def _lineup(
    record: TrueRecord,
    start: int,
    end: int,
    values: Sequence[tuple[list[int], list[int]]],
    max_length: int,
    per_token: bool,
) -> list[Candidate]:
    mentioned = Counter(tuple(record.ids[first:last]) for first, last, _ in record.spans)
    # A second mention would give the true value away.
    if mentioned[tuple(record.ids[start:end])] > 1:
        return []
    # The true value's length would show in a record that was cut or has no room for every value.
    if len(record.ids) - (end - start) + max(len(ids) for ids, _ in values) >= max_length:
        return []
    known = record.own_labels
    lineup = [Candidate(record.ids, known or None, (start, end))]
    for ids, labels in values:
        changed = [*record.ids[:start], *ids, *record.ids[end:]]
        if tuple(ids) not in mentioned and len(lineup) < _LINEUP_SIZE:
            mentioned[tuple(ids)] += 1
            labelled = [*known[:start], *labels, *known[end:]] if per_token else known
            lineup.append(Candidate(changed, labelled or None, (start, start + len(ids))))
    return lineup
