"""Scoring an attack on records that a defense rewrote: against the original, and against what was sent."""

from collections.abc import Sequence

from fedsim.decision.policy import POLICY
from fedsim.models import Tokenizer
from fedsim.models.text import as_text
from fedsim.scoring.scores import Scorer, holds
from fedsim.store.attempts import Attempt
from fedsim.store.evidence import Count, MissedValue, RewrittenEvidence, WordEvidence
from fedsim.store.truth import Truth


def score_rewritten(attempt: Attempt, parts: Sequence[Truth], tokenizer: Tokenizer) -> WordEvidence:
    """The scores are those of the original records. `rewritten` has those of the text that was trained on."""
    certified, special = attempt.certified or [], frozenset(tokenizer.all_special_ids)
    as_trained = Scorer([part.as_trained() for part in parts], tokenizer, attempt.max_length)
    # Without reading back, a value that was removed could come back only by coincidence.
    original = Scorer(parts, tokenizer, attempt.max_length, only_missed=attempt.read_back is None)
    records = [(index, record) for index, part in enumerate(parts) for record in part.records]
    sent: WordEvidence
    if attempt.token_set is None:
        sent = as_trained.score_records(attempt.ids or [], certified)
        evidence: WordEvidence = original.score_records(attempt.read_back or attempt.ids or [])
        recovered = [ids for _, ids in as_trained.paired_ids(attempt.ids or [], sent.records)]
    else:
        sent = as_trained.score_token_set(attempt.token_set, any(certified))
        evidence = original.score_token_set((attempt.read_back or [attempt.token_set])[0])

    def is_read(row: int, ids: list[int]) -> bool:
        return holds(recovered[row], ids) if attempt.token_set is None else set(ids) <= set(attempt.token_set)

    missed = [
        MissedValue(contributor=index, is_read=is_read(row, ids), **each.model_dump(exclude={"ids"}))
        for row, (index, record) in enumerate(records)
        for each in record.identifiers or ()
        if (ids := [token for token in each.ids if token not in special])
    ]
    for scored, (_, record) in zip(evidence.records, records, strict=True):
        if record.rewritten:
            scored.rewritten = as_text(record.rewritten.encoded().ids, tokenizer)
    chance = evidence.chance.token_recovery
    margin = (evidence.scores.token_recovery or 0) - (
        POLICY.assumed_chance["token_recovery"] if chance is None else chance
    )
    as_left = {(each.type, each.value.casefold()) for each in missed if each.is_read and each.is_whole}
    # A proof of the rewritten text is a leak only where that text says something of the original.
    gives_away = margin >= POLICY.words_margin or bool(as_left)
    exposed = Count.total(evidence.exposed_spans.values()).exposed
    rewritten = RewrittenEvidence(
        scores=sent.scores,
        exposed_records=sent.exposed_records,
        proven=sent.proven,
        missed=missed,
        values_read_back=max(0, exposed - len(as_left)) if attempt.read_back else 0,
    )
    return evidence.model_copy(update={"proven": sent.proven and gives_away, "rewritten": rewritten})
