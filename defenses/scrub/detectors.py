"""What finds the identifiers in a record. None of it sends text anywhere."""

import functools
import logging
from collections.abc import Callable, Sequence

from fedsim import Entity, InputError, Language, Record, load_token_classifier

MARKED, PRESIDIO = "marked", "presidio"
Detector = Callable[[Record], Sequence[Entity]]
_Finder = Callable[[str], list[Entity]]
# Every round and every attack asks about the same texts.
_TEXTS_REMEMBERED = 1 << 16


@functools.lru_cache(maxsize=4)
def load_detector(name: str, language: Language, spacy_model: str | None) -> Detector:
    if name == MARKED:
        return lambda record: record.marked
    find = _presidio(language, spacy_model or f"{language}_core_web_lg") if name == PRESIDIO else _model(name)
    remembering = functools.lru_cache(_TEXTS_REMEMBERED)(find)
    return lambda record: remembering(record.text) if record.text.strip() else []


def _model(name: str) -> _Finder:
    import transformers

    model, tokenizer = load_token_classifier(name)
    if "O" not in model.config.id2label.values():
        raise InputError(
            f"the detector '{name}' has no label O, so it would take every word for an identifier."
        )
    # RoBERTa has two positions that no token takes.
    tokenizer.model_max_length = min(tokenizer.model_max_length, model.config.max_position_embeddings - 2)
    # With a stride, a long text is read in windows that overlap.
    tag = transformers.pipeline(
        "token-classification",
        model=model,
        tokenizer=tokenizer,
        aggregation_strategy="first",
        stride=tokenizer.model_max_length // 4,
        device="cpu",
    )

    def find(text: str) -> list[Entity]:
        # Some tokenizers count the space before a word as part of it.
        return [
            Entity(each["end"] - len(found), each["end"], each["entity_group"])
            for each in tag(text)
            if (found := text[each["start"] : each["end"]].lstrip())
        ]

    return find


def _presidio(language: Language, spacy_model: str) -> _Finder:
    try:
        import spacy
        from presidio_analyzer import AnalyzerEngine
        from presidio_analyzer.nlp_engine import NerModelConfiguration, SpacyNlpEngine
        from presidio_analyzer.predefined_recognizers import EmailRecognizer
    except ImportError as error:
        raise InputError(
            "`detector: presidio` needs a package. Run: pip install 'fedsim[presidio]'"
        ) from error
    # Presidio would install a missing model. A folder is refused, since anyone's captures may name one.
    if spacy_model != f"blank:{language}" and not spacy.util.is_package(spacy_model):
        raise InputError(
            f"Presidio needs a spaCy model. Run `python -m spacy download {spacy_model}`, or set"
            f" `spacy_model: blank:{language}` to find patterns alone and no names."
        )
    pipeline = spacy.load(spacy_model, exclude=["parser"])
    settings = NerModelConfiguration()
    settings.labels_to_ignore = [
        label
        for label in pipeline.pipe_labels.get("ner", ())
        if label not in settings.model_to_presidio_entity_mapping
    ]
    engine = SpacyNlpEngine(ner_model_configuration=settings)
    engine.nlp = {language: pipeline}
    # It warns of each of its recognizers that is for another language.
    logging.getLogger("presidio-analyzer").setLevel(logging.ERROR)
    analyzer = AnalyzerEngine(nlp_engine=engine, supported_languages=[language])
    for recognizer in analyzer.registry.recognizers:
        if isinstance(recognizer, EmailRecognizer):
            # Its check of an address would fetch the list of public suffixes from the internet.
            recognizer.validate_result = lambda pattern_text: True
    return lambda text: [
        Entity(each.start, each.end, each.entity_type) for each in analyzer.analyze(text, language)
    ]
