"""The facts and layout of a synthetic clinic note. The wording is in medical.yaml."""

from collections.abc import Mapping

from fedsim.data.synthetic.grammar import Writer

MENTIONS = {"height": 309, "weight": 309, "disease": 326, "gynecologic_history": 93, "medical_history": 39}

# Symptoms, disease and treatment come from one of these, so that they fit each other.
_SYSTEMS = ("chest", "stomach", "heart", "joints", "head", "skin", "urinary", "throat")


def plan(writer: Writer, mentions: Mapping[str, int]) -> list[str]:
    rng = writer.rng
    writer.topics.append(rng.choice(_SYSTEMS))
    # With those who have a gynecologic history, this makes about half of the patients women.
    female = mentions["gynecologic_history"] > 0 or rng.random() < 0.3
    writer.topics.append("female" if female else "male")
    writer.topics.append("two" if mentions["disease"] > 1 else "one")

    height = round(rng.triangular(147, 177) if female else rng.triangular(158, 192))
    weight = round(rng.triangular(17, 33, 22) * (height / 100) ** 2)
    writer.state("height", f"{height} cm", f"{height}厘米")
    writer.state("weight", f"{weight} kg", f"{weight}公斤")

    histories = {"gynecologic_note": "gynecologic_history", "history_note": "medical_history"}
    findings = ["complaint", "build", *(note for note, kind in histories.items() if mentions[kind])]
    if len(findings) == 2 and rng.random() < 0.5:
        findings.append("remark")
    if rng.random() < 0.3:
        return [*writer.shuffled([*findings, "diagnosis"]), "advice"]
    return [*writer.shuffled(findings), "diagnosis", "advice"]
