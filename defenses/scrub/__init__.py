"""Removing identifiers from the records before training. See docs/removing-names.md."""

import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import torch
from pydantic import Field, PrivateAttr, field_validator

from defenses.scrub.detectors import MARKED, Detector, load_detector
from defenses.scrub.surrogates import placeholder, surrogate
from fedsim import AgreedModel, Defense, Entity, Language, Record, secure_rng_from

_KEY_BYTES = 32


class Scrub(Defense):
    """Masks identifiers in the text, or replaces them with consistent made-up values."""

    # `marked`, `presidio`, or a token-classification model's folder or hub name. Several find their union.
    detector: str | tuple[str, ...] = Field(MARKED, min_length=1)
    method: Literal["mask", "surrogate"] = "mask"
    # Types that stay, as the detector names them.
    keep: tuple[str, ...] = ()
    # Presidio's, as an installed package. None: the large one of the run's language.
    spacy_model: str | None = None
    keeps_guarantee = True
    _language: Language = PrivateAttr("en")
    _key: bytes = PrivateAttr(default_factory=lambda: secrets.token_bytes(_KEY_BYTES))

    @field_validator("detector")
    @classmethod
    def _with_whole_paths(cls, given: str | tuple[str, ...]) -> str | tuple[str, ...]:
        """Clients may run in another working folder."""

        def whole(name: str) -> str:
            return str(Path(name).resolve()) if Path(name, "config.json").is_file() else name

        return whole(given) if isinstance(given, str) else tuple(map(whole, given))

    @property
    def _names(self) -> tuple[str, ...]:
        return (self.detector,) if isinstance(self.detector, str) else self.detector

    def _detectors(self) -> list[Detector]:
        return [load_detector(name, self._language, self.spacy_model) for name in self._names]

    def prepare_rewrite(self, model: AgreedModel, generator: torch.Generator) -> None:
        self._language, self._key = model.language, secure_rng_from(generator).bytes(_KEY_BYTES)
        self._detectors()

    def detect(self, record: Record) -> Iterable[Entity]:
        """The spans to remove. They may overlap. A subclass can have a detector of its own here."""
        return [span for detector in self._detectors() for span in detector(record)]

    def rewrite(self, record: Record, generator: torch.Generator) -> Record:
        kept = {kind.casefold() for kind in self.keep}
        spans = _merged(span for span in self.detect(record) if span.type.casefold() not in kept)
        return record.replacing(
            (start, end, self._stand_in(record.text[start:end], kind)) for start, end, kind in spans
        )

    def _stand_in(self, value: str, kind: str) -> str:
        made_up = surrogate(value, kind, self._language, self._key) if self.method == "surrogate" else None
        return made_up or placeholder(kind)

    def imitate_rewrite(self, record: Record, generator: torch.Generator) -> Record:
        # The attacker has the detector. Its key is its own, and so are its made-up values.
        return self.rewrite(record, generator)

    def read_back(self, text: str) -> str:
        # Nothing in a stand-in leads back to its value.
        return text

    def needs_marks(self) -> bool:
        return MARKED in self._names and type(self).detect is Scrub.detect


def _merged(spans: Iterable[Entity]) -> list[Entity]:
    """Spans that overlap become one, of the type of the first and longest."""
    merged: list[Entity] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end, span.type)):
        if merged and span.start < merged[-1].end:
            merged[-1] = merged[-1]._replace(end=max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged
