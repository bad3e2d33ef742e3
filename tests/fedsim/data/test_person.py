import json
import random
from collections import defaultdict

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from fedsim.base.errors import InputError
from fedsim.cli.data import app
from fedsim.data.corpus import read_corpus
from fedsim.data.partition import split_records
from fedsim.data.people import count_people, places_by_person, privacy_unit
from fedsim.data.records import Record, with_ids
from fedsim.data.source import DataSource
from fedsim.data.synthetic import DOMAINS
from tests.fedsim.data.test_clients import load
from tests.fedsim.data.test_ids import OTHER, SENTENCE, START, spacy_document

TEXTS = ["Anna left the ward.", "Tom came in late.", "Anna is well again."]
NOTES = [
    {"mrn": f"X{n % 40}Q", "text": f"Note {n} is here", "label": "ab"[n % 3 > 0], "site": "NS"[n % 7 > 3]}
    for n in range(200)
]
THREE = [{"who": who, "text": text} for who, text in zip((7, 8, 7), TEXTS, strict=True)]
TOGETHER = [[0, 2], [1]]


def people(corpus):
    return places_by_person(record.person for record in corpus.records)


def table(*ids, column="who"):
    return f"{column};text\n" + "".join(f"{who};{text}\n" for who, text in zip(ids, TEXTS, strict=True))


@pytest.mark.parametrize(
    ("content", "column"),
    [
        (table(7, 8, 7), "who"),
        (table("S-1", "B-2", "S-1"), "Who"),
        (table(7, 8, 7).partition("\n")[2], 1),
        (THREE, "who"),
        (
            [{"data": {"text": row["text"], "patient": {"id": row["who"]}}} for row in THREE],
            "data.patient.id",
        ),
        ("".join(f"===WHO===\n{row['who']}\n===TEXT===\n{row['text']}\n" for row in THREE), "who"),
        ("S-1 Anna B-PER\nS-1 left O\n\nB-2 Tom B-PER\nB-2 came O\n\nS-1 Anna B-PER\n", 1),
        ("word,tag,who\nAnna,B-PER,7\nleft,O,7.0\nTom,B-PER,8\ncame,O,\nAnna,B-PER,7\n", "who"),
        ([{"who": row["who"], **spacy_document(row["text"])} for row in THREE], "who"),
    ],
    ids=["csv", "like tags", "no header", "jsonl", "nested", "blocks", "conll", "token table", "spaCy"],
)
def test_every_format_names_people(read, content, column):
    corpus = read(content, person=column)
    assert people(corpus) == TOGETHER
    assert [(each.text.split()[0], each.label) for each in corpus.records] == [
        (name, None) for name in ("Anna", "Tom", "Anna")
    ]


def test_workbooks_and_parquet_name_people(tmp_path):
    book = openpyxl.Workbook()
    for row in [("who", "text"), *zip((7, 8, "7"), TEXTS, strict=True)]:
        book.active.append(row)
    book.save(tmp_path / "a")
    parquet.write_table(pyarrow.table({"who": [7.0, 8.0, 7.0], "text": TEXTS}), tmp_path / "b")
    for name in "ab":
        assert people(read_corpus(DataSource(path=str(tmp_path / name), person="who"))) == TOGETHER


@pytest.mark.parametrize(
    ("ids", "warns"),
    [
        ((7, 70, 7.0), False),
        (("7", 0, " 7.0 "), False),
        (("007", "070", "007"), False),
        (("007", 70, 7), True),
        (("p1", "p2", "P1"), True),
        ((10**20, 10**20 + 1, str(10**20)), False),
        (("12e45", "Na", "12e45"), False),
    ],
)
def test_spellings_of_one_id(read, ids, warns):
    corpus = read([{"who": who, "text": text} for who, text in zip(ids, TEXTS, strict=True)], person="who")
    assert people(corpus) == TOGETHER
    assert len(corpus.notes.warnings) == warns


@pytest.mark.parametrize("bad", ["", " ", None, "NULL", "#N/A", "nan", [1, 2], {"id": 1}, "1.23E+17", 1e16])
def test_a_record_without_one_exact_id_is_a_bad_record(read, bad):
    rows = [THREE[0], {**THREE[1], "who": bad}, THREE[2]]
    with pytest.raises(InputError, match="line 2: its 'who' is"):
        read(rows, person="who")
    assert people(read(rows, person="who", skip_bad_records=True)) == [[0, 1]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (table(7, 8, 7), {"person": "mrn"}, "`person` names 'mrn', which the file lacks"),
        ("\n".join(TEXTS), {"person": "mrn"}, "which the file lacks"),
        (SENTENCE + OTHER, {"person": "mrn"}, "no column 'mrn'"),
        (table(7, 8, 7), {"person": 1, "label": "who"}, "`person` and `label` both"),
        (table(7, 8, 7), {"person": "text", "text": 2}, "`person` and `text` both"),
    ],
)
def test_a_wrong_column_is_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


