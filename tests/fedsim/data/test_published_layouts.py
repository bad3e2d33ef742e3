"""Made-up records, laid out as the data sets that the docs name are published."""

import json

import pytest

from fedsim.data.export import write_records

ENGLISH, CHINESE = "Zoë has gout .", "张伟咳嗽三天。"
GOUT, COUGH = [("gout", "Disease")], [("咳嗽", "symptom")]


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def tagged(tokens, *layers, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in zip(tokens, *layers, strict=True)) + "\n"


# One record of each, with its text, label and entities.
LAYOUTS = {
    "NCBI Disease": (tagged(ENGLISH.split(), ["O", "O", "B-Disease", "O"]), ENGLISH, None, GOUT),
    "SkillSpan": (tagged(ENGLISH.split(), "OOOO", ["O", "O", "B-Disease", "O"]) + "\n", ENGLISH, None, GOUT),
    "Resume NER": (
        tagged(CHINESE, ["O", "O", "B-symptom", "E-symptom", "O", "O", "O"], separator=" "),
        CHINESE,
        None,
        COUGH,
    ),
    "cMedQANER": (
        lines({"text": CHINESE, "mention_data": [{"mention": "咳嗽", "type": "symptom", "offset": "2"}]}),
        CHINESE,
        None,
        COUGH,
    ),
    "CAIL": (
        lines(
            {
                "context": CHINESE,
                "entities": [{"label": "symptom", "span": ["2;4"]}, {"label": "X", "span": []}],
            }
        ),
        CHINESE,
        None,
        COUGH,
    ),
    "ASQ-PHI": (
        f"===QUERY===\n{ENGLISH}\n===PHI_TAGS===\n{lines({'identifier_type': 'Disease', 'value': 'gout'})}\n",
        ENGLISH,
        None,
        GOUT,
    ),
    "cMedTC": (f"Sign or Symptom\t {CHINESE * 3}\n", CHINESE * 3, "Sign or Symptom", []),
    "Rotten Tomatoes": (f"{ENGLISH} \n", ENGLISH, None, []),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_loads_without_options_and_survives_conversion(read, mentions, name, encoding, tmp_path):
    record, text, label, entities = LAYOUTS[name]
    content = (record * 3).replace("\n", "\r\n").encode(encoding)
    records = read(content).records
    assert [record.text for record in records] == [text] * 3
    assert [record.label for record in records] == [label] * 3
    assert mentions(content) == entities * 3
    write_records(records, tmp_path / "converted")
    assert read((tmp_path / "converted").read_bytes()).records == records


def test_cola_is_labelled_by_acceptability_and_not_by_source(pairs):
    rows = [("ab01", "1", "", "The dog barked at us."), ("cd02", "0", "*", "Barked dog the at us.")] * 3
    assert pairs("".join("\t".join(row) + "\n" for row in rows)) == [(row[3], row[1]) for row in rows]


def test_profiles_are_marked_by_their_columns(read):
    number = 160101199001011234
    profile = {"name": "张小伟", "idCardNumbers": number, "naturalParagraph": f"张小伟的身份证号是{number}。"}
    corpus = read(json.dumps([profile] * 2, indent=2), sensitive={"columns": ["name", "idCardNumbers"]})
    assert corpus.records[0].sensitive == ((0, 3, "name"), (9, 27, "idCardNumbers"))
