"""The facts and layout of a synthetic resume. The wording is in resume.yaml."""

from collections.abc import Mapping

from fedsim.data.synthetic.grammar import Writer
from fedsim.data.synthetic.identifiers import email_address, phone_number

MENTIONS = {
    "name": 288,
    "major": 263,
    "age": 195,
    "contact_information": 267,
    "alma_mater": 241,
    "education": 251,
    "interests_and_hobbies": 168,
}

# Major, job and achievements come from one of these, so that they fit each other.
_FIELDS = ("software", "finance", "engineering", "media", "science", "business")
_GRADUATION_AGE = {"associate": 21, "bachelor": 22, "master": 25, "doctor": 28}
_STUDIES = {"school": "alma_mater", "major": "major", "degree": "education"}
_OPTIONAL = {"age_note": "age", "hobby_note": "interests_and_hobbies"}


def plan(writer: Writer, mentions: Mapping[str, int]) -> list[str]:
    rng = writer.rng
    (level,) = rng.choices(list(_GRADUATION_AGE), weights=(2, 5, 3, 1))
    studies = "_".join(part for part, kind in _STUDIES.items() if mentions[kind])
    by_phone = rng.random() < 0.6
    writer.topics += [rng.choice(_FIELDS), level, studies, "phone" if by_phone else "email"]

    writer.settle("role")
    given_name = writer.settle("given_name")
    writer.state("contact_information", phone_number(rng) if by_phone else email_address(given_name, rng))
    years = rng.randint(2, 14)
    writer.state("years", years)
    writer.state("age", _GRADUATION_AGE[level] + years + rng.randint(0, 2))
    writer.state("percent", f"{rng.randint(8, 45)}%")

    personal = [note for note, kind in _OPTIONAL.items() if mentions[kind]]
    blocks = [["job", "achievement"], ["skills"], [rng.choice(("character", "goal"))]]
    blocks += [[note] for note in personal]
    if len(personal) < len(_OPTIONAL):
        blocks.append(["extra"])
    if studies:
        blocks.append(["studies"])
    rng.shuffle(blocks)
    if mentions["contact_information"]:
        blocks.insert(rng.choice((0, len(blocks), len(blocks))), ["contact"])
    return ["introduction", *(sentence for block in blocks for sentence in block)]
