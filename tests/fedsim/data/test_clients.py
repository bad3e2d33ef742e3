from collections import Counter
from pathlib import Path

import pytest
from pydantic import ValidationError

from fedsim.base.errors import InputError
from fedsim.data.clients import load_clients
from fedsim.data.source import DataSource
from fedsim.data.synthetic import generate

SITES = ["North/East", "north east", "../北京"]
ROWS = [
    {"text": f"Note {n} from a{n}@example.org", "label": "abcd"[n % 4], "site": SITES[n % 3]}
    for n in range(200)
]


def load(task="classification", language="en", split=(8, 1, 1), seed=0, **entries):
    sources = {name: DataSource.model_validate(entry) for name, entry in entries.items()}
    return load_clients(sources, task=task, language=language, split=split, seed=seed)


def texts(*clients):
    return [record.text for client in clients for part in client.splits for record in part]


def test_a_source_survives_the_saved_config():
    entry = {"path": "a.csv", "text": 2, "label": False, "header": 1, "delimiter": "tab", "partition": 3}
    source = DataSource.model_validate(entry).relative_to(Path("/data"))
    assert source.path == "/data/a.csv"
    assert DataSource.model_validate(source.model_dump(mode="json")) == source
    assert [DataSource(path=p).relative_to(Path("/data")).path for p in ("builtin:a", "hf:a/b")] == [
        "builtin:a",
        "hf:a/b",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensitive": {"patterns": "emial"}}, "Did you mean 'email'"),
        ({"sensitive": {"regex": {"X": "("}}}, "not a regular expression"),
        ({"partition": {"by": "a", "clients": 2}}, "either"),
        ({"partition": {"by": "a", "alpha": 1}}, "goes with"),
        ({"delimiter": ",,"}, "one character"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValidationError, match=message):
        DataSource(path="a", **options)


def test_splits_are_seeded_and_lose_nothing(write):
    path = write(ROWS)
    (client,) = load(a=path).clients
    assert [len(part) for part in client.splits] == [160, 20, 20]
    assert sorted(texts(client)) == sorted(row["text"] for row in ROWS)
    assert client == load(b=path, a=path).clients[1] != load(a=path, seed=1).clients[0]
    assert texts(*load(a=path, split=(1, 0, 0)).clients) == [row["text"] for row in ROWS]


def test_a_tiny_file_still_trains(write):
    federation = load(a=write(ROWS[:1]), split=(1, 5, 5))
    assert len(federation.clients[0].splits.train) == 1
    assert any("test split" in warning for warning in federation.warnings)
    with pytest.raises(InputError, match="nothing to train on"):
        load(a=write(ROWS), split=(0, 1, 1))


@pytest.mark.parametrize("task", ["ner", "classification"])
def test_one_builtin_client_keeps_its_splits(task):
    federation = load(task, a="builtin:legal")
    assert federation.clients[0].splits == generate("legal", "en")
    assert federation.clients[0].synthetic
    assert len(federation.labels) >= 2
    assert not load(task, a="builtin:legal", split=(1, 0, 0)).clients[0].splits.test


def test_builtin_mistakes():
    with pytest.raises(InputError, match="Did you mean 'medical'"):
        load(a="builtin:medcal")
    with pytest.raises(InputError, match="`text` is for files"):
        load(a={"path": "builtin:legal", "text": "body"})


def test_labels_are_united(write):
    a = write([{"text": "Anna left", "label": "y", "entities": [[0, 4, "PER"]]}], "a")
    b = write([{"text": "Oslo is far", "label": "x", "entities": [[0, 4, "LOC"]]}], "b")
    assert load(a=a, b=b).labels == ["x", "y"]
    assert load("ner", a=a, b=b).labels == ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


def test_text_without_labels_is_offered_ways_on_that_work(write):
    path = write("Write to a@example.org today.\nNothing here.\n")
    with pytest.raises(InputError, match="default_label"):
        load(a=path)
    with pytest.raises(InputError, match="sensitive"):
        load("ner", a=path)
    federation = load(a={"path": path, "default_label": "notes"})
    assert federation.labels == ["notes", "(other)"]
    assert any("empty class" in warning for warning in federation.warnings)
    assert load("ner", a={"path": path, "sensitive": {"patterns": "email"}}).labels == [
        "O",
        "B-EMAIL",
        "I-EMAIL",
    ]


def test_a_missing_label_is_named(write):
    with pytest.raises(InputError, match="line 3: the record has no label"):
        load(a=write([*ROWS[:2], {"text": "No label here"}]))


def test_partition_by_column_gives_safe_and_distinct_names(write):
    path = write(ROWS)
    clients = load(**{"s": {"path": path, "partition": {"by": "site"}}, "s-北京": path}).clients
    assert [client.name for client in clients] == ["s-北京-2", "s-North_East", "s-north_east-2", "s-北京"]
    assert [client.entry for client in clients[:3]] == ["s"] * 3
    assert [len(texts(client)) for client in clients[:3]] == [66, 67, 67]


@pytest.mark.parametrize(
    ("alpha", "is_skewed"), [(None, False), (1e300, False), (0.05, True), (1e-300, True)]
)
def test_partition_over_clients(write, alpha, is_skewed):
    clients = load(
        a={"path": write(ROWS), "partition": {"clients": 5, "alpha": alpha}}, split=(1, 0, 0)
    ).clients
    assert sorted(texts(*clients)) == sorted(row["text"] for row in ROWS)
    assert all(client.splits.train for client in clients)
    commonest = sum(
        max(Counter(record.label for record in client.splits.train).values()) for client in clients
    )
    assert (commonest > 90) == is_skewed


@pytest.mark.parametrize("language", ["en", "zh"])
def test_canaries_are_planted_in_training_only(write, language):
    entry = {"path": write(ROWS), "sensitive": {"canaries": 7}}
    (client,) = load(language=language, a=entry).clients
    canaries = [record for record in client.splits.train if record.sensitive]
    assert [len(part) for part in client.splits] == [167, 20, 20]
    assert len(canaries) == 7
    assert {canary.label for canary in canaries} <= set("abcd")
    assert {canary.text.isascii() for canary in canaries} == {language == "en"}
    assert client == load(language=language, a=entry).clients[0]
    assert "B-CANARY_NAME" in load("ner", language, a=entry).labels
