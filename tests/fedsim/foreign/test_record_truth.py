"""What a user's own client tells RecordTruth: its name, and what is sensitive."""

from types import SimpleNamespace

import pytest
import torch

from fedsim import InputError, RecordTruth
from fedsim.data.records import Record
from fedsim.models.hub import load_tokenizer
from fedsim.store.truth import Truth
from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.helpers import TINY, capture, entries, model_plan

TEXT = "Call (555) 123-4567 or jo.berg@example.org about MRN: 88-123, seen on March 3, 2021"
SENSITIVE = {"patterns": ["phone", "email", "date"], "regex": {"mrn": r"MRN: \d\d-\d+"}}
MESSAGE = SimpleNamespace(
    content=SimpleNamespace(config_records={}), metadata=SimpleNamespace(message_type="train", group_id="1")
)


def record(mod, node_config):
    model, context = model_plan().build(), SimpleNamespace(node_id=7, node_config=node_config, run_config={})
    mod(
        MESSAGE,
        context,
        lambda *_: model(**load_tokenizer(TINY)(TEXT, return_tensors="pt"), labels=torch.tensor([0])),
    )


def test_sensitive_spans_are_marked_though_the_tokenizer_drops_case_and_spaces(tmp_path):
    record(RecordTruth(tmp_path, sensitive=SENSITIVE), {})
    (only,) = Truth.load(tmp_path / "truth/node-7-r1.json").records
    assert {
        kind: load_tokenizer(TINY).decode(only.ids[start:end]).replace(" ", "")
        for start, end, kind in only.spans
    } == {
        "PHONE": "(555)123-4567",
        "EMAIL": "jo.berg@example.org",
        "mrn": "mrn:88-123",
        "DATE": "march3,2021",
    }
    with pytest.raises(InputError, match="takes `patterns` and `regex`"):
        RecordTruth(tmp_path, sensitive={"columns": ["patient"]})


@pytest.mark.parametrize(
    ("argument", "node_config", "shown"),
    [("St Mary", {"name": "x"}, "St Mary"), (None, {"name": "ward 3"}, "ward 3"), (None, {}, "node-7")],
)
def test_results_name_a_client_as_its_truth_does(tmp_path, argument, node_config, shown):
    folder = capture(tmp_path, [Record(TEXT, "legal")], client="node-7")
    record(RecordTruth(tmp_path, name=argument), node_config)
    found = attack_stored(folder.path, entries(["token_set"]), AttackSettings(), False)
    assert (found.verdicts[0].client, found.attacks[0].client, found.attacks[0].stored_as) == (
        shown,
        shown,
        "node-7",
    )
    assert found.without_private_text().verdicts[0].client == ("node-7" if shown == "node-7" else "client 1")
