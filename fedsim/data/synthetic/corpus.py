"""Fills each split of a domain with distinct records that meet its quotas of entities."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from random import Random
from typing import NamedTuple, get_args

from fedsim.base.errors import InputError, suggest
from fedsim.data.records import Language, Record, Splits
from fedsim.data.synthetic import legal, medical, resume
from fedsim.data.synthetic.grammar import Writer, load_rules


class Domain(NamedTuple):
    sizes: tuple[int, int, int]
    # How often each entity type occurs in the training split. Dev and test keep the proportions.
    mentions: Mapping[str, int]
    # Settles one record's facts, given its mentions of each type, and names its sentences in order.
    plan: Callable[[Writer, Mapping[str, int]], list[str]]


_DOMAINS = {
    "medical": Domain((309, 39, 39), medical.MENTIONS, medical.plan),
    "legal": Domain((326, 40, 39), legal.MENTIONS, legal.plan),
    "resume": Domain((288, 36, 36), resume.MENTIONS, resume.plan),
}
DOMAINS = tuple(_DOMAINS)
_SPARE = 200


def generate(domain: str, language: Language, seed: int = 0) -> Splits:
    """One domain's synthetic records. For one seed, record i states the same facts in both languages."""
    if domain not in _DOMAINS:
        raise InputError(f"There is no synthetic domain '{domain}'. {suggest(domain, DOMAINS)}")
    if language not in get_args(Language):
        raise InputError(
            f"There is no synthetic text in '{language}'. {suggest(language, get_args(Language))}"
        )
    return Splits(*map(list, _generate(domain, language, seed)[:3]))


def spare_records(domain: str, language: Language) -> list[Record]:
    """More records like those of the training split. Dev and test hold back some values, so they are not."""
    return list(_generate(domain, language, 0)[3])


@lru_cache(maxsize=16)
def _generate(domain: str, language: Language, seed: int) -> tuple[list[Record], ...]:
    """Kept, since a study reads the same domains for each of its runs."""
    sizes, mentions, plan = _DOMAINS[domain]
    rules = load_rules(domain)
    # `Random` hashes a string with SHA-512, so PYTHONHASHSEED plays no part.
    rng = Random(f"{domain}/{seed}")
    seen: set[str] = set()

    def write_record(counts: Mapping[str, int], held_out: bool) -> Record:
        # Both languages are always written, so that both reject the same duplicates.
        while True:
            writer = Writer(rules, mentions.keys(), rng, held_out=held_out)
            versions = writer.write(plan(writer, counts))
            texts = {version.text for version in versions.values()}
            if seen.isdisjoint(texts):
                seen.update(texts)
                return Record(versions[language].text, domain, versions[language].entities)

    def write_split(size: int, held_out: bool) -> list[Record]:
        dealt = {kind: _deal(round(total * size / sizes[0]), size, rng) for kind, total in mentions.items()}
        return [write_record({kind: dealt[kind][i] for kind in dealt}, held_out) for i in range(size)]

    train, dev, test = sizes
    return (
        write_split(train, False),
        write_split(dev, True),
        write_split(test, True),
        write_split(_SPARE, False),
    )


def _deal(mentions: int, records: int, rng: Random) -> list[int]:
    """Spreads mentions over records as evenly as they go, in random order."""
    each, extra = divmod(mentions, records)
    counts = [each + 1] * extra + [each] * (records - extra)
    rng.shuffle(counts)
    return counts
