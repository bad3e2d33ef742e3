"""A grammar that writes English and Chinese in step, and knows where it put each entity.

A rule is a list of options. An option reads `English | Chinese`, or has one side that serves for both.
`<name>` in an option stands for a draw from another rule, which both sides share. A rule `name.topic`
takes the place of `name` in a record that has that topic. A rule named for an entity type marks a span.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from importlib.resources import files
from random import Random
from typing import NamedTuple

import yaml

from fedsim.data.records import Entity, Language

# Every sixth option of a rule never reaches the training split.
HOLD_OUT_EVERY = 6
# How often dev and test take such an option, where the rule has one.
HELD_OUT_RATE = 0.25

_SLOT = re.compile(r"<([\w.]+)>")


class Option(NamedTuple):
    en: str
    zh: str


class Rule(NamedTuple):
    common: list[Option]
    held_out: list[Option]


class Phrase(NamedTuple):
    text: str
    entities: tuple[Entity, ...] = ()


Versions = dict[Language, Phrase]


@cache
def load_rules(domain: str) -> Mapping[str, Rule]:
    """The domain's rules, with those that all domains share. A rule is a YAML list, or one option a line."""
    rules = {}
    for stem in ("shared", domain):
        source = (files(__package__) / f"{stem}.yaml").read_text(encoding="utf-8")
        for name, body in yaml.load(source, yaml.BaseLoader).items():
            rule = rules[name] = Rule([], [])
            for number, line in enumerate(body.splitlines() if isinstance(body, str) else body, start=1):
                en, _, zh = line.partition("|")
                pool = rule.common if number % HOLD_OUT_EVERY else rule.held_out
                pool.append(Option(en.strip(), (zh or en).strip()))
    return rules


class Writer:
    """Writes one record in both languages."""

    def __init__(
        self, rules: Mapping[str, Rule], entity_types: Collection[str], rng: Random, *, held_out: bool
    ) -> None:
        self.rng = rng
        self.topics: list[str] = []
        self._rules = rules
        self._entity_types = entity_types
        self._held_out = held_out
        self._facts: dict[str, Option] = {}
        self._used: set[Option] = set()

    def state(self, name: str, en: object, zh: object = None) -> None:
        """Fixes what `<name>` says throughout this record. The text may hold slots itself."""
        self._facts[name] = Option(str(en), str(en if zh is None else zh))

    def settle(self, name: str) -> str:
        """Draws `<name>` once for the whole record, and returns its English."""
        versions = self._expand(name)
        self.state(name, versions["en"].text, versions["zh"].text)
        return versions["en"].text

    def shuffled(self, names: Iterable[str]) -> list[str]:
        order = list(names)
        self.rng.shuffle(order)
        return order

    def write(self, sentences: Iterable[str]) -> Versions:
        """The record whose sentences are drawn from the rules named."""
        english: list[Phrase] = []
        chinese: list[Phrase] = []
        for name in sentences:
            versions = self._expand(name)
            text, entities = versions["en"]
            english += [Phrase(" "), Phrase(f"{text[0].upper()}{text[1:]}.", entities)]
            chinese += [versions["zh"], Phrase("。")]
        return {"en": _join(english[1:]), "zh": _join(chinese)}

    def _expand(self, name: str) -> Versions:
        option = self._facts.get(name) or self._draw(name)
        drawn: dict[tuple[str, int], Versions] = {}
        versions: Versions = {
            "en": self._fill(option.en, "en", drawn),
            "zh": self._fill(option.zh, "zh", drawn),
        }
        kind = name.partition(".")[0]
        if kind in self._entity_types:
            return {key: Phrase(text, (Entity(0, len(text), kind),)) for key, (text, _) in versions.items()}
        return versions

    def _fill(self, template: str, language: Language, drawn: dict[tuple[str, int], Versions]) -> Phrase:
        """Fills the slots. The nth use of a rule on one side shares its draw with the nth on the other."""
        if "<" not in template:
            return Phrase(template)
        uses: Counter[str] = Counter()
        start, *rest = _SLOT.split(template)
        parts = [Phrase(start)]
        for name, literal in zip(rest[::2], rest[1::2], strict=True):
            key = (name, uses[name])
            uses[name] += 1
            if key not in drawn:
                drawn[key] = self._expand(name)
            parts += [drawn[key][language], Phrase(literal)]
        return _join(parts)

    def _draw(self, name: str) -> Option:
        variants = (f"{name}.{topic}" for topic in self.topics)
        rule = self._rules[next((variant for variant in variants if variant in self._rules), name)]
        unseen = self._held_out and rule.held_out and self.rng.random() < HELD_OUT_RATE
        # A record does not repeat itself while the rule has something else to say.
        fresh = [option for option in rule.held_out if option not in self._used] if unseen else []
        fresh = fresh or [option for option in rule.common if option not in self._used]
        option = self.rng.choice(fresh or rule.common)
        self._used.add(option)
        return option


def _join(parts: Iterable[Phrase]) -> Phrase:
    text = ""
    entities: list[Entity] = []
    for part in parts:
        for start, end, kind in part.entities:
            entities.append(Entity(len(text) + start, len(text) + end, kind))
        text += part.text
    return Phrase(text, tuple(entities))
