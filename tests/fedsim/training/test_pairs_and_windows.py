import pytest
import torch

from fedsim.data.encoding import Encoded, encode
from fedsim.data.records import PAIR_SEPARATOR, Record
from fedsim.training.batches import Batch
from fedsim.training.evaluation import evaluate
from tests.helpers import LABELS, RECORDS, model_plan

CLASSES = LABELS["classification"]


def test_pairs_get_the_tokenizers_segment_ids():
    plan = model_plan().model_copy(update={"pairs": True})
    model, tokenizer = plan.build().eval(), plan.tokenizer()
    texts = [(RECORDS[0].text, RECORDS[1].text), ("yes", "no"), RECORDS[2].text]
    records = [
        Record(each if isinstance(each, str) else PAIR_SEPARATOR.join(each), "legal") for each in texts
    ]
    batch = Batch.of(encode(records, tokenizer, task=plan.task, labels=CLASSES, max_length=32), model)
    plain = tokenizer(texts, padding=True, return_tensors="pt")
    assert torch.equal(batch.inputs(model)["token_type_ids"], plain.token_type_ids)
    torch.testing.assert_close(batch.logits(model)[:, 0], model(**plain).logits)
    assert "token_type_ids" not in batch.inputs(model_plan().build())


@pytest.mark.parametrize(("task", "labels"), [("classification", [1]), ("multilabel", [0, 1])])
def test_a_record_is_predicted_from_the_mean_of_its_windows_logits(monkeypatch, task, labels):
    model = model_plan(task).build()

    def logits(batch, model):
        lead = batch.ids[:, 1, None].float() - 1000
        scores = torch.stack([-lead, lead], -1)
        return scores if task == "classification" else torch.cat([scores.flip(-1), scores], 1)

    monkeypatch.setattr(Batch, "logits", logits)
    # One sure window outweighs two doubtful ones. A vote would get `a` wrong and `b` right.
    leads = {"a": (-1, 9, -1), "b": (1, -9, 1), "": (1, 1)}
    records = [
        Encoded([101, 1000 + lead, *[102] * (150 * place + 1)], labels, [], window_of=whole)
        for whole, own in leads.items()
        for place, lead in enumerate(own)
    ]
    tally = evaluate(model, records, task, CLASSES)
    assert (tally.records, tally.score) == (4, 75)
