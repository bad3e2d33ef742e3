"""Marking sensitive spans in records of which only the token ids are seen."""

import re
from collections.abc import Mapping, Sequence

from fedsim.base.errors import InputError
from fedsim.config.validation import validate
from fedsim.data.notes import Notes
from fedsim.data.records import Record
from fedsim.data.sensitive import Marker
from fedsim.data.source import Sensitive
from fedsim.models import Tokenizer
from fedsim.models.text import as_text
from fedsim.scoring.marks import Locator
from fedsim.store.truth import TrueRecord

_SPACE_AT_PUNCTUATION = re.compile(r" (?=[-/@_.,:;)%])|(?<=[-/@_(#+$]) ")


def checked_rules(sensitive: Mapping[str, object]) -> Sensitive:
    rules = validate(Sensitive, dict(sensitive), "sensitive")
    if rules.columns or rules.canaries:
        raise InputError(
            "RecordTruth sees a model's tokens, and neither reads nor changes your files. Of `sensitive`, it"
            " takes `patterns` and `regex`."
        )
    return rules


def marked(records: Sequence[TrueRecord], rules: Sensitive, tokenizer: Tokenizer) -> list[TrueRecord]:
    loses_case = tokenizer.tokenize("A") == tokenizer.tokenize("a")
    marker, locator = Marker(rules, Notes("sensitive"), re.IGNORECASE * loses_case), Locator(tokenizer)
    return [record.model_copy(update={"spans": _spans(record, marker, locator)}) for record in records]


def _spans(record: TrueRecord, marker: Marker, locator: Locator) -> list[tuple[int, int, str]]:
    """Word pieces do not keep the spaces at punctuation, so the likely spellings are all tried."""
    special = set(locator.tokenizer.all_special_ids)
    places = [place for place, token in enumerate(record.ids) if token not in special]
    ids = [record.ids[place] for place in places]
    spaced = as_text(ids, locator.tokenizer)
    joined, found = _SPACE_AT_PUNCTUATION.sub("", spaced), []
    for text in dict.fromkeys((spaced, joined, joined.replace(". ", "."))):
        ranges = list(zip(places, locator.ranges(ids, text), strict=True))
        for span in marker.mark(Record(text), {}).sensitive:
            if own := [place for place, (start, end) in ranges if start < span.end and end > span.start]:
                found.append((own[0], own[-1] + 1, span.type))
    kept: list[tuple[int, int, str]] = []
    for start, end, kind in sorted(found, key=lambda span: span[0] - span[1]):
        if all(end <= first or start >= last for first, last, _ in kept):
            kept.append((start, end, kind))
    tagged = {span[:2] for span in record.spans}
    return sorted([*record.spans, *(span for span in kept if span[:2] not in tagged)])
