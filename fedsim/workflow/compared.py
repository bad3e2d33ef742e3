"""The two files of `fedsim audit-model`: records that were trained on, and others like them."""

from collections.abc import Sequence
from typing import NamedTuple

from fedsim.attack.candidate_files import label_names
from fedsim.base.errors import InputError
from fedsim.data.clients import drop_classes
from fedsim.data.corpus import Corpus
from fedsim.data.encoding import encode
from fedsim.data.notes import listed
from fedsim.data.people import PrivacyUnit, privacy_unit
from fedsim.data.records import Record, with_ids
from fedsim.data.relabel import match_labels, relabel
from fedsim.data.windows import as_windows, check_lengths
from fedsim.defense.agreed import AgreedModel
from fedsim.models import Tokenizer
from fedsim.store.truth import TrueRecord


class Compared(NamedTuple):
    trained: list[TrueRecord]
    unused: list[TrueRecord]
    warnings: list[str]
    unit: PrivacyUnit


def compare(
    files: tuple[Corpus, Corpus], plan: AgreedModel, tokenizer: Tokenizer, max_length: int
) -> Compared:
    """Someone with records in both files counts as trained on."""
    for corpus in files if plan.objective.learns_from == "label" else ():
        drop_classes(corpus, {label for label, target in plan.label_map.items() if target is None})
    warnings = [warning for each in files for warning in each.notes.warnings]
    records, count = _numbered(files), len(files[0].records)
    if len({len(each.records[0].parts) for each in files}) > 1:
        raise InputError("Only one of the two files holds pairs of texts. Name the same `text` for both.")
    if plan.long_text == "windows":
        windows = [as_windows(side, tokenizer, max_length) for side in (records[:count], records[count:])]
        records, count = [*windows[0], *windows[1]], len(windows[0])
    warnings += check_lengths("The records", records, tokenizer, max_length, plan.long_text)
    labelled = _with_the_models_labels(records, count, plan, warnings)
    task = plan.task if labelled or plan.objective.is_self_supervised else "mlm"
    encoded = encode(labelled or records, tokenizer, task=task, labels=plan.labels, max_length=max_length)
    truth = [TrueRecord.of(*pair, place) for place, pair in enumerate(zip(records, encoded, strict=True))]
    trained, unused = truth[:count], truth[count:]
    people, texts = {each.person for each in trained}, {tuple(each.ids) for each in trained}
    repeated = sum(each.person in people or tuple(each.ids) in texts for each in unused)
    both = f"a text or a person that is in {files[0].notes.name} too"
    if repeated == len(unused):
        raise files[1].notes.error(f"each of its records has {both}, so none is left to compare with.")
    if repeated:
        warnings.append(
            f"{files[1].notes.name}: {repeated:,} records have {both}, and do not count as unused."
        )
    return Compared(trained, unused, warnings, privacy_unit(records[:count]))


def _numbered(files: tuple[Corpus, Corpus]) -> list[Record]:
    records = [record for each in files for record in each.records]
    if all(each.persons for each in files):
        return with_ids(records, persons=[person for each in files for person in each.persons])
    if any(each.persons for each in files):
        raise InputError("Only one of the two files has a `person`. Name it for both.")
    if all(each.people_by == "text" for each in files):
        return with_ids(records)
    documents = [(side, record.person) for side, each in enumerate(files) for record in each.records]
    return with_ids(records, documents=documents)


def _with_the_models_labels(
    records: Sequence[Record], count: int, plan: AgreedModel, warnings: list[str]
) -> list[Record] | None:
    """None where they have to be inferred. Labels on one side alone would mark it."""
    task, names = plan.objective, plan.label_map
    given = [label_names(record, task) for record in records]
    enough = all if task.learns_from == "label" else any
    if not (enough(given[:count]) and enough(given[count:])):
        if any(given):
            warnings.append("Some records lack labels, so the labels of all are inferred from the model.")
        return None
    found = sorted({name for each in given for name in each})
    try:
        matched = match_labels(found, plan.labels, task, names)
    except InputError:
        if names:
            raise
        warnings.append(
            f"The files' labels ({listed(found)}) are not the model's ({listed(list(plan.labels))}), so each"
            " record's is inferred from the model. For a stronger test, match them with `labels` or"
            " `label_map`."
        )
        return None
    return [relabel(record, task, matched) for record in records]
