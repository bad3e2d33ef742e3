"""What RecordTruth makes of a user's own client: its name, what it trained on, and what is sensitive."""

from types import SimpleNamespace

import peft
import pytest
import torch

from fedsim import InputError, RecordTruth
from fedsim.data.records import Record
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Seen, Truth
from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.helpers import RECORDS, TINY, capture, entries, model_plan

TEXT = "Call (555) 123-4567 or jo.berg@example.org about MRN: 88-123, seen on March 3, 2021"
SENSITIVE = {"patterns": ["phone", "email", "date"], "regex": {"mrn": r"MRN: \d\d-\d+"}}
MESSAGE = SimpleNamespace(
    content=SimpleNamespace(config_records={}), metadata=SimpleNamespace(message_type="train", group_id="1")
)


def batch(*texts):
    return {**load_tokenizer(TINY)(list(texts), padding=True, return_tensors="pt")}


def loss(model, *texts):
    return model(**batch(*texts), labels=torch.zeros(len(texts), dtype=torch.long)).loss


def record(mod, node_config, train=lambda model: loss(model, TEXT).backward()):
    model, context = model_plan().build(), SimpleNamespace(node_id=7, node_config=node_config, run_config={})
    mod(MESSAGE, context, lambda *_: train(model.train()))


TRAINED, VALIDATED = [each.text for each in RECORDS[:2]], [each.text for each in RECORDS[2:]]


def validating_after(model):
    loss(model, *TRAINED).backward()
    loss(model, *VALIDATED)


def validating_before(model):
    loss(model, *VALIDATED)
    loss(model.eval(), *TRAINED).backward()


def validating_before_the_backward_pass(model):
    logits = model(**batch(*TRAINED)).logits
    loss(model, *VALIDATED)
    torch.nn.CrossEntropyLoss(reduction="none")(logits, torch.tensor([0, 1])).sum().backward()


def validating_in_the_same_batch(model):
    model(**batch(*VALIDATED, *TRAINED)).logits[2:, 0].sum().backward()


def with_a_frozen_encoder(model):
    model.bert.requires_grad_(False)
    validating_before(model)


def with_a_head_called_by_hand(model):
    model.bert.requires_grad_(False)
    _, logits = (model.classifier(model.bert(**batch(*each)).pooler_output) for each in (VALIDATED, TRAINED))
    logits.sum().backward()


def with_a_head_of_zeros(model):
    torch.nn.init.zeros_(model.classifier.weight)
    validating_after(model)


def with_checkpointing(model):
    model.activation_checkpointing_enable()
    validating_after(model)


def with_a_step_on_embeddings(model):
    validating_after(model)
    model(inputs_embeds=torch.randn(2, 5, model.config.hidden_size)).logits.sum().backward()


def cached(model, pool, grad=False):
    """Features of all records, in two batches of unlike padding, of which those in TRAINED come last."""
    model.bert.requires_grad_(False)
    with torch.set_grad_enabled(grad):
        batches = [batch(TRAINED[side], VALIDATED[side]) for side in (0, 1)]
        return torch.cat([pool(model.bert(**each), each["attention_mask"][..., None]) for each in batches])[
            ::2
        ]


def on_cached_pooler_outputs(model):
    model.classifier(model.dropout(cached(model, lambda out, _: out.pooler_output))).sum().backward()


def on_first_tokens_cached_in_half_precision(model):
    features = cached(model, lambda out, _: out.last_hidden_state[:, 0], grad=True).half().numpy()
    model.classifier(torch.tensor(features).float()).sum().backward()


def on_cached_means(model):
    model.classifier(cached(model, lambda out, mask: (out[0] * mask).sum(1) / mask.sum(1))).sum().backward()


def with_a_learnt_prompt(model):
    validating_after(
        peft.get_peft_model(model, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3))
    )


def with_a_learnt_prefix(model):
    validating_after(
        peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3))
    )


@pytest.mark.parametrize(
    "train",
    [
        validating_after,
        validating_before,
        validating_before_the_backward_pass,
        validating_in_the_same_batch,
        with_a_frozen_encoder,
        with_a_head_called_by_hand,
        with_a_head_of_zeros,
        with_checkpointing,
        with_a_step_on_embeddings,
        on_cached_pooler_outputs,
        on_first_tokens_cached_in_half_precision,
        on_cached_means,
        with_a_learnt_prompt,
        with_a_learnt_prefix,
    ],
)
def test_only_records_that_a_backward_pass_reached_were_trained_on(tmp_path, train):
    record(RecordTruth(tmp_path), {}, train)
    (only,) = Truth.load(tmp_path / "truth/node-7-r1.json").batches
    trained, validated = (load_tokenizer(TINY)(texts).input_ids for texts in (TRAINED, VALIDATED))
    assert [each.ids for each in only] == trained
    assert sorted(Seen.load(RunFolder(tmp_path).seen("node-7")).records) == sorted(trained + validated)


def test_a_cache_serves_later_steps_and_rounds(tmp_path):
    mod, features = RecordTruth(tmp_path), []
    record(mod, {}, lambda model: features.append(cached(model, lambda out, _: out.pooler_output)))
    steps = [[1], [1], [0, 1]]
    record(mod, {}, lambda model: [model.classifier(features[0][rows]).sum().backward() for rows in steps])
    ids, found = (
        load_tokenizer(TINY)(TRAINED).input_ids,
        Truth.load(tmp_path / "truth/node-7-r1.json").batches,
    )
    assert [[each.ids for each in step] for step in found] == [[ids[row] for row in rows] for rows in steps]


def test_features_that_no_known_record_is_behind_leave_no_truth(tmp_path, caplog):
    def train(model):
        features = cached(model, lambda out, _: out[0].amax(1), grad=True)
        for _ in range(2):
            model.classifier(features).sum().backward()

    record(RecordTruth(tmp_path), {}, train)
    assert not (tmp_path / "truth/node-7-r1.json").exists()
    assert "cannot tell which records" in caplog.text


def test_a_round_without_a_backward_pass_has_no_truth(tmp_path):
    record(RecordTruth(tmp_path), {}, lambda model: loss(model, *VALIDATED))
    assert not (tmp_path / "truth/node-7-r1.json").exists()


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
