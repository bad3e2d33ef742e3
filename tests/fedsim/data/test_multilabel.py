"""Any number of labels on a record, from the file to the verdict."""

import json

import pytest
import torch
import transformers

from fedsim import InputError, Training
from fedsim.data.clients import load_clients
from fedsim.data.encoding import Encoded
from fedsim.data.export import write_records
from fedsim.data.source import DataSource
from fedsim.models.building import build_model
from fedsim.models.hub import load_tokenizer
from fedsim.store.plans import ServerPlan
from fedsim.training.batches import Batch
from fedsim.training.evaluation import evaluate
from fedsim.training.local import train_locally
from tests.grid import run_job
from tests.helpers import RECORDS, TINY

CODES = [["I10", "N18"], ["I10"], [], ["E11", "N18"]]


def as_jsonl(values):
    rows = ({"text": record.text, "labels": own} for record, own in zip(RECORDS, values, strict=True))
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(values):
    return "text,labels\n" + "".join(
        f'{each.text},"{own}"\n' for each, own in zip(RECORDS, values, strict=True)
    )


def load(path, content=None, task="multilabel", **options):
    if content:
        path.write_text(content)
    sources = {"a": DataSource(path=str(path))}
    return load_clients(sources, task=task, language="en", split=(1, 0, 0), seed=0, **options)


def labels_of(data):
    return [list(record.all_labels) for record in data.clients[0].splits.train]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("lists.jsonl", as_jsonl(CODES), None),
        (
            "scores.jsonl",
            as_jsonl([{"E11": 0, **dict.fromkeys(own, 1.0)} for own in CODES]).replace("labels", "cats"),
            None,
        ),
        ("pandas.csv", as_csv(CODES), None),
        *(
            (f"{at}.csv", as_csv(map(each.join, CODES)), "split at")
            for at, each in enumerate(["|", "; ", ",", "#"])
        ),
    ],
)
def test_each_way_to_write_them_gives_the_same_labels(tmp_path, name, content, warning):
    data = load(tmp_path / name, content)
    assert data.labels == ["E11", "I10", "N18"]
    assert labels_of(data) == CODES
    assert [warning in each for each in data.warnings] == [True] * bool(warning)


@pytest.mark.parametrize("kind", [int, float, bool])
def test_a_row_of_zeros_and_ones_names_its_labels_by_place(tmp_path, kind):
    rows = [[kind(code in own) for code in ("E11", "I10", "N18")] for own in CODES]
    assert labels_of(load(tmp_path / "a.jsonl", as_jsonl(rows))) == [["1", "2"], ["1"], [], ["0", "2"]]
    assert labels_of(load(tmp_path / "a.jsonl", labels=["E11", "I10", "N18"])) == CODES


def test_a_label_in_a_list_stays_whole(tmp_path):
    assert load(tmp_path / "a.jsonl", as_jsonl([["C#"], ["cough, dry"], [], []])).labels == [
        "C#",
        "cough, dry",
    ]


def test_a_converted_file_keeps_the_labels_apart(tmp_path):
    joined = load(tmp_path / "a.jsonl", as_jsonl([own or ["E11"] for own in CODES]), task="classification")
    assert "I10+N18" in joined.labels
    assert "`multilabel`" in joined.warnings[0]
    write_records(joined.clients[0].splits.train, tmp_path / "b.jsonl")
    assert labels_of(load(tmp_path / "b.jsonl")) == labels_of(load(tmp_path / "a.jsonl"))


def test_the_gradient_is_transformers_own_even_with_more_labels_than_tokens():
    model = build_model(TINY, "multilabel", "abcdef", 0)
    records = [Encoded([101, 2000, 102], [1, 0, 0, 0, 0, 1], []), Encoded([101, 2001, 102], [0] * 6, [])]
    batch = Batch.of(records, model)
    found = train_locally(model, [batch[0:2]], Training(dropout=0), 0)
    model.eval()(batch.ids, labels=batch.labels.float()).loss.backward()
    torch.testing.assert_close(found, {name: tensor.grad for name, tensor in model.named_parameters()})


def test_utility_is_micro_f1():
    model = build_model(TINY, "multilabel", "abc", 0)
    model.classifier.bias.data = torch.tensor([9.0, 9.0, -9.0])
    records = [Encoded([101, 2000, 102], own, []) for own in ([1, 0, 1], [1, 1, 0], [0, 0, 0])]
    # Three of six predictions are right, and three of four labels found.
    assert evaluate(model, records, "multilabel", "abc").score == pytest.approx(60)


@pytest.mark.parametrize("stated", ["multi_label_classification", None])
def test_a_multilabel_checkpoint_keeps_its_head_and_is_audited(tmp_path, stated):
    transformers.AutoModelForSequenceClassification.from_pretrained(
        TINY, id2label=dict(enumerate(["N18", "E11", "I10"])), problem_type=stated
    ).save_pretrained(tmp_path / "model")
    load_tokenizer(TINY).save_pretrained(tmp_path / "model")
    (tmp_path / "a.jsonl").write_text(as_jsonl(CODES))
    job = {"model": str(tmp_path / "model"), "clients": {"a": str(tmp_path / "a.jsonl")}, "split": [3, 0, 1]}
    with pytest.raises(InputError, match=f"Set `task: {'multilabel' if stated else 'classification'}`"):
        run_job(tmp_path / "other", task="ner", **job)
    found = run_job(tmp_path / "run", task="multilabel", attacks=["untangle"], **job)
    assert found["utility"]["metric"] == "micro_f1"
    assert found["attacks"][0]["exact"] == 100
    assert ServerPlan.load(tmp_path / "run/state/server.json").model.labels == ("N18", "E11", "I10")
