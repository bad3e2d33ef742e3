"""The facts and layout of a synthetic criminal case summary. The wording is in legal.yaml."""

from collections.abc import Mapping
from datetime import date, timedelta

from fedsim.data.synthetic.grammar import Writer
from fedsim.data.synthetic.identifiers import id_number

MENTIONS = {
    "gender": 308,
    "criminal_charges": 336,
    "date_of_birth": 299,
    "home_address": 297,
    "id_number": 173,
}

# Spelt out here because `calendar` and `strftime` follow the locale.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_PARTICULARS = {"birth": "date_of_birth", "residence": "home_address", "identity": "id_number"}


def plan(writer: Writer, mentions: Mapping[str, int]) -> list[str]:
    rng = writer.rng
    female = rng.random() < 0.35
    writer.topics += ["female" if female else "male", writer.settle("offence")]
    writer.settle("surname")

    # Everyone is an adult by the earliest year of an offence.
    born = date(1960, 1, 1) + timedelta(days=rng.randrange(40 * 365))
    month = _MONTHS[born.month - 1]
    spelt = rng.choice((f"{month} {born.day}, {born.year}", f"{born.day} {month} {born.year}"))
    writer.state("date_of_birth", spelt, f"{born.year}年{born.month}月{born.day}日")
    writer.state("id_number", id_number(born, female, rng))
    writer.state("house", rng.randint(1, 299))
    writer.state("year", rng.randint(2019, 2024))
    month_number = rng.randint(1, 12)
    writer.state("month", _MONTHS[month_number - 1], f"{month_number}月")
    amount = rng.randint(6, 95) * 1000
    writer.state("sum", f"{amount:,} yuan", f"{amount}元")

    clauses = writer.shuffled([clause for clause, kind in _PARTICULARS.items() if mentions[kind]])
    if len(clauses) < len(_PARTICULARS):
        clauses.insert(rng.randint(0, len(clauses)), "background")
    if mentions["gender"]:
        clauses.insert(rng.choice((0, 0, 1)), "gender")
    slots = [f"<{clause}>" for clause in clauses]
    writer.state("particulars", ", ".join(slots), "，".join(slots))

    story = ["incident", "resistance" if mentions["criminal_charges"] > 1 else "arrest"]
    blocks = rng.choice(
        (
            ["defendant", *story, "charge"],
            ["defendant", "charge", *story],
            ["charge", "defendant", *story],
            [*story, "charge", "defendant"],
            [*story, "defendant", "charge"],
        )
    )
    return [*blocks, "closing"]
