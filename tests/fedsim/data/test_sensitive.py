import pytest

ALL_PATTERNS = {"patterns": ["email", "phone", "id", "date"]}


def marked(corpus):
    return [
        (record.text[start:end], kind) for record in corpus.records for start, end, kind in record.sensitive
    ]


@pytest.mark.parametrize("template", ["It is {} for now.", "记录为{}。"])
@pytest.mark.parametrize(
    ("kind", "secret"),
    [
        ("EMAIL", "a.b+c@mail.example.org"),
        *(("PHONE", each) for each in ("(415) 555-0132", "+44 20 7946 0958", "13800138000", "010-12345678")),
        *(("ID", each) for each in ("123-45-6789", "11010119900101123X", "MRN-448812")),
        *(("DATE", each) for each in ("2023-04-12", "12/04/2023", "April 12, 2023", "3rd of May 2021")),
        *(("DATE", each) for each in ("2018年4月25日", "二〇一八年四月")),
    ],
)
def test_ready_patterns(read, template, kind, secret):
    assert marked(read([{"text": template.format(secret)}], sensitive=ALL_PATTERNS)) == [(secret, kind)]


def test_ordinary_numbers_are_left_alone_and_that_is_said(read):
    corpus = read(
        [{"text": "You may take 2.5 mg at 120/80, from 2019-2020, for 1,200."}], sensitive=ALL_PATTERNS
    )
    assert marked(corpus) == []
    assert len(corpus.notes.warnings) == 4


def test_columns_mark_every_whole_occurrence(read):
    content = "Name,note\nAnn,Ann and ANN met Annabel today.\nBob,Nobody came by today.\n"
    corpus = read(content, sensitive={"columns": ["name"]})
    assert marked(corpus) == [("Ann", "name"), ("ANN", "name")]
    assert corpus.records[0].label is None
    assert "line 3: the value of 'name' is not in the text" in corpus.notes.warnings[0]


@pytest.mark.parametrize("gap", ["  ", "\n", "\r\n", "\t", "\xa0", "\u202f", " \u3000", "\u200b ", ""])
def test_columns_match_whatever_the_white_space(read, gap):
    records = [
        {"text": f"Mira Holt, or Mira{gap}Holt, met Mira Holten.", "name": "Mira Holt"},
        {"text": "Mira Holt left.", "name": f" Mira{gap}Holt"},
        {"text": f"患者张{gap}伟来了", "name": "张伟"},
    ]
    found = [text for text, _ in marked(read(records, sensitive={"columns": "name"}))]
    assert found == ["Mira Holt", f"Mira{gap}Holt", "Mira Holt", f"张{gap}伟"]


def test_a_vowel_sign_does_not_end_a_word(read):
    corpus = read([{"text": "रामा और राम", "name": "राम"}], sensitive={"columns": "name"})
    assert corpus.records[0].sensitive == ((8, 11, "name"),)


def test_own_patterns_do_not_repeat_an_entity(read):
    records = [{"text": "Cases K-12 and K-34", "label": [[6, 10, "CASE"]]}]
    assert marked(read(records, sensitive={"regex": {"NUMBER": r"K-\d+"}})) == [("K-34", "NUMBER")]
