"""What annotation tools export besides their annotations, and exports that are not understood."""

import pytest

from fedsim.base.errors import InputError

MIRA = {"start": 0, "end": 4, "label": "PER"}
LEFT = {"start": 5, "end": 9, "label": "PER"}
UNSUPPORTED = [
    ("brat", "T1\tPER 0 9\tMira Holt\nT2\tLOC 19 25\tBergen\nR1\tIn Arg1:T1 Arg2:T2\n"),
    ("brat", "T1\tPER 0 4;5 9\tMira Holt\n"),
    (
        "WebAnno",
        "#FORMAT=WebAnno TSV 3.3\n\n#Text=Mira left\n1-1\t0-4\tMira\tPER[1]\t\n1-2\t5-9\tleft\t_\t\n",
    ),
    ("CoNLL-U", "# text = Mira left\n1\tMira\tMira\tPROPN\tNNP\t_\t2\tnsubj\t_\tNER=B-PER\n"),
    ("CoNLL-U", "1\tMira\t_\t_\t_\t_\t_\t_\t_\t_\n2\tleft\t_\t_\t_\t_\t_\t_\t_\t_\n"),
    ("PubTator", "17|t|Gout in Mira\n17|a|She has it.\n17\t0\t4\tGout\tDisease\tD1\n"),
    ("i2b2", 'c="chest pain" 1:2 1:3||t="problem"\n'),
    ("Python", 'TRAIN = [\n    ("Mira left", {"entities": [(0, 4, "PER")]}),\n]\n'),
    ("YAML", "- text: Mira left\n  label: a\n"),
    ("ARFF", "@relation notes\n@attribute text string\n@data\n'Mira left'\n"),
    ("XML", '<doc id="1">\nMira left\n</doc>\n<doc id="2">\nShe came back\n</doc>\n'),
    ("inline tags", 'So <ENAMEX TYPE="PERSON">Mira</ENAMEX> left.\nNothing here.\n'),
    ("inline tags", "<START:person> Mira <END> left .\n"),
    ("inline annotations", "[Mira](PER) left for [Bergen](LOC)\n"),
    ("inline annotations", "{{person_name:张伟}}来了\n"),
    ("tags attached", "Mira/B-PER Holt/I-PER left/O\n"),
    ("tags attached", "张伟/nr 来/v 了/u\n"),
    ("treebank", "(S (NP (NNP Mira)) (VP (VBD left)))\n"),
    ("lines of tags", "Mira Holt left\nB-PER I-PER O\nShe came\nO O\n"),
    ("uneven columns", "Mira Holt B-PER\nleft O\nfor the far O\nNew York City now B-LOC\n"),
]


@pytest.mark.parametrize(("name", "content"), UNSUPPORTED)
def test_an_export_that_is_not_understood_is_refused_by_name(read, name, content):
    with pytest.raises(InputError, match=name):
        read(content, skip_bad_records=True)
    assert read(content, format="lines").records[0].text == content.split("\n")[0]


@pytest.mark.parametrize(
    "line",
    [
        "A fine film.<br /><br />It is <i>so</i> good.",
        "<name> was here",
        "See [the notes](https://example.org) and/or w/o them",
        "T2 weighted MRI 3 days ago",
        "(She said) it is vitamin B-12",
        "Take 5 mg/v of it",
    ],
)
def test_prose_with_some_markup_is_text(pairs, line):
    assert pairs(line) == [(line, None)]


@pytest.mark.parametrize("answer", ["reject", "ignore"])
def test_prodigy_keeps_only_what_was_accepted(read, mentions, answer):
    records = [
        {"text": "Anna left", "spans": [LEFT], "answer": answer},
        {"text": "Mira left", "spans": [MIRA, {**LEFT, "answer": answer}], "answer": "accept"},
    ]
    assert mentions(records) == [("Mira", "PER")]
    record, span = read(records).notes.warnings
    assert "line 1: a record that its annotator rejected" in record
    assert "line 2: a rejected or cancelled annotation" in span


def test_answers_are_verdicts_beside_a_label_and_classes_without_one(pairs):
    assert pairs("text,label,answer\ndull film,good,reject\nfine film,good,accept\n") == [
        ("fine film", "good")
    ]
    classes = [("a poor claim", "reject"), ("a fair claim", "accept")]
    assert pairs("text,answer\na poor claim,reject\na fair claim,accept\n") == classes
    assert pairs([{"text": text, "answer": answer} for text, answer in classes], label="answer") == classes


@pytest.mark.parametrize("mark", [{"was_cancelled": True}, {"last_action": "rejected"}])
def test_label_studio_keeps_only_what_was_submitted(read, mark):
    def annotation(span, choice):
        return {"result": [{"value": span}, {"value": {"choices": [choice]}}], "was_cancelled": False}

    withdrawn = annotation(LEFT, "wrong") | mark
    tasks = [
        {"data": {"text": "Anna left"}, "annotations": [withdrawn]},
        {"data": {"text": "Mira left"}, "annotations": [withdrawn, annotation(MIRA, "right")]},
    ]
    (record,) = read(tasks).records
    assert record.entities == ((0, 4, "PER"),)
    assert record.label == "right"


@pytest.mark.parametrize("path", ["/data/upload/1/a letter.txt", "/data/local-files/?d=notes/1"])
def test_one_file_among_label_studios_texts_is_a_bad_record(read, path):
    with pytest.raises(InputError, match=r"line 3: .*path of a file"):
        read([{"data": {"text": text}} for text in ("Mira left", "Anna came", path)], text="data.text")


@pytest.mark.parametrize(
    "link",
    [
        "https://example.org/a?b=1",
        "s3://notes/1",
        "/srv/my notes/a.txt",
        r"C:\notes\a.docx",
        "notes/a.txt",
        "s3://notes/a letter.txt",
        "upload/1/a letter.txt",
    ],
)
def test_links_in_place_of_texts(read, link):
    with pytest.raises(InputError, match="paths or URLs"):
        read([{"text": link}])
    assert read([{"text": link}], text="text").records[0].text == link
    corpus = read([{"text": link}, {"text": f"See {link}"}])
    assert len(corpus.records) == 2
    assert "line 1: a text is only a path or URL" in corpus.notes.warnings[0]


@pytest.mark.parametrize("twin", ["per", "PER.", "ＰＥＲ"])
def test_labels_and_types_that_look_alike_are_warned_of(read, twin):
    classes = [{"text": "Mira left", "label": label} for label in ("PER", twin, "PER+")]
    spans = [{"text": "Mira left", "label": [[0, 4, label]]} for label in ("PER", twin, "PER+")]
    for rows in (classes, spans):
        (warning,) = read(rows).notes.warnings
        assert f"{twin}'" in warning
        assert "PER+" not in warning