@pytest.mark.parametrize("column", ["label", "text", "who"])
def test_the_person_is_never_taken_for_the_text_or_the_label(read, column):
    rows = [{column: f"Anna Maria van Berg {n % 2}", "body": f"Seen {n} times"} for n in range(30)]
    corpus = read(rows, person=column)
    assert (corpus.fields["text"], corpus.fields["label"], count_people(corpus.records)) == (["body"], [], 2)


@pytest.mark.parametrize(
    ("content", "hinted"),
    [
        *((table(7, 8, 7, column=name), True) for name in ("Patient ID", "MRN", "subject_id", "住院号")),
        ([{"patient": {"id": 1}, "text": TEXTS[0]}], True),
        ("word,tag,patient\nAnna,B-PER,7\nleft,O,7\n", True),
        (table(7, 8, 7, column="id"), False),
    ],
)
def test_an_unused_id_gets_a_hint(read, content, hinted):
    corpus = read(content)
    assert any("Set `person`" in warning for warning in corpus.notes.warnings) == hinted
    assert corpus.fields["label"] == []


def test_a_shared_sentence_joins_nobody_but_whole_copies_are_one(read):
    rows = [{"who": n // 2, "text": "No change." if n % 2 else f"Note {n}."} for n in range(6)]
    assert people(read(rows, person="who")) == [[0, 1], [2, 3], [4, 5]]
    documents = START + SENTENCE + OTHER + START + SENTENCE + START + SENTENCE + OTHER
    assert people(read(documents)) == [[0, 1, 3, 4], [2]]
    assert people(read([{"text": text} for text in ("No change.", "Other.", "no  change. ")])) == TOGETHER


def test_naming_people_makes_them_the_unit_even_with_a_record_each(read):
    assert privacy_unit(read(table(1, 2, 3), person="who").records) == "person"
    assert privacy_unit(read(table(1, 2, 3)).records) == "record"


@pytest.mark.parametrize(
    "partition", [None, 3, {"clients": 3, "alpha": 0.5}, {"by": "site"}, {"by": "label"}]
)
def test_nobody_stands_in_two_places(write, partition):
    federation = load(a={"path": write(NOTES), "person": "mrn", "partition": partition})
    places, seen = defaultdict(set), []
    for client in federation.clients:
        for part, records in client.splits._asdict().items():
            for record in records:
                places[NOTES[int(record.id) - 1]["mrn"]].add((client.name, part))
                seen.append(int(record.id))
    assert {len(each) for each in places.values()} == {1}
    assert sorted(seen) == list(range(1, 201))
    assert any("went whole" in each for each in federation.warnings) == ("by" in str(partition))
    if not partition:
        assert list(map(count_people, federation.clients[0].splits)) == [32, 4, 4]


def test_a_files_own_splits_are_divided_anew_by_person(write):
    path = write(json.dumps({"train": NOTES[:150], "test": NOTES[150:]}))
    assert list(map(count_people, load(a={"path": path, "person": "mrn"}).clients[0].splits)) == [32, 4, 4]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_the_built_in_splits_share_no_text(language):
    for client in load("ner", language, **{name: f"builtin:{name}" for name in DOMAINS}).clients:
        records = [record for part in (*client.splits, client.spare) for record in part]
        assert count_people(with_ids(records)) == len(records)


def test_records_without_copies_split_as_a_plain_shuffle():
    records = with_ids([Record(str(n)) for n in range(50)])
    order = random.Random(3).sample(range(50), 50)
    splits = split_records(records, (8, 1, 1), random.Random(3))
    assert [[int(each.text) for each in part] for part in splits[1:]] == [
        sorted(order[:5]),
        sorted(order[5:10]),
    ]


def test_clients_are_not_named_after_people(write):
    federation = load(a={"path": write(NOTES), "person": "mrn", "partition": {"by": "mrn"}})
    assert {client.name for client in federation.clients} == {f"a-person-{n}" for n in range(1, 41)}


def test_inspect_counts_people_and_convert_keeps_them_without_their_ids(write, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    arguments, out = [str(write(NOTES)), "--set", "person=mrn"], tmp_path / "out"
    shown = CliRunner().invoke(app, ["inspect", *arguments]).output
    assert "40, as `person` names them, with up to 5 records each" in shown
    CliRunner().invoke(app, ["convert", *arguments, "--out", str(out)])
    assert "X1Q" not in shown + out.read_text()
    assert count_people(read_corpus(DataSource(path=str(out), person="person")).records) == 40


def test_copies_alone_do_not_make_people_the_unit():
    notes = [Record("a cold"), Record("A  cold"), Record("asthma")]
    assert (privacy_unit(with_ids(notes)), count_people(with_ids(notes))) == ("record", 2)
    assert privacy_unit(with_ids(notes, documents=[1, 2, 2])) == "person"
    assert privacy_unit(with_ids(notes, persons=[1, 1, 2])) == "person"
