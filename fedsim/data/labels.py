"""A record's labels, from the ways in which tools write it."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from fedsim.data.formats.rows import Row
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.values import Value, as_name, is_blank, unpacked

# Between the labels of one cell, the likeliest first.
SEPARATORS = "|;,#"
# `datasets` and scikit-learn write -1 for a record without a label, and PyTorch -100.
NO_LABEL = ("-1", "-100")


def read_labels(value: Value, notes: Notes, multi_hot: bool = False) -> list[str]:
    value = _coded(unpacked(value))
    if isinstance(value, dict):  # spaCy's `cats`
        if not all(isinstance(score, int | float) for score in value.values()):
            raise BadRecord(f"{excerpt(value)} is not a label.")
        value = [name for name, score in value.items() if score >= 0.5]
    if not isinstance(value, list):
        name = as_name(value)
        if isinstance(value, str) and name is not None and name != value.strip():
            notes.remark("Labels were brought to one spelling, such as 1 for 1.0.")
        return [] if name is None else [name]
    if multi_hot:
        return [str(place) for place, item in enumerate(value) if as_name(item) in ("1", "true")]
    return [name for item in value if (name := as_name(item))]


def _coded(value: Value) -> Value:
    """FHIR's CodeableConcept is known by its code, since the same one is displayed in many ways."""
    match value:
        case {"coding": [{"code": name}, *_]} | {"coding": [{"display": name}, *_]} | {"text": str(name)}:
            return name
    return list(map(_coded, value)) if isinstance(value, list) else value


def is_multi_hot(values: Iterable[Value]) -> bool:
    """Whether a column holds a 0 or 1 for every label, in place of each record's own labels."""
    lengths = set()
    for value in (unpacked(each) for each in values if not is_blank(each)):
        if not isinstance(value, list) or not {*map(as_name, value)} <= {"0", "1", "true", "false"}:
            return False
        lengths.add(len(value))
    return len(lengths) == 1 and min(lengths) > 1


def label_studio_choices(row: Row) -> Iterator[Value]:
    annotations = row.get("annotations") or row.get("completions")
    for annotation in annotations if isinstance(annotations, list) else ():
        match annotation:
            case {"result": list() as results}:
                for result in results:
                    match result:
                        case {"value": {"choices": list() as choices} as value} if "start" not in value:
                            yield from choices


def ambiguous_label(labels: Collection[str], settled: Collection[str] = ()) -> str | None:
    """A message, if one of the labels could be a class or could mean that there is none."""
    # The classes -1 and 1, or a scale from -2, leave no doubt.
    is_class = set(labels) == {"-1", "1"} or "-2" in labels
    for label in NO_LABEL:
        if label in labels and label not in settled and not is_class:
            return (
                f"The label {label} could be a class, as in sentiment, or mark unlabelled records. Set "
                f"`label_map: {{{label}: {label}}}` to train on it, or `label_map: {{{label}: null}}` to "
                "leave those records out."
            )
    return None


def look_alikes(labels: Iterable[str]) -> list[list[str]]:
    """Groups that differ only in case, width or a final stop. They stay apart, perhaps by mistake."""
    groups = defaultdict(list)
    for label in sorted(set(labels)):
        groups[unicodedata.normalize("NFKC", label).casefold().rstrip(".,;:。 ")].append(label)
    return [group for group in groups.values() if len(group) > 1]
