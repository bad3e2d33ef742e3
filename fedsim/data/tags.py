"""Between a tag on every token and spans of tokens, in IOB1, IOB2, BIOES, BILOU and BMES."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

Span = tuple[int, int, str]

OUTSIDE = "O"
# The type of a span whose file names none, as with bare B and I tags.
UNTYPED = "ENTITY"

_TAG_FORMS = (
    re.compile(r"(?P<position>[BIMESLU])(?:[-_](?P<type>\S.*))?"),
    re.compile(r"(?P<position>[bimeslu])-(?P<type>\S+)"),
    re.compile(r"(?P<type>\S+)[-_](?P<position>[BIMES])"),
)


@lru_cache(maxsize=4096)
def split_tag(tag: str) -> tuple[str, str] | None:
    """A tag's position letter and type, or None if it has no such letter."""
    if tag in (OUTSIDE, "o"):
        return OUTSIDE, ""
    for form in _TAG_FORMS:
        if match := form.fullmatch(tag):
            return match["position"].upper(), match["type"] or ""
    return None


def spans_from_tags(tags: Sequence[str], untyped: str = UNTYPED) -> list[Span]:
    """Token ranges, end exclusive.

    As in conlleval, an inside tag that continues nothing opens a span. That reads IOB1, and it is how
    a model's ill-formed output is usually scored. A tag with no position letter counts as inside.
    """
    spans: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            is_open = False
            continue
        position, kind = split_tag(tag) or ("I", tag)
        kind = kind or untyped
        if is_open and position in "IMEL" and spans[-1][2] == kind:
            spans[-1] = (spans[-1][0], index + 1, kind)
        elif position != OUTSIDE:
            spans.append((index, index + 1, kind))
        is_open = position in "BIM"
    return spans


def outermost(spans: Iterable[Span]) -> list[Span]:
    """Spans that do not overlap, in order. Of two that cross, the earlier stays."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span[0], -span[1])):
        if not kept or span[0] >= kept[-1][1]:
            kept.append(span)
    return kept


def tags_from_spans(spans: Iterable[Span], length: int) -> list[str]:
    """IOB2 tags for the outermost of the spans."""
    tags = [OUTSIDE] * length
    for start, end, kind in outermost(spans):
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return tags


def tag_set(types: Iterable[str]) -> list[str]:
    return [OUTSIDE] + [f"{position}-{kind}" for kind in sorted(set(types)) for position in "BI"]
