"""Folders of notes, brat, i2b2's XML and FHIR."""

import base64
import json
import os
from xml.dom import minidom

import pytest

from fedsim.base.errors import InputError
from fedsim.data.corpus import read_corpus
from fedsim.data.notes import without_examples
from fedsim.data.source import DataSource

NOTE = "Record date: 2091-03-04\n\nAnna came. Zoë\nO'Neil saw Anna & her left, then right arm."
OTHER = "Tom Berg is well."
NAME, SECOND_ANNA = (NOTE.index("Zoë"), NOTE.index(" saw")), (NOTE.rindex("Anna"), NOTE.index(" &"))
MARKS = [(13, 23, "DATE"), (*NAME, "DOCTOR"), (*SECOND_ANNA, "PATIENT")]
SAVES = {
    "clean": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.encode("cp1252"),
}


@pytest.fixture
def folder(tmp_path):
    def read_folder(files, save=str.encode, **options):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else save(content))
        return read_corpus(DataSource(path=str(tmp_path), **options))

    return read_folder


def labelled(corpus):
    return [(each.text, each.label) for each in corpus.records]


def people(corpus):
    first = list(dict.fromkeys(each.person for each in corpus.records))
    return [first.index(each.person) for each in corpus.records]


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_subfolders_are_labels(folder, save):
    clutter = {".DS_Store": b"\0\1", "__MACOSX/a/._1.txt": b"\0", "a/Thumbs.db": b"\0", "README.txt": "Notes"}
    files = {"train/a/1.txt": NOTE + "\n", "train/b/2.TXT": OTHER, "train/b/3": "Well.", "train/b/4.txt": b""}
    corpus = folder({**files, **clutter, "train/b/scan.pdf": b"%PDF-"}, save, label="folder")
    assert labelled(corpus) == labelled(folder({})) == [(NOTE, "a"), (OTHER, "b"), ("Well.", "b")]
    warnings = " ".join(corpus.notes.warnings)
    assert "was left out (2 times; first: 'README.txt')" in warnings
    assert "without text was left out (in 'train/b/4.txt')" in warnings
    assert "4.txt" not in " ".join(map(without_examples, corpus.notes.warnings))


def test_a_class_may_be_named_like_a_licence_or_a_split(folder):
    assert labelled(folder({"license/license.txt": OTHER, "training/1.txt": NOTE})) == [
        (OTHER, "license"),
        (NOTE, "training"),
    ]


def test_subfolders_may_be_people(folder):
    files = {"p1/1.txt": NOTE, "p1/2.txt": OTHER, "p2/1.txt": "Well."}
    assert "`person: folder`" in folder(files).notes.warnings[0]
    corpus = folder(files, person="folder")
    assert (people(corpus), {each.label for each in corpus.records}) == ([0, 0, 1], {None})


def test_two_levels_of_folders_need_a_choice(folder):
    files = {"a/p1/1.txt": NOTE, "a/p1/2.txt": OTHER, "b/p2/1.txt": "Well."}
    assert {each.label for each in folder(files).records} == {None}
    corpus = folder(files, label="folder", person="subfolder")
    assert (people(corpus), [each.label for each in corpus.records]) == ([0, 0, 1], ["a", "a", "b"])


def test_links_and_pipes_are_pointed_out(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe.txt")
    (tmp_path / "loop").symlink_to(tmp_path)
    corpus = folder({"1.txt": NOTE})
    assert labelled(corpus) == [(NOTE, None)]
    assert "left out (2 times" in corpus.notes.warnings[0]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.csv": "text\nWell."}, "Name one of its files"),
        ({"train.txt": "Tom B-PER\n", "test.txt": "Anna B-PER\n"}, "Name one of its files"),
        ({"1.txt": b"{\\rtf1 Well.}"}, r"1\.txt: .*rich text"),
        ({"1.txt": "a " * 2_000_001}, r"1\.txt: it is over the limit"),
        ({"1.txt": OTHER, "2.ann": ""}, r"2\.ann: it has no \.txt"),
        ({"1.txt": OTHER, "1.ann": "T1\tPER 0 3\tTom\nT2\tPER 4\tBerg\n"}, r"1\.txt: line 2 of its \.ann"),
        ({"1.txt": OTHER, "1.ann": "T1\tPER 90 93\n"}, r"1\.txt: the span 90-93"),
    ],
)
def test_a_bad_folder_is_refused_with_the_file(folder, files, message):
    with pytest.raises(InputError, match=message):
        folder(files)


def test_bad_files_can_be_skipped_and_no_log_names_them(folder):
    files = {"1.txt": OTHER, "Holt (1).xml": "<r><TEXT>Tom & I</TEXT></r>", "Ward.txt": b"%PDF-"}
    corpus = folder(files, skip_bad_records=True)
    assert labelled(corpus) == [(OTHER, None)]
    (warning,) = corpus.notes.warnings
    assert "Holt (1).xml" in warning
    assert without_examples(warning).endswith("files 2, 3: a bad record was left out.")


