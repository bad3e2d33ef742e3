"""What a membership attack is granted: true and unused records, shuffled and unmarked, and reference text."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedsim.attack.base import NotApplicable
from fedsim.attack.observation import Candidate, Prompt
from fedsim.data.encoding import IGNORED, next_token_labels
from fedsim.data.records import Record
from fedsim.data.tokenizing import tokenize
from fedsim.decision.policy import POLICY
from fedsim.models import Tokenizer
from fedsim.store.people import Ids, Person, people_of, secret_generator
from fedsim.store.truth import TrueRecord, Truth

_MOST_REFERENCE = 300
# From this many unused people on, a quarter of them serve as reference text, until there is enough.
_ENOUGH_FOR_REFERENCE = 16
_MOST_LINEUPS, _LINEUP_SIZE = 30, 10
# Not every record can have a lineup.
_RECORDS_FOR_LINEUPS = 2 * _MOST_LINEUPS


@dataclass
class Grant:
    candidates: list[Candidate] = field(default_factory=list)
    reference: list[Candidate] = field(default_factory=list)
    # Each with the type of the value on trial.
    lineups: list[tuple[str, list[Candidate]]] = field(default_factory=list)
    prompts: list[Prompt] = field(default_factory=list)
    # For candidates from a file: the line or row where each starts.
    places: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The record behind each candidate, for imitating a rewriting. It has no id, and no attack gets it.
    sources: dict[Ids, Record] = field(default_factory=dict)
    # Whether the truth says that the client's records were rewritten.
    is_rewritten: bool = False


def draw_grant(
    truths: Sequence[Sequence[Truth]], max_length: int, per_token: bool, is_causal: bool = False
) -> Grant:
    """`truths` has, for each contributor, the truth of each round. No person stands on both sides."""
    if not any(truth.records for rounds in truths for truth in rounds):
        raise NotApplicable("the update holds no record.")
    people, rng, grant = people_of(truths), secret_generator(truths, "candidates"), Grant()
    if all(each.is_member for each in people):
        raise NotApplicable(
            "every person has a record that was trained on, so there is nobody to compare with. Keep some out"
            " of training, as `split: [8, 1, 1]` does."
        )
    if not any(each.is_member for each in people):
        raise NotApplicable("the update holds only texts that several people share.")

    def share(most: int) -> int:
        return -(-most // len(truths))

    for client in range(len(truths)):
        members, unused = (
            [each for each in people if each.client == client and each.is_member == side]
            for side in (True, False)
        )
        trained = _records(members)
        # A lineup shows its values to be true, so it is made of people who are no candidates.
        can_line_up = len(trained) >= POLICY.records_for_lineups and any(record.spans for record in trained)
        lined_up = _last(members, len(members) // 3, _RECORDS_FOR_LINEUPS) if can_line_up else 0
        can_spare = len(unused) >= _ENOUGH_FOR_REFERENCE
        spared = _last(unused, len(unused) // 4, share(_MOST_REFERENCE)) if can_spare else 0
        most_records = share(POLICY.most_records)
        depth = max(POLICY.records_of_a_person, most_records // max(1, len(members), len(unused)))
        shown = [_some(each, min(depth, len(each.records)), rng) for each in members]
        tested = _tested(shown, min(share(POLICY.most_members), len(members) - lined_up), most_records)
        grant.candidates += map(_candidate, _records([shown[place] for place in sorted(tested)]))
        shown = _like_members(unused, members, depth, rng)
        compared = _tested(shown, len(unused) - spared, most_records)
        grant.candidates += map(_candidate, _records([shown[place] for place in sorted(compared)]))
        grant.reference += map(_candidate, _rest(unused, compared)[: share(_MOST_REFERENCE)])
        lineups = _lineups(_rest(members, tested), max_length, per_token, is_causal, rng)
        grant.lineups += lineups[: share(_MOST_LINEUPS)]
    grant.candidates = [grant.candidates[place] for place in rng.permutation(len(grant.candidates))]
    # Labels on one side alone would mark it.
    if any(each.labels is None for each in grant.candidates):
        grant.candidates = [replace(each, labels=None) for each in grant.candidates]
    return grant


def add_sources(grant: Grant, truths: Sequence[Truth], tokenizer: Tokenizer, max_length: int) -> None:
    """Where a defense rewrote the records. A lineup's are its true record with each value's own text."""
    records = [record for truth in truths for record in (*truth.others, *truth.records)]
    grant.is_rewritten = any(record.source for record in records)
    if not all(record.source for record in records):
        return
    known = {tuple(each.ids): each for each in records}
    grant.sources = {ids: Record.from_json(each.source or {}) for ids, each in known.items()}

    def characters(ids: Sequence[int], start: int, end: int) -> tuple[int, int]:
        (pieces,) = tokenize([grant.sources[tuple(ids)]], tokenizer)
        kept, shift = pieces.first(pieces.room(max_length)), len(pieces.prefix)
        return kept.starts[start - shift], kept.ends[end - shift - 1]

    values = {
        ids[start:end]: grant.sources[ids].text[slice(*characters(ids, start, end))]
        for ids, record in (known.items() if grant.lineups else ())
        for start, end, _ in record.spans
    }
    trained = {tuple(record.ids) for truth in truths for record in truth.records}
    for _, lineup in grant.lineups:
        true = next(each for each in lineup if tuple(each.ids) in trained)
        source, place = grant.sources[tuple(true.ids)], characters(true.ids, *true.span or (0, 0))
        for each in lineup:
            changed = source.replacing([(*place, values[tuple(each.ids[slice(*each.span or (0, 0))])])])
            grant.sources.setdefault(tuple(each.ids), replace(changed, replaced=()))


def _records(people: Sequence[Person]) -> list[TrueRecord]:
    return [record for person in people for record in person.records]


def _rest(people: Sequence[Person], taken: set[int]) -> list[TrueRecord]:
    return _records([person for place, person in enumerate(people) if place not in taken])


def _last(people: Sequence[Person], most: int, records: int) -> int:
    """How many people from the end hold so many records, without the riskiest, who are always tested."""
    held = np.cumsum([0 if each.is_riskiest else len(each.records) for each in reversed(people)])
    return min(most, int(held.searchsorted(records)) + 1)


def _tested(people: Sequence[Person], most: int, most_records: int) -> set[int]:
    """The places of the first people, which is a random sample, and of the riskiest."""
    fit = int(np.cumsum([len(each.records) for each in people]).searchsorted(most_records, "right"))
    return {place for place, each in enumerate(people) if place < min(most, fit) or each.is_riskiest}


def _some(person: Person, count: int, rng: np.random.Generator) -> Person:
    places = rng.permutation(len(person.records))[:count]
    return replace(person, records=[person.records[place] for place in places])


def _like_members(
    unused: Sequence[Person], members: Sequence[Person], depth: int, rng: np.random.Generator
) -> list[Person]:
    """A member shows only the records that were trained on, so an unused person shows a like share."""
    shares = defaultdict(list)
    for member in members:
        shares[member.size_class].append(len(member.records) / member.texts)
    shown = []
    for person in unused:
        of_peers = shares.get(person.size_class, [1.0])
        count = round(of_peers[rng.integers(len(of_peers))] * person.texts)
        shown.append(_some(person, min(depth, max(1, count)), rng))
    return shown


def _candidate(record: TrueRecord) -> Candidate:
    return Candidate(record.ids, record.own_labels or None)


def _lineups(
    records: Sequence[TrueRecord], max_length: int, per_token: bool, is_causal: bool, rng: np.random.Generator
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
            if is_causal and record.own_labels:
                # A value is its own label, wherever the true value carries a loss.
                has_loss = record.own_labels[end - 1] != IGNORED
                drawn = [(ids, _as_labels(ids, has_loss, is_first=not start)) for ids, _ in drawn]
            lineup = _lineup(record, start, end, drawn, max_length, per_token)
            if len(lineup) >= POLICY.smallest_lineup:
                lineups.append((kind, [lineup[place] for place in rng.permutation(len(lineup))]))
                counts[kind] += 1
                break
    return lineups


def _as_labels(ids: list[int], has_loss: bool, is_first: bool) -> list[int]:
    if not has_loss:
        return [IGNORED] * len(ids)
    return next_token_labels(ids) if is_first else ids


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
