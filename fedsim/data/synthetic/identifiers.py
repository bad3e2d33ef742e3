"""ID numbers, phone numbers and e-mail addresses that are well formed and belong to nobody."""

from datetime import date
from random import Random

# GB/T 2260 gives these codes to no province, so no ID number starts with one.
_UNASSIGNED_PROVINCES = (16, 17, 18, 19, 24, 25, 26, 27, 28, 29, 38, 39, 47, 48, 49, 55, 56, 57, 58, 59)
# Shaped like Chinese mobile prefixes, but outside every mobile range that libphonenumber 9.0 knows.
_UNASSIGNED_PREFIXES = (142, 143, 154, 160, 163, 164, 194)
# Reserved for examples by RFC 2606.
_MAIL_DOMAINS = ("example.com", "example.net", "example.org")


def id_number(born: date, female: bool, rng: Random) -> str:
    """A GB 11643-1999 number: region, date of birth, a serial that is odd for men, and a check digit."""
    while True:
        region = f"{rng.choice(_UNASSIGNED_PROVINCES)}{rng.randint(1, 12):02}{rng.randint(1, 28):02}"
        serial = 2 * rng.randint(1, 499) + (not female)
        body = f"{region}{born:%Y%m%d}{serial:03}"
        # ISO 7064 MOD 11-2.
        check = (1 - sum(int(digit) * 2 ** (17 - place) for place, digit in enumerate(body))) % 11
        # Ten is written X, and bert-base-chinese reads any number with a capital in it as [UNK].
        if check < 10:
            return f"{body}{check}"


def phone_number(rng: Random) -> str:
    return f"{rng.choice(_UNASSIGNED_PREFIXES)}{rng.randrange(10**8):08}"


def email_address(name: str, rng: Random) -> str:
    return f"{name.lower()}{rng.randint(1, 99)}@{rng.choice(_MAIL_DOMAINS)}"
