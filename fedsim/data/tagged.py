"""From tokens and their tags to running text and spans of characters."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from fedsim.data.notes import BadRecord, excerpt
from fedsim.data.records import Entity
from fedsim.data.tags import OUTSIDE, UNTYPED, spans_from_tags, split_tag
from fedsim.data.values import HANZI, Value, as_integer, as_name

Offsets = list[tuple[int, int]]

_CHUNK_TYPES = frozenset(
    {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "NC", "VC", "PC"}
)
_CHINESE = re.compile(f"{HANZI.pattern}|[\u3000-\u303f！（），：；？]")
_WORDS_FOR_TAGS = re.compile(r"(?i)(?<![a-z])(?:tags?|labels?|ner|bio|iob\d?)(?![a-z])")


def has_positions(tags: Counter[str]) -> bool:
    """Whether tags mark where a span begins, unlike the IO scheme's bare types."""
    positioned = sum(count for tag, count in tags.items() if tag != OUTSIDE and split_tag(tag))
    return 2 * positioned >= tags.total() - tags[OUTSIDE]


def are_tags(tags: Counter[str]) -> bool:
    parsed = {tag: parts for tag in tags if (parts := split_tag(tag))}
    is_marked = OUTSIDE in tags or any(kind for _, kind in parsed.values())
    if is_marked and has_positions(tags):
        return sum(tags[tag] for tag in parsed) >= 0.6 * tags.total()
    return tags[OUTSIDE] > 0.4 * tags.total()


def are_chunk_tags(tags: Iterable[str]) -> bool:
    types = [parts[1] for tag in tags if (parts := split_tag(tag)) and parts[1]]
    return 2 * sum(kind in _CHUNK_TYPES for kind in types) > len(types)


def are_characters(sentences: Iterable[Sequence[Value]]) -> bool:
    """Whether the tokens are Chinese characters, in which case digits and letters come singly too."""
    tokens = [str(token) for sentence in sentences for token in sentence]
    single = sum(len(token) <= 1 for token in tokens)
    return single >= 0.95 * len(tokens) and any(map(HANZI.match, tokens))


def join_tokens(tokens: Sequence[str], are_single_characters: bool) -> tuple[str, Offsets]:
    """Running text, and where each token lies in it. Chinese takes no spaces."""
    pieces, offsets, position = [], [], 0
    wants_space = False
    for token in tokens:
        is_ascii = token.isascii()
        token = token if is_ascii else unicodedata.normalize("NFC", token)
        if wants_space and (is_ascii or not _CHINESE.match(token)):
            pieces.append(" ")
            position += 1
        pieces.append(token)
        offsets.append((position, position + len(token)))
        position += len(token)
        wants_space = not are_single_characters and (is_ascii or not _CHINESE.match(token[-1]))
    return "".join(pieces), offsets


def locate_tokens(text: str, tokens: Sequence[str]) -> Offsets | None:
    """Where each token lies in the text, or None if they do not spell it."""
    offsets, position = [], 0
    for token in tokens:
        start = text.find(token, position)
        if start < 0 or text[position:start].strip():
            return None
        position = start + len(token)
        offsets.append((start, position))
    return offsets


def implied_tokens(text: str, count: int) -> Offsets:
    """Where a text has tags but no tokens: its words if there are as many, or else its characters."""
    for pattern in (r"\S+", r"(?s).", r"\S"):
        offsets = [match.span() for match in re.finditer(pattern, text)]
        if len(offsets) == count:
            return offsets
    raise BadRecord(f"it has {count} tags for {len(text.split())} words or {len(text)} characters.")


class TagLayer:
    """One field of tags, such as a CoNLL column."""

    def __init__(self, name: str, values: Iterable[Value], tag_names: list[str] | None) -> None:
        self._tag_names = tag_names
        # Bare B and I tags take their type from a field such as `tags_skill`.
        words = _WORDS_FOR_TAGS.sub("", name).strip("_-. ")
        self._untyped = UNTYPED if not words or words.isdigit() else words
        counts: Counter[str] = Counter()
        for value in values:
            counts.update(map(str, as_sequence(value)))
        self._needs_positions = tag_names is None and has_positions(counts)
        self._malformed = {tag for tag in counts if not tag or (self._needs_positions and not split_tag(tag))}

    def entities(self, value: Sequence[Value], offsets: Offsets) -> list[Entity]:
        tags = [self._name(tag) for tag in value] if self._tag_names else list(map(str, value))
        if len(tags) != len(offsets):
            raise BadRecord(f"it has {len(offsets)} tokens and {len(tags)} tags.")
        if (
            self._malformed
            and (bad := next((tag for tag in tags if tag in self._malformed), None)) is not None
        ):
            raise BadRecord(f"{excerpt(bad)} is not a tag such as O, B-PER or I-PER.", tags.index(bad))
        return [
            Entity(offsets[start][0], offsets[end - 1][1], as_name(kind) or kind)
            for start, end, kind in spans_from_tags(tags, self._untyped)
        ]

    def _name(self, tag: Value) -> str:
        number, known = as_integer(tag), self._tag_names or []
        if number is None:
            return str(tag)
        if not 0 <= number < len(known):
            raise BadRecord(f"it has the tag {number}, and `tag_names` covers only 0 to {len(known) - 1}.")
        return known[number]


def as_sequence(value: Value) -> Sequence[Value]:
    """Tokens or tags, whether they come as a list or separated by spaces."""
    if isinstance(value, list):
        return value
    return value.split() if isinstance(value, str) else []
