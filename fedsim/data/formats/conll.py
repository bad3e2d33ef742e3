"""One token a line with its tags beside it: CoNLL, and the same layout saved as CSV or xlsx."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

from fedsim.data import names
from fedsim.data.formats.cells import CellSplitter
from fedsim.data.formats.rows import GridRow, Rows, numbered_lines
from fedsim.data.notes import Notes, excerpt, listed
from fedsim.data.person_column import hint_at_person
from fedsim.data.source import DataSource
from fedsim.data.tagged import are_chunk_tags, are_tags, has_positions
from fedsim.data.tags import OUTSIDE, split_tag
from fedsim.data.values import HANZI, as_name, mean_word_count

SAMPLE_LINES = 3000
_DOCUMENT_START = "-DOCSTART-"
# The document line of CoNLL-2003, and the two empty columns that Label Studio writes.
_MARKS = re.compile(rf"\A\s*{_DOCUMENT_START}\s|\A\s*\S+ -X- _ ")
_TIGHT_HEADER = re.compile(r"\w+(?:[,;]\w+)+\n")
_SPACES = re.compile(r"[ \t]+")
_NO_WORD = re.compile(r"[\d.:-]+|_|-X-")
# A tag whose type holds spaces, as in `B-Full Name`: all up to the next tag.
_SPACED_TAG = re.compile(r"(?<=\S )[BIMESLU][-_]\w\S*(?: (?!O(?!\S)|[BIMESLU][-_]\w)\S+)+")
_TAG_HEADINGS = (*names.ENTITIES, "tag", "tags", "nertag", "bio", "iob", "ne", "标签")

Splitter = Callable[[str], list[str]]


@dataclass
class Layout:
    """Which column holds what, counted from 0."""

    width: int
    token: int
    layers: dict[str, int]
    sentence_number: int | None
    # The header's line, or 0.
    header_place: int
    # Whether tags have B- and I- or the like. Bare types and numbers cannot be told from other words.
    has_positions: bool
    # The column that `person` names, by that name and its position.
    person: tuple[str, int] | None


def has_marks(text: str) -> bool:
    return _MARKS.match(text) is not None


def read_text(text: str, source: DataSource, notes: Notes) -> Rows | None:
    """None if the text is not tagged tokens."""
    sample = [(number, line[:1000]) for number, line in islice(numbered_lines(text), SAMPLE_LINES)]
    # Split at spaces, a table's rows such as `S-12,Anna left` would start with a tag.
    has_header = not source.format and _TIGHT_HEADER.match(text)
    for delimiter in source.delimiter or (",;" if has_header else "\t ,;"):
        split = _split_at_spaces if delimiter == " " else _line_splitter(delimiter)
        if delimiter in "\t " and any(line.split()[-1:] == [OUTSIDE] for _, line in sample):
            split = max(split, _keeping_spaces_in_types(split), key=lambda each: _evenness(sample, each))
        if layout := find_layout([(number, split(line)) for number, line in sample], source, notes):
            return read(((number, split(line)) for number, line in numbered_lines(text)), layout, notes)
    return None


def _split_at_spaces(line: str) -> list[str]:
    cells = _SPACES.split(line.rstrip(" \t"))
    # A leading space is indentation, unless a tag follows it: then the space is the token.
    return cells[1:] if not cells[0] and len(cells) > 2 and not split_tag(cells[1]) else cells


def _keeping_spaces_in_types(split: Splitter) -> Splitter:
    def split_outside_tags(line: str) -> list[str]:
        masked = _SPACED_TAG.sub(lambda tag: tag[0].replace(" ", "\0"), re.sub(r"(?<=\S) +", " ", line))
        return [cell.replace("\0", " ") for cell in split(masked)]

    return split_outside_tags


def _evenness(sample: list[tuple[int, str]], split: Splitter) -> int:
    """The number of lines that have the commonest width."""
    return max(Counter(len(split(line)) for _, line in sample if line.strip()).values(), default=0)


def _line_splitter(delimiter: str) -> Splitter:
    splitter = CellSplitter(delimiter)

    def split_at_tabs(line: str) -> list[str]:
        # Spaces in a file of tabs are common after editing by hand.
        if "\t" not in line:
            return _split_at_spaces(line)
        cells = line.split("\t")
        return cells if '"' in cells or '"' not in line else splitter.split_line(line)

    return split_at_tabs if delimiter == "\t" else splitter.split_line


def find_layout(sample: list[GridRow], source: DataSource, notes: Notes) -> Layout | None:
    filled = [
        (place, [cell.strip() for cell in cells])
        for place, cells in sample
        if any(map(str.strip, cells)) and not cells[0].startswith(("#", _DOCUMENT_START))
    ]
    if not filled:
        return None
    width, count = Counter(len(cells) for _, cells in filled).most_common(1)[0]
    is_one_sentence = count == 1 and width > 2 and source.format != "conll"
    if width < 2 or count < 0.6 * len(filled) or is_one_sentence:
        return None
    regular = [row for row in filled if len(row[1]) == width]
    header_place, heading = _find_header(regular, source)
    body = [cells for place, cells in regular if place > header_place]
    columns = [[cells[position] for cells in body if cells[position]] for position in range(width)]
    labels = [name or str(position + 1) for position, name in enumerate(heading or [""] * width)]
    # Ids such as S-12 look like tags, and others like words.
    person = _find_position(source.person, labels) if source.person else None
    if person is not None:
        columns[person] = []
    tagged = [position for position in range(width) if are_tags(Counter(columns[position]))]
    if source.tag_names:
        tagged = tagged or [width - 1 - (person == width - 1)]
    token = _token_column(columns, labels, tagged, source.format == "conll")
    if not tagged or token is None or len(source.texts) == 2:
        return None
    if source.text:
        token = _position(source.texts[0], labels, notes)
    if mean_word_count(columns[token]) > 1.5 and source.format != "conll":
        return None
    if source.entities:
        layers = [_position(name, labels, notes) for name in source.entities]
    else:
        layers = _entity_columns(columns, labels, tagged, notes)
    if not source.person:
        hint_at_person(([name] for at, name in enumerate(heading) if at not in (token, *layers)), notes)
    elif person in (token, *layers):
        raise notes.error(f"`person` names {excerpt(source.person)}, which holds the tokens or their tags.")
    numbered = [
        position
        for position, name in enumerate(heading)
        if names.simple(name) in names.SENTENCE_NUMBER and position != token
    ]
    return Layout(
        width,
        token,
        {labels[position]: position for position in layers},
        min(numbered, key=lambda at: names.SENTENCE_NUMBER.index(names.simple(heading[at])), default=None),
        header_place,
        all(has_positions(Counter(columns[position])) for position in layers),
        (source.person, _position(source.person, labels, notes)) if source.person else None,
    )


def _find_header(regular: list[GridRow], source: DataSource) -> tuple[int, list[str]]:
    if source.header is False:
        return 0, []
    for place, cells in regular[:5]:
        if type(source.header) is int:
            is_header = place == source.header
        else:
            is_named = any(names.simple(cell) in names.TOKENS + _TAG_HEADINGS for cell in cells)
            is_header = bool(source.header) or (is_named and not any(map(split_tag, cells)))
        if is_header:
            return place, cells
        if any(map(split_tag, cells)):
            break
    return 0, []


def _token_column(
    columns: list[list[str]], labels: list[str], tagged: list[int], is_conll: bool
) -> int | None:
    """The column with a name for tokens, or else the one with the most distinct words."""
    others = [position for position, column in enumerate(columns) if column and position not in tagged]
    for position in others:
        if names.simple(labels[position]) in names.TOKENS:
            return position
    # Sentences beside a column of B and M, or S, M and L, are a table for classification.
    if not is_conll and any(mean_word_count(columns[position]) > 3 for position in others):
        return None
    return max(
        others,
        key=lambda position: len({value for value in columns[position] if not _NO_WORD.fullmatch(value)}),
        default=None,
    )


def _entity_columns(
    columns: list[list[str]], labels: list[str], tagged: list[int], notes: Notes
) -> list[int]:
    positioned = [position for position in tagged if has_positions(Counter(columns[position]))] or tagged
    chunks = [position for position in positioned if are_chunk_tags(columns[position])]
    if len(chunks) == len(positioned):
        return positioned
    for position in chunks:
        notes.remark(f"Column {labels[position]} holds syntactic chunks, which are not entities.")
    return [position for position in positioned if position not in chunks]


def _find_position(name: str, labels: list[str]) -> int | None:
    for position, label in enumerate(labels):
        if names.simple(name) in (names.simple(label), str(position + 1)):
            return position
    return None


def _position(name: str, labels: list[str], notes: Notes) -> int:
    if (position := _find_position(name, labels)) is None:
        raise notes.error(f"there is no column {excerpt(name)}. Its columns are {listed(labels)}.")
    return position


def read(grid: Iterable[GridRow], layout: Layout, notes: Notes) -> Rows:
    rows = Rows("conll", notes, has_token_per_line=True)
    tokens: list[str] | None = None
    layers: list[tuple[int, list[str]]] = []
    sentence_number = None
    person: dict[str, str | None] = {}
    needed = max(layout.token, *layout.layers.values()) + 1
    for place, cells in grid:
        if place <= layout.header_place:
            if place < layout.header_place and any(map(str.strip, cells)):
                notes.warn("what stands above the header was left out", place)
            continue
        if cells[0].startswith(_DOCUMENT_START) or not any(map(str.strip, cells)):
            # A mark above the first token separates nothing: Label Studio writes one for a whole export.
            if cells[0].startswith(_DOCUMENT_START) and rows.items:
                rows.document_starts.append(place)
            tokens = None
            continue
        if len(cells) != layout.width or cells[0].startswith("#") or not rows.items:
            is_whole = len(cells) >= needed and not any(map(str.strip, cells[layout.width :]))
            is_tagged = is_whole and all(split_tag(cells[at].strip()) for at in layout.layers.values())
            if cells[0].startswith("#") and not is_tagged and (tokens is None or not is_whole):
                notes.remark("Comment lines, which start with #, were ignored.")
                continue
            if not rows.items and not is_tagged and (layout.has_positions or not is_whole):
                notes.warn("what stands above the first token was left out", place, excerpt(" ".join(cells)))
                continue
            if len(cells) == layout.width - 1 and layout.token == 0 and all(map(split_tag, cells)):
                notes.warn("a tag has no token, and was taken to stand for a space", place)
                cells = [" ", *cells]
            elif not is_whole:
                notes.reject(
                    f"{excerpt(' '.join(cells))} does not have the file's {layout.width} columns.", place
                )
                continue
        if layout.sentence_number is not None and (number := cells[layout.sentence_number].strip()):
            tokens = tokens if number == sentence_number else None
            sentence_number = number
        if layout.person:
            column, at = layout.person
            own = as_name(cells[at]) if at < len(cells) else None
            # An id may stand beside a sentence's first token alone. Another id starts another sentence.
            if tokens is None or own not in (None, person[column]):
                tokens, person = None, {column: own}
        if tokens is None:
            tokens, layers = [], [(position, []) for position in layout.layers.values()]
            rows.add(place, {"tokens": tokens, **person})
            rows.items[-1].update((name, tags) for name, (_, tags) in zip(layout.layers, layers, strict=True))
        tokens.append(sys.intern(cells[layout.token].strip(" ") or " "))
        for position, tags in layers:
            tags.append(sys.intern(cells[position].strip()))
    _strip_word_positions(rows)
    return rows


def _strip_word_positions(rows: Rows) -> None:
    """Weibo NER and its like follow each character with its position in the word, as in 科0 技1."""
    sentences = [row["tokens"] for row in rows.items]
    are_numbered = all(token[1:].isdecimal() for tokens in sentences for token in tokens)
    if are_numbered and any(HANZI.match(token) for tokens in sentences for token in tokens):
        rows.notes.remark("The number after each character, its position in a word, was ignored.")
        for tokens in sentences:
            tokens[:] = [token[0] for token in tokens]
