"""Records as a model sees them: word pieces, with labels and spans aligned to them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fedsim.data.records import Record
from fedsim.data.tasks import find_task
from fedsim.data.tokenizing import tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# PyTorch's cross-entropy skips this label.
IGNORED = -100


@dataclass
class Encoded:
    ids: list[int]
    # The task's targets, such as one class, or a tag or IGNORED for each id.
    labels: list[int]
    # Ranges of `ids`, end exclusive, of every entity and sensitive span that truncation left whole.
    spans: list[tuple[int, int, str]]
    # Those of its `Record`.
    id: str = field(default="", compare=False)
    person: str = field(default="", compare=False)
    window_of: str = field(default="", compare=False)


@dataclass
class Coverage:
    """How much of some records reaches the model. Special tokens are not counted."""

    records: int = 0
    truncated_records: int = 0
    tokens: int = 0
    truncated_tokens: int = 0
    unknown_tokens: int = 0
    spans: int = 0
    truncated_spans: int = 0
    spans_with_unknown: int = 0


def encode(
    records: Sequence[Record],
    tokenizer: "PreTrainedTokenizerBase",
    *,
    task: str,
    labels: Sequence[str],
    max_length: int,
) -> list[Encoded]:
    targets_of = find_task(task).targets
    label_ids = {label: index for index, label in enumerate(labels)}
    encoded = []
    for record, pieces in zip(records, tokenize(records, tokenizer), strict=True):
        kept, shift = pieces.first(pieces.room(max_length)), len(pieces.prefix)
        targets = [IGNORED if each is None else each for each in targets_of(record, kept, label_ids)]
        whole = kept.ranges(record.entities + record.sensitive, pieces)
        spans = [(start + shift, end + shift, kind) for start, end, kind in whole]
        encoded.append(Encoded(kept.all_ids, targets, spans, record.id, record.person, record.window_of))
    return encoded


def next_token_labels(ids: Sequence[int]) -> list[int]:
    """A causal task's labels, with the loss on every token.

    Args:
        ids: A record's.
    """
    return [IGNORED, *ids[1:]]


def as_given(
    records: Sequence[Encoded], tokenizer: "PreTrainedTokenizerBase", task: str, seed: int
) -> list[Encoded]:
    """The records as one step sees them. Under `mlm`, `seed` draws their masks."""
    goal, rng, given = find_task(task), random.Random(seed), []
    if not goal.masks_tokens:
        return list(records)
    for record in records:
        ids, targets = goal.for_a_step(record.ids, tokenizer, rng)
        given.append(replace(record, ids=ids, labels=[IGNORED if each is None else each for each in targets]))
    return given


def measure_coverage(
    records: Sequence[Record], tokenizer: "PreTrainedTokenizerBase", max_length: int
) -> Coverage:
    coverage = Coverage(records=len(records))
    unknown = tokenizer.unk_token_id
    for record, pieces in zip(records, tokenize(records, tokenizer), strict=True):
        kept, spans = (
            pieces.first(pieces.room(max_length)),
            pieces.ranges(marked := record.entities + record.sensitive),
        )
        coverage.tokens += sum(map(len, pieces.texts))
        coverage.truncated_records += len(pieces.ids) > len(kept.ids)
        coverage.truncated_tokens += len(pieces.ids) - len(kept.ids)
        coverage.unknown_tokens += pieces.ids.count(unknown)
        coverage.spans += len(spans)
        coverage.truncated_spans += len(spans) - len(kept.ranges(marked, pieces))
        coverage.spans_with_unknown += sum(unknown in pieces.ids[start:end] for start, end, _ in spans)
    return coverage


def coverage_warnings(
    name: str,
    records: Sequence[Record],
    tokenizer: "PreTrainedTokenizerBase",
    max_length: int,
    remedy: str = "",
) -> list[str]:
    """Text that never reaches the model cannot leak from it, so the audit would look safer than it is."""
    coverage = measure_coverage(records, tokenizer, max_length)
    warnings = []
    if coverage.truncated_records:
        spans = f" and {coverage.truncated_spans:,} of the entities" if coverage.truncated_spans else ""
        warnings.append(
            f"{name}: {coverage.truncated_records:,} of {coverage.records:,} records are truncated at "
            f"max_length {max_length}, which leaves {share(coverage.truncated_tokens, coverage.tokens)} of "
            f"the tokens{spans} out of the audit.{remedy}"
        )
    if coverage.unknown_tokens:
        spans = f", in {coverage.spans_with_unknown:,} of the entities" if coverage.spans_with_unknown else ""
        warnings.append(
            f"{name}: {coverage.unknown_tokens:,} of {coverage.tokens:,} tokens "
            f"({share(coverage.unknown_tokens, coverage.tokens)}) become {tokenizer.unk_token}{spans}. "
            "No attack can recover those. If they are many, check that `model` and `language` suit the text."
        )
    return warnings


def share(part: int, whole: int) -> str:
    fraction = part / max(whole, 1)
    return "under 0.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"
