"""Encoders other than BERT, as small untrained models."""

import numpy as np
import pytest
import torch

from attacks.lamp import Lamp
from attacks.untangle.chains.rounding import chains
from attacks.untangle.encoder import Encoder
from fedsim.data.records import Record
from fedsim.models.families import families, family_of
from tests.attacks.test_engine import assert_agree, assert_only_the_truth_fits, set_up
from tests.attacks.test_untangle_stages import draft_of
from tests.fedsim.models.test_families import built
from tests.fedsim.models.untrained import untrained
from tests.helpers import RECORDS, attack, capture

KINDS = [family.model_types[0] for family in families() if family.prefix != "bert" and not family.is_causal]


@pytest.mark.parametrize("kind", KINDS)
def test_the_engine_and_token_set_cover_it(tmp_path, kind):
    folder = capture(tmp_path / "run", RECORDS[:2], model=untrained(tmp_path, kind, 32), dropout=0.1)
    assert_agree(*set_up(folder, Lamp()))
    assert attack(folder, "token_set")["token_recovery"] == 100


@pytest.mark.parametrize("kind", KINDS)
def test_the_true_batch_matches_its_gradient(tmp_path, kind):
    folder = capture(tmp_path / "run", RECORDS[:2], model=untrained(tmp_path, kind, 32))
    assert_only_the_truth_fits(folder, "l2", tolerance=5e-5, margin=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_flat_encoder_computes_what_the_model_does(kind):
    model, seen = built(kind, num_hidden_layers=4), []
    records = [torch.randint(2, 20, (length,)).tolist() for length in (14, 5)]
    for path in {family_of(model.config).layer(depth).contract for depth in range(4)}:
        model.get_submodule(path).register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0][0]))
    for ids in records:
        model(torch.tensor([ids]))
    expected = [torch.cat(own) for own in zip(seen[:3], seen[4:7], strict=True)]
    encoder, draft = Encoder(model, 3), draft_of(records)
    flat = encoder.run(draft.tokens, draft.positions, draft.owners)
    torch.testing.assert_close(flat.activations, expected, atol=1e-5, rtol=1e-4)
    tried = list(encoder.try_out(draft.tokens, torch.arange(draft.size), flat))
    torch.testing.assert_close(tried, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["roberta", "distilbert"])
def test_untangle_certifies_both_records(tmp_path, kind):
    row = attack(capture(tmp_path / "run", RECORDS[:2], model=untrained(tmp_path, kind, 128)), "untangle")
    assert row["certified"] == [True, True]
    assert row["exact"] == 100


@pytest.mark.parametrize("kind", KINDS)
def test_untangle_and_confirm_cover_it(tmp_path, kind):
    model = untrained(tmp_path, kind, 128, num_hidden_layers=4)
    folder = capture(tmp_path / "run", RECORDS[:2], model=model)
    row = attack(folder, "untangle")
    # Untrained rotary attention hardly tells one order from another.
    assert row["rougeL"] >= (85 if kind == "modernbert" else 100)
    assert row["proven"]
    assert attack(folder, "confirm")["membership"]["auc"] == 1


@pytest.mark.parametrize("texts", [["asthma"], ["no complaints"] * 3, ["no", "no no no no"]], ids=str)
def test_chaining_copes_with_short_and_repeated_records(tmp_path, texts):
    model = untrained(tmp_path, "deberta-v2", 128, num_hidden_layers=4)
    row = attack(
        capture(tmp_path / "run", [Record(each, "legal") for each in texts], model=model), "untangle"
    )
    assert row["best_rougeL"] == 100
    assert {text for text, sure in zip(row["texts"], row["certified"], strict=True) if sure} <= set(texts)


def test_without_positions_or_feed_forward_gradients_the_tokens_still_come_back(tmp_path):
    lora = {"name": "lora", "train_embeddings": True}
    row = attack(
        capture(tmp_path / "run", model=untrained(tmp_path, "modernbert"), defenses=[lora]), "untangle"
    )
    assert row["token_recovery"] == 100
    assert "in no order" in row["notes"][-1]


def test_untangle_names_an_architecture_that_it_does_not_know(tmp_path):
    row = attack(capture(tmp_path / "run", model=untrained(tmp_path, "roformer", 32)), "untangle")
    assert row["status"] == "not_applicable"
    assert "roformer" in row["reason"]


def test_a_ring_without_a_start_is_cut_into_a_record_and_an_idle_slot_stays_out():
    scores = np.zeros((7, 7))
    for slot, follower, score in (
        (0, 1, 5),
        (1, 2, 3),
        (2, 0, 9),
        (3, 4, 5),
        (4, 5, 5),
        (5, 3, 3),
        (6, 6, 5),
    ):
        scores[slot, follower] = score
    scores[1, 3] = scores[5, 2] = 2
    assert chains(scores, np.array([0])) == [[0, 1, 3, 4, 5, 2]]
