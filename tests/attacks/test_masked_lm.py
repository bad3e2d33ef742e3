"""Masked-LM training, whose masks the server does not know and whose head shares the word table."""

import pytest
import torch
import transformers
from flwr.app import Context, Message, RecordDict

from attacks._engine.tokens import leaked_tokens
from fedsim import InputError, RecordTruth
from fedsim.attack.observation import CaptureFolder
from fedsim.data.encoding import IGNORED, Encoded, as_given
from fedsim.data.synthetic import generate
from fedsim.foreign.declared import Declared
from fedsim.foreign.recorder import Recorder
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.store.truth import read_truth
from fedsim.training.batches import Batch
from tests.fedsim.models.untrained import untrained
from tests.grid import run_job
from tests.helpers import RECORDS, TINY, attack, capture, observe, train_message

MASK = 103


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return capture(tmp_path_factory.mktemp("run"), RECORDS[:3], task="mlm")


def test_masks_are_drawn_as_for_bert():
    record = Encoded([101, *range(2000, 2100), 102], [], [])
    drawn = as_given([record] * 200, load_tokenizer(TINY), "mlm", seed=0)
    ids, labels = (torch.tensor([getattr(each, field) for each in drawn]) for field in ("ids", "labels"))
    chosen = labels != IGNORED
    assert chosen.sum(1).unique().tolist() == [15]
    assert not chosen[:, [0, -1]].any()
    assert labels.where(chosen, ids).unique(dim=0).tolist() == [record.ids]
    assert (ids == MASK)[chosen].float().mean() == pytest.approx(0.8, abs=0.03)
    assert (ids == labels)[chosen].float().mean() == pytest.approx(0.1, abs=0.03)


def test_the_update_is_transformers_own_gradient_for_the_tokens_that_the_truth_says_were_given(folder):
    model = transformers.AutoModelForMaskedLM.from_pretrained(TINY)
    batch = Batch.of([each.encoded() for each in read_truth(folder, ["a"], 1).records], model)
    model(batch.ids, batch.mask, labels=batch.labels).loss.backward()
    expected = {name: tensor.grad for name, tensor in model.named_parameters()}
    torch.testing.assert_close(observe(folder).update(), expected, atol=1e-4, rtol=1e-3)


def test_the_inputs_are_told_from_the_softmaxs_part(folder):
    view, records = observe(folder).view(), read_truth(folder, ["a"], 1).records
    assert view.update[view.family.word_table].any(1).all()
    assert set(leaked_tokens(view, True).indices.tolist()) == {
        token for each in records for token in each.given
    }
    row = attack(folder, "token_set")
    assert row["token_recovery"] == 100
    assert row["token_precision"] == 100


def test_untangle_is_scored_against_the_tokens_that_were_given(folder):
    row = attack(folder, "untangle")
    assert row["exact"] == 100
    assert row["proven"]
    assert row["token_recovery"] < 100


def test_gradient_matching_says_why_it_does_not_apply(folder):
    assert "a label is any word" in attack(folder, "tag", steps=1)["reason"]


@pytest.mark.parametrize("kind", ["modernbert", "distilbert", "albert"])
def test_other_families_leak_their_tokens_too(tmp_path, kind):
    folder = capture(tmp_path / "run", RECORDS[:2], task="mlm", model=untrained(tmp_path, kind, 64))
    row = attack(folder, "token_set")
    assert row["token_recovery"] == 100
    assert row["token_precision"] == 100


def test_unlabelled_notes_are_confirmed_after_several_steps_with_unknown_masks(tmp_path):
    (tmp_path / "notes.txt").write_text("\n".join(each.text for each in generate("medical", "en").train[:60]))
    found = run_job(
        tmp_path / "run",
        task="mlm",
        clients={"a": str(tmp_path / "notes.txt")},
        split=[1, 0, 1],
        upload="weights",
        training={"optimizer": "adamw", "lr": 1e-4, "epochs": 1},
        batch_size=15,
        max_length=40,
        rounds=2,
        capture={"rounds": [2]},
        attacks=["confirm"],
        observers=["server"],
    )
    assert found["verdicts"][0]["verdict"] == "leaks"
    assert found["utility"]["test"] > 0
    (observation,) = CaptureFolder(RunFolder(tmp_path / "run").captures).observations()
    trained = observation.weights()["bert.embeddings.word_embeddings.weight"]
    assert torch.equal(observation.model().get_output_embeddings().weight, trained)


def test_a_checkpoint_without_a_head_is_warned_of_and_labels_are_refused(tmp_path):
    job = {"task": "mlm", "model": untrained(tmp_path, "bert"), "split": [1, 0, 0], "defenses": ["dp_sgd"]}
    assert any("no masked-LM head" in each for each in run_job(tmp_path / "run", **job)["warnings"])
    with pytest.raises(InputError, match="Drop `labels`"):
        run_job(tmp_path / "other", labels=["a", "b"], **job)


def test_someone_elses_masked_lm_is_audited_from_its_state_dict(tmp_path):
    tokenizer, model = load_tokenizer(TINY), transformers.AutoModelForMaskedLM.from_pretrained(TINY).eval()
    recorder = Recorder(
        model, tokenizer, Declared(batch_size=2, steps=1, optimizer="sgd", lr=1.0, dropout=False)
    )
    folder = recorder.open(tmp_path / "run")
    sent = recorder.sent(1, {name: tensor.clone() for name, tensor in model.state_dict().items()})
    # This seed masks something in both records. One without a mask leaves no gradient.
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3, seed=3)
    encoded = [tokenizer(each.text) for each in RECORDS[:2]]

    def train(message, context):
        batch = collator(encoded)
        assert (batch["labels"] != IGNORED).any(1).all()
        model(**batch).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        return Message(RecordDict(), reply_to=message)

    message = train_message(RecordDict())
    message.metadata.group_id = "1"
    RecordTruth(folder.path)(message, Context(1, 7, {}, RecordDict(), {}), train)
    recorder.keep([recorder.describe({"node-7": 2}, sent, model.state_dict())])
    assert [each.ids for each in read_truth(folder, ["node-7"], 1).records] == [
        each.input_ids for each in encoded
    ]
    assert attack(folder, "token_set")["token_recovery"] == 100
    assert attack(folder, "untangle")["rougeL"] > 80
