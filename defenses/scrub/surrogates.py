"""What stands in for an identifier. It shows the type, and nothing of the value's length or shape."""

import functools
import hmac
import re
from collections.abc import Callable
from datetime import date
from typing import Any

from fedsim import Language

_DAYS = date(1940, 1, 1).toordinal(), date(2025, 12, 31).toordinal()


def _day(faker: Any, is_english: bool) -> str:
    # Faker's own dates count back from today.
    day = date.fromordinal(faker.random_int(*_DAYS))
    return f"{day:%B} {day.day}, {day.year}" if is_english else f"{day.year}年{day.month}月{day.day}日"


# The first whose expression matches a word of the type's name makes the value.
_MAKERS: dict[str, Callable[[Any, bool], str]] = {
    "e?mail": lambda faker, _: faker.safe_email(),
    "(tele)?phone|fax|tel": lambda faker, en: faker.numerify("%##-555-01##" if en else "142########"),
    "date|dob|birthday": _day,
    "id|identifier|number|ssn|mrn|card|account|licen[cs]e|passport": (
        lambda faker, _: faker.numerify("%########")
    ),
    "org|organi[sz]ation|company|employer|hospital": lambda faker, _: faker.company(),
    "loc|location|gpe|place|city|street|address": lambda faker, _: faker.city(),
    "name|per|person|patient|doctor": lambda faker, _: faker.name(),
}


def placeholder(kind: str) -> str:
    return f"[{' '.join(_words(kind)) or kind}]"


def surrogate(value: str, kind: str, language: Language, key: bytes) -> str | None:
    """The same for the same value and key, and never holding the value. None for an unknown type."""
    makers = (
        make for names, make in _MAKERS.items() for word in _words(kind) if re.fullmatch(f"({names})s?", word)
    )
    if not (make := next(makers, None)):
        return None
    faker, folded = _faker(language), "".join(value.casefold().split())
    faker.seed_instance(hmac.digest(key, folded.encode(), "sha256"))
    # A value such as "@" is in every draw, and then gets a placeholder.
    draws = (make(faker, language == "en") for _ in range(10))
    return next((each for each in draws if folded not in "".join(each.casefold().split())), None)


def _words(kind: str) -> list[str]:
    """Of a name such as PHONE_NUMBER or idCardNumbers."""
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", kind).lower())


@functools.cache
def _faker(language: Language) -> Any:
    from faker import Faker

    return Faker("en_US" if language == "en" else "zh_CN")
