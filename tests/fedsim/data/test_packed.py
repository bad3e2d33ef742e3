"""Parquet and gzip, read in place."""

import datetime
import gzip
import io

import datasets
import pyarrow
import pytest
from pyarrow.parquet import write_table

from fedsim import InputError
from fedsim.data.corpus import read_corpus
from fedsim.data.source import DataSource

TEXTS = ["Anna was seen on 2021-03-04 for asthma", "Tom was charged with fraud"]
CSV = f"text,label\n{TEXTS[0]},medical\n{TEXTS[1]},legal\n".encode()
PAIRS = list(zip(TEXTS, ["medical", "legal"], strict=True))


def parquet(**columns):
    file = io.BytesIO()
    write_table(pyarrow.table(columns), file)
    return file.getvalue()


def test_packed_files_give_what_the_plain_one_gives(pairs):
    labels = ["medical", "legal"]
    assert pairs(CSV) == PAIRS
    assert pairs(gzip.compress(CSV[:20]) + gzip.compress(CSV[20:])) == PAIRS
    assert pairs(parquet(text=TEXTS, label=labels)) == PAIRS
    assert (
        pairs(parquet(text=[each.encode() for each in TEXTS], label=labels, image=[b"\xff\xd8"] * 2)) == PAIRS
    )


def test_a_column_of_dates_marks_its_values(read):
    file = parquet(text=TEXTS, label=["a", "b"], seen=[datetime.date(2021, 3, 4), None])
    first, _ = read(file, sensitive={"columns": ["seen"]}).records
    assert [first.text[start:end] for start, end, _ in first.sensitive] == ["2021-03-04"]


def test_numbered_tags_keep_the_names_that_datasets_stored(mentions):
    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER"]))
    features = datasets.Features({"tokens": datasets.Sequence(datasets.Value("string")), "ner_tags": tags})
    file = io.BytesIO()
    datasets.Dataset.from_dict({"tokens": [["Anna", "left"]], "ner_tags": [[1, 0]]}, features).to_parquet(
        file
    )
    assert mentions(file.getvalue()) == [("Anna", "PER")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(CSV)[:-12], "damaged gzip"),
        (parquet(text=TEXTS)[:-12], "cannot be read as Parquet"),
        (gzip.compress(CSV * 1000), "over the limit"),
        (parquet(text=TEXTS * 1000), "over the limit"),
    ],
    ids=["cut gzip", "cut parquet", "large gzip", "large parquet"],
)
def test_damage_and_size_are_refused_by_name(read, monkeypatch, content, message):
    for module in ("formats.detect", "text"):
        monkeypatch.setattr(f"fedsim.data.{module}.MAX_FILE_BYTES", 5000)
    with pytest.raises(InputError, match=message):
        read(content)


UNREADABLE = {
    "year 9999": pyarrow.array([253402300799] * 2, pyarrow.timestamp("s", "Asia/Tokyo")),
    "nanoseconds": pyarrow.array([1, 2], pyarrow.timestamp("ns")),
    "unknown zone": pyarrow.array([1, 2], pyarrow.timestamp("ms", "Mars/Olympus")),
    "date": pyarrow.array([2**30] * 2, pyarrow.date32()),
    "duration": pyarrow.array([2**62] * 2, pyarrow.duration("s")),
    "list": pyarrow.array([[2**30]] * 2, pyarrow.list_(pyarrow.date32())),
    "object": pyarrow.array([(1, 2**30)] * 2, pyarrow.struct({"n": "int8", "at": pyarrow.date32()})),
    "map": pyarrow.array([[("at", 2**30)]] * 2, pyarrow.map_(pyarrow.string(), pyarrow.date32())),
    "large picture": pyarrow.array([{"bytes": bytes(10**6)}] * 2),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_column_that_nobody_asked_for_is_not_read(pairs, monkeypatch, kind):
    monkeypatch.setattr("fedsim.data.text.MAX_FILE_BYTES", 500_000)
    content = parquet(text=TEXTS, extra=UNREADABLE[kind], label=["medical", "legal"])
    assert pairs(content) == PAIRS


def test_spans_are_read_beside_their_time_stamps(mentions, tmp_path):
    span = pyarrow.struct({"start": "int8", "at": pyarrow.date32(), "end": "int8", "label": "string"})
    columns = {"text": TEXTS[:1], "spans": pyarrow.array([[(0, 2**30, 4, "PER")]], pyarrow.list_(span))}
    assert mentions(parquet(**columns)) == [("Anna", "PER")]
    datasets.Dataset(pyarrow.table(columns)).save_to_disk(tmp_path / "saved")
    assert read_corpus(DataSource(path=str(tmp_path / "saved"))).records[0].entities == ((0, 4, "PER"),)


def test_a_column_that_was_asked_for_and_cannot_be_read_is_named(read):
    with pytest.raises(InputError, match="its column 'seen' cannot be read"):
        read(parquet(text=TEXTS, seen=UNREADABLE["date"]), sensitive={"columns": "seen"})