def test_an_oversize_folder_is_refused_unread(folder, tmp_path):
    for number in range(200):
        with (tmp_path / f"{number}.txt").open("wb") as file:
            file.truncate(3 << 20)
    with pytest.raises(InputError, match="over the limit of 512 MiB"):
        folder({})


def brat(text):
    """brat counts the characters of the file as it is, and ends a fragment at each line break."""

    def span(word):
        return f"{text.rindex(word)} {text.rindex(word) + len(word)}"

    surname = "O'Neil"
    return (
        f"T1\tDATE {span('2091-03-04')}\t2091-03-04\nT2\tDOCTOR {span('Zoë')};{span(surname)}\tZoë O'Neil\n"
        f"T3\tPATIENT {span('Anna')}\tAnna\nT4\tPART {span('left')};{span('arm')}\tleft arm\n\n"
        "R1\tSaw Arg1:T2 Arg2:T3\t\nA1\tNegated T4\n#1\tAnnotatorNotes T1\tunsure\n*\tEquiv T2 T3\n"
    )


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_brat(folder, save):
    crlf = NOTE.replace("\n", "\r\n")
    files = {"1.txt": NOTE, "1.ann": brat(NOTE), "2.txt": crlf.encode(), "2.ann": brat(crlf)}
    corpus = folder({**files, "3.txt": OTHER, "3.ann": b"", "annotation.conf": "[entities]"}, save)
    parts = [(NOTE.index(word), NOTE.index(word) + len(word), "PART") for word in ("left", "arm")]
    assert [(each.text, list(each.entities)) for each in corpus.records] == [
        *[(NOTE, MARKS + parts)] * 2,
        (OTHER, []),
    ]
    assert all("cp1252" in warning for warning in corpus.notes.warnings)
    assert "no .ann file" in folder({"4.txt": OTHER}).notes.warnings[-1]


def i2b2(text, tags, root="deIdi2b2"):
    xml = minidom.getDOMImplementation().createDocument(None, root, None)
    body, listing = (xml.documentElement.appendChild(xml.createElement(name)) for name in ("TEXT", "TAGS"))
    body.appendChild(xml.createCDATASection(text))
    for name, attributes in tags:
        element = listing.appendChild(xml.createElement(name))
        for key, value in attributes.items():
            element.setAttribute(key, str(value))
    return xml.toxml(encoding="UTF-8").decode()


DEID = i2b2(NOTE, [("NAME", {"start": a, "end": b, "text": NOTE[a:b], "TYPE": kind}) for a, b, kind in MARKS])


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_i2b2_2014_with_the_patient_in_the_files_name(folder, read, save):
    corpus = folder(
        {"110-01.xml": DEID, "110-02.xml": i2b2(OTHER, []), "111-01.xml": DEID, "111-01.xml.txt": NOTE}, save
    )
    assert [(each.text, list(each.entities)) for each in corpus.records] == [
        (NOTE, MARKS),
        (OTHER, []),
        (NOTE, MARKS),
    ]
    assert people(corpus) == [0, 0, 1]
    assert all("cp1252" in warning for warning in corpus.notes.warnings)
    assert read(save(DEID)).records == corpus.records[:1]


def test_the_other_years_of_i2b2(mentions, pairs):
    tags = [
        ("EVENT", {"start": 12, "end": 16, "text": "well", "type": "OCCURRENCE"}),
        ("PER", {"spans": "0~3,4~8", "text": "Tom ... Berg"}),
        ("TLINK", {"fromID": "E0", "toID": "E1", "type": "BEFORE"}),
        ("SMOKER", {"start": -1, "end": -1}),
    ]
    assert mentions(i2b2(OTHER, tags)) == [("Tom", "PER"), ("Berg", "PER"), ("well", "OCCURRENCE")]
    record = (
        '<RECORD><SMOKING STATUS="{}"/><TEXT>So <PHI TYPE="PATIENT">{}</PHI> &amp; I left.</TEXT></RECORD>'
    )
    inline = f"<ROOT>{record.format('UNKNOWN', 'Tom')}{record.format('SMOKER', 'Anna')}</ROOT>"
    assert mentions(inline) == [("Tom", "PATIENT"), ("Anna", "PATIENT")]
    assert pairs(inline) == [("So Tom & I left.", "UNKNOWN"), ("So Anna & I left.", "SMOKER")]
    cohort = i2b2(OTHER, [("ABDOMINAL", {"met": "not met"}), ("ENGLISH", {"met": "met"})], "PatientMatching")
    assert pairs(cohort) == [(OTHER, "ENGLISH")]
    assert pairs(cohort, label="ABDOMINAL") == [(OTHER, "not met")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("xml", "message"),
    [
        ('<!DOCTYPE r [<!ENTITY a SYSTEM "SECRET">]><r><TEXT>&a;</TEXT></r>', "declares entities"),
        ('<!DOCTYPE r [<!ENTITY a "b"><!ENTITY c "&a;&a;">]><r><TEXT>&c;</TEXT></r>', "declares entities"),
        ('<!DOCTYPE r SYSTEM "SECRET"><r><TEXT>&a;</TEXT></r>', "undefined entity"),
        ("<r><TEXT>Tom & I</TEXT></r>", "not well-formed.*line 1"),
        ("<r><TEXT>Tom</TEXT><TEXT>Anna</TEXT></r>", "several <TEXT>"),
        ('<r><TEXT>Tom</TEXT><TAGS><PER start="0"/></TAGS></r>', "<PER> lacks a whole number"),
        ("<r><TEXT>Tom</TEXT>MANY</r>", "limit of 2,000,000 tags"),
    ],
)
def test_bad_xml(read, write, xml, message, encoding):
    secret = write('<!ENTITY a "a secret">', "secret").as_uri()
    with pytest.raises(InputError, match=message):
        read(xml.replace("SECRET", secret).replace("MANY", "<a/>" * 2_000_000).encode(encoding))


