"""Text in a file that is not read, and so would never be audited."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedsim.base.errors import InputError
from fedsim.data import names
from fedsim.data.formats.rows import Row
from fedsim.data.notes import Notes, excerpt, listed
from fedsim.data.offsets import occurrences
from fedsim.data.values import Value, is_base64, is_categorical, mean_word_count, unpacked

Path = tuple[str, ...]

_SENTENCE = re.compile(r"(?:\w \w+[.?!]|[。？！])$")
_HAS_LETTERS = re.compile(r"[^\W\d_]{2}")


def check_other_texts(
    sample: Sequence[Row], text: Path, used: Sequence[Path], is_pair: bool, notes: Notes
) -> None:
    """Refuse a file in which another field could be the text, unless the names settle it."""
    fields: defaultdict[Path, list[tuple[str, str]]] = defaultdict(list)
    for row in sample:
        strings = list(_strings(row))
        body = next((value for path, value in strings if path == text), "")
        for path, value in strings:
            if not any(path[: len(each)] == each for each in used):
                fields[path].append((value, body))
    # A name or an address beside a note that repeats it is audited with the note.
    unread = {path: [value for value, _ in pairs] for path, pairs in fields.items() if not _recur(pairs)}
    others = [path for path, values in unread.items() if is_text(path, values)]
    if not others:
        return
    is_named_text = names.simple(text[-1]) in names.SURELY_TEXT and text[:-1] in ((), ("data",))
    restates_most_fields = 2 * len(unread) < len(fields)
    is_disputed = any(_names_a_text(path) or is_base64(unread[path][0]) for path in others)
    if is_disputed or not (is_pair or is_named_text or restates_most_fields):
        raise several_texts([text, *others], notes)
    audited = "the pair" if is_pair else excerpt(".".join(text))
    unaudited = listed([".".join(path) for path in others])
    notes.warn(f"only {audited} is audited, not the text in {unaudited}; `text` chooses")


def several_texts(paths: Sequence[Path], notes: Notes) -> InputError:
    choices = listed([".".join(path) for path in paths])
    return notes.error(
        f"the text could be in any of the columns {choices}. Set `text` to one, or to a list of two."
    )


def _strings(value: Value, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Every string at any depth, under the keys that lead to it."""
    value = unpacked(value)
    if isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, str) or names.simple(str(key)) not in names.NOT_TEXT:
                yield from _strings(item, (*path, str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, path)
    elif isinstance(value, str) and value.strip():
        yield path, value


def _recur(pairs: list[tuple[str, str]]) -> bool:
    """Whether most values occur in the text beside them."""
    sample = pairs[:30]
    return sum(bool(occurrences(body, value)) for value, body in sample) > 0.7 * len(sample)


def _names_a_text(path: Path) -> bool:
    return names.ONE_OF_A_PAIR.fullmatch(names.simple(path[-1])) is not None


def is_text(path: Path, values: list[str]) -> bool:
    if 2 * sum(bool(_SENTENCE.search(value)) or is_base64(value) for value in values) > len(values):
        return True
    # Dates and amounts hold spaces too.
    words = mean_word_count([" ".join(filter(_HAS_LETTERS.search, value.split())) for value in values])
    return not is_categorical(values) and words >= (1.5 if _names_a_text(path) else 3)
