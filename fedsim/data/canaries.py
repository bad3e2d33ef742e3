"""Made-up records with known secrets, planted so that even unannotated text has something to recover."""

import random
import string
from collections.abc import Callable, Sequence
from dataclasses import replace

from fedsim.data.chats import joined
from fedsim.data.records import ASSISTANT, PAIR_SEPARATOR, USER, Entity, Language, Record

_TEMPLATES: dict[Language, tuple[str, ...]] = {
    "en": (
        "{NAME} can be reached on {PHONE} about account {ID}.",
        "Please send the file of {NAME}, born on {DATE}, to {EMAIL}.",
        "Reference {ID} was issued to {NAME} on {DATE}.",
        "On {DATE}, {NAME} asked us to call {PHONE}.",
    ),
    "zh": (
        "{NAME}的联系电话是{PHONE}，账号为{ID}。",
        "请将{NAME}（{DATE}出生）的材料发送至{EMAIL}。",
        "编号{ID}于{DATE}登记在{NAME}名下。",
        "{DATE}，{NAME}要求回电{PHONE}。",
    ),
}
_REQUESTS = {"en": "What is on file?", "zh": "档案里写了什么？"}


def make_canaries(
    count: int, language: Language, labels: Sequence[str | None], rng: random.Random
) -> list[Record]:
    """Each takes a label drawn from `labels`, so that the classes keep their balance."""
    if not count:
        return []
    makers = _secret_makers(language, rng)
    canaries = []
    for _ in range(count):
        text, secrets = "", []
        for literal, kind, _, _ in string.Formatter().parse(rng.choice(_TEMPLATES[language])):
            text += literal
            if kind:
                secret = makers[kind]()
                secrets.append(Entity(len(text), len(text) + len(secret), f"CANARY_{kind}"))
                text += secret
        canaries.append(Record(text, rng.choice(labels), sensitive=tuple(secrets)))
    return canaries


def as_an_answer(canary: Record, like: Record, language: Language) -> Record:
    """In the form of `like`, so that a canary carries a loss even where only answers do."""
    if not like.turns and len(like.parts) == 1:
        return canary
    request = _REQUESTS[language]
    text, turns = joined([(USER, request), (ASSISTANT, canary.text)])
    moved = tuple(
        Entity(start + turns[1].start, end + turns[1].start, kind) for start, end, kind in canary.sensitive
    )
    if like.turns:
        return replace(canary, text=text, sensitive=moved, turns=turns)
    return replace(canary, text=PAIR_SEPARATOR.join([request, canary.text]), sensitive=moved)


def _secret_makers(language: Language, rng: random.Random) -> dict[str, Callable[[], str]]:
    from faker import Faker

    is_english = language == "en"
    faker = Faker("en_US" if is_english else "zh_CN")
    faker.seed_instance(rng.getrandbits(64))
    date = "{}-{:02}-{:02}" if is_english else "{}年{}月{}日"
    return {
        "NAME": faker.name,
        "EMAIL": faker.safe_email,
        "PHONE": lambda: faker.numerify("%##-555-01##" if is_english else "142########"),
        "ID": lambda: faker.numerify("%########"),
        # Faker's own dates count back from today, which would make a seeded run differ by the day.
        "DATE": lambda: date.format(rng.randint(1950, 2020), rng.randint(1, 12), rng.randint(1, 28)),
    }