def attachment(raw, kind="text/plain"):
    return {"attachment": {"contentType": kind, "data": base64.encodebytes(raw).decode()}}


def reference(text=NOTE, patient="Patient/7", **more):
    coding = {"system": "http://loinc.org", "code": "18842-5", "display": "Discharge summary"}
    return {
        "resourceType": "DocumentReference",
        "status": "current",
        "text": {"status": "generated", "div": "<div>A summary of the note.</div>"},
        "type": {"coding": [coding]},
        "category": [{"text": "Clinical note"}],
        "subject": {"reference": patient, "display": "Anna"},
        "content": [attachment(text.encode())],
        **more,
    }


def test_fhir_notes_belong_to_their_patients(read):
    patients = ["Patient/7", "https://example.org/fhir/Patient/7/_history/2", "Patient/8", "urn:uuid:8"]
    rows = [reference(f"{NOTE} {at}", patient) for at, patient in enumerate(patients)]
    rows.append(reference(f"{NOTE} 4", subject={"identifier": {"value": "M1"}}))
    bundle = {"resourceType": "Bundle", "entry": [{"resource": row} for row in rows]}
    for content in (rows, json.dumps(rows, indent=1), json.dumps(bundle, indent=1)):
        corpus = read(content)
        assert labelled(corpus) == [(f"{NOTE} {at}", "18842-5") for at in range(5)]
        assert (people(corpus), corpus.notes.warnings) == ([0, 0, 1, 1, 2], [])
    for label, name in (("category", "Clinical note"), ("type.coding.0.display", "Discharge summary")):
        assert read(rows, label=label).records[0].label == name
    assert len(read(rows, sensitive={"columns": "subject.display"}).records[0].sensitive) == 2


@pytest.mark.parametrize(
    "content",
    [
        [attachment(NOTE.encode("latin-1"), 'Text/Plain; charset="ISO-8859-1"')],
        [attachment(SAVES["notepad"](NOTE), "text/plain;charset=utf-8")],
        [attachment(b"%PDF-", "application/pdf"), attachment(NOTE.encode()), attachment(NOTE.encode())],
        [attachment(part.encode()) for part in NOTE.split("\n\n")],
    ],
)
def test_fhir_attachments(read, content):
    corpus = read([reference(content=content)])
    assert (corpus.records[0].text, corpus.notes.warnings) == (NOTE, [])


def test_fhir_that_is_no_valid_note_is_left_out(read):
    wrong = [reference(OTHER, **{key: "entered-in-error"}) for key in ("status", "docStatus")]
    corpus = read([{"resourceType": "Patient", "id": "7"}, *wrong, reference()])
    assert [each.text for each in corpus.records] == [NOTE]
    assert len(corpus.notes.warnings) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"content": [{"attachment": {"url": "Binary/1"}}]}, "never fetches"),
        ({"content": "Well."}, "no attachment"),
        ({"content": [attachment(b"<p>Well.</p>", "text/html")]}, "text/html"),
        ({"content": [attachment(b"%PDF-1.7")]}, "a PDF"),
        ({"content": [attachment(b"Well.", "text/plain; charset=klingon")]}, "klingon"),
        ({"content": [{"attachment": {"data": "Well, then."}}]}, "not valid base64"),
        ({"subject": None}, "no person"),
        ({"subject": {"reference": "Group/1"}}, "no person"),
        ({"subject": {"reference": "#contained"}}, "no person"),
    ],
)
def test_a_bad_fhir_note_is_a_bad_record(read, change, message):
    rows = [reference(), reference(OTHER, **change)]
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read(rows)
    assert len(read(rows, skip_bad_records=True).records) == 1
