"""No task is ever taken for another."""

import pytest
import transformers

from fedsim import InputError
from fedsim.data.encoding import encode
from fedsim.data.tasks import find_task, task_for_head
from fedsim.store.plans import ModelPlan
from tests.helpers import attack, capture


def test_an_unknown_task_is_refused_by_the_encoding():
    with pytest.raises(InputError, match="no task 'summary'"):
        encode([], None, task="summary", labels=[], max_length=8)


def test_an_unknown_task_is_refused_in_a_stored_plan(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text('{"format": 1, "name": "m", "task": "summary", "language": "en", "labels": []}')
    with pytest.raises(InputError, match=r"plan\.json: task: there is no task 'summary'"):
        ModelPlan.load(path)


@pytest.mark.parametrize(
    ("architecture", "options", "name"),
    [
        ("BertForTokenClassification", {}, "ner"),
        ("BertForSequenceClassification", {}, "classification"),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, "multilabel"),
        ("BertForSequenceClassification", {"num_labels": 1}, None),
        ("BertForMaskedLM", {}, "mlm"),
        ("BertForQuestionAnswering", {}, None),
    ],
)
def test_a_head_belongs_to_its_own_task_only(architecture, options, name):
    assert task_for_head(architecture, transformers.BertConfig(**options)) is (name and find_task(name))


def test_gradient_matching_declines_a_loss_that_it_does_not_know(tmp_path, monkeypatch):
    monkeypatch.setattr(find_task("classification"), "losses", lambda logits, labels: logits.square().sum(-1))
    assert "only cross-entropy" in attack(capture(tmp_path), "tag", steps=1)["reason"]
