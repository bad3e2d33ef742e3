"""What was understood of a source, as plain data for `fedsim data inspect`."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from pydantic import Field

from fedsim.base.errors import InputError
from fedsim.config.schema import DEFAULT_MODELS, LongText
from fedsim.data.corpus import Corpus, read_for
from fedsim.data.encoding import measure_coverage
from fedsim.data.people import places_by_person
from fedsim.data.records import Language, Record
from fedsim.data.source import DataSource
from fedsim.data.tasks import TaskName, find_task
from fedsim.data.turns import set_writing
from fedsim.data.values import HANZI, word_count
from fedsim.data.windows import as_windows, check_lengths

_EXAMPLES = 3
# Tokenizing takes several times as long as reading, and a sample tells as much.
_TOKENIZED_RECORDS = 5000


class Request(DataSource):
    """A source, and those settings of a run that decide how much of it the model sees."""

    model: str | None = None
    task: TaskName | None = None
    language: Language | None = None
    max_length: int = Field(256, ge=3)
    long_text: LongText | None = None

    def remarks_on_run_options(self) -> list[str]:
        if self.sensitive.canaries or self.partition:
            return ["`sensitive.canaries` and `partition` take effect in a run only."]
        return []


def inspect_source(request: Request) -> dict[str, Any]:
    task = find_task(request.task or "ner")
    corpus = read_for(task, request, request.language or "en")
    # Imported only now, so that a bad file is refused without the wait for transformers.
    from fedsim.models.hub import load_tokenizer

    language = request.language or _guess_language(corpus.records)
    model = request.model or DEFAULT_MODELS[language]
    summary = {"path": request.path, **_summarize(corpus), "language": language, "model": model}
    summary |= {"max_length": request.max_length, "coverage": None}
    summary["remarks"] += request.remarks_on_run_options()
    try:
        tokenizer = load_tokenizer(model)
        if task.is_causal and request.model:
            set_writing(tokenizer, answers_only=False, chat_template=None)
    except InputError as error:
        # Looking at a file should work offline, unless a model was asked for.
        if request.model:
            raise
        summary["warnings"].append(f"Truncation and [UNK] were not measured. {error}")
    else:
        sample = _spread(corpus.records, _TOKENIZED_RECORDS)
        measured = sample
        if request.long_text == "windows":
            measured = as_windows(sample, tokenizer, request.max_length)
            summary["windows"] = len(measured)
        coverage = replace(measure_coverage(measured, tokenizer, request.max_length), records=len(sample))
        summary["coverage"] = asdict(coverage)
        try:
            if coverage.truncated_tokens:
                check_lengths(request.path, sample, tokenizer, request.max_length, request.long_text)
        except InputError as refusal:
            summary["warnings"].append(str(refusal))
    return summary


def _summarize(corpus: Corpus) -> dict[str, Any]:
    records = corpus.records
    lengths = [len(record.text) for record in records]
    entity_types = Counter(entity.type for record in records for entity in record.entities)
    sensitive_types = Counter(span.type for record in records for span in record.sensitive)
    marked = [record for record in records if record.entities or record.sensitive]
    people = places_by_person(record.person for record in records)
    return {
        "format": corpus.format,
        "encoding": corpus.encoding,
        "fields": corpus.fields,
        "records": len(records),
        "people": len(people),
        "people_by": corpus.people_by,
        "most_records_of_a_person": max(map(len, people)),
        "entities": entity_types.total(),
        "sensitive": sensitive_types.total(),
        "labels": _by_frequency(Counter(record.label for record in records if record.label is not None)),
        "entity_types": _by_frequency(entity_types),
        "sensitive_types": _by_frequency(sensitive_types),
        "characters": {"min": min(lengths), "median": statistics.median_low(lengths), "max": max(lengths)},
        "examples": [record.to_json() for record in (marked or records)[:_EXAMPLES]],
        "remarks": list(corpus.notes.remarks),
        "warnings": corpus.notes.warnings,
    }


def _guess_language(records: Sequence[Record]) -> Language:
    texts = [record.text[:1000] for record in _spread(records, 200)]
    chinese_words = sum(len(HANZI.findall(text)) for text in texts) / 2
    return "zh" if 2 * chinese_words > sum(map(word_count, texts)) else "en"


def _spread(records: Sequence[Record], most: int) -> Sequence[Record]:
    if len(records) <= most:
        return records
    return [records[index * len(records) // most] for index in range(most)]


def _by_frequency(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
