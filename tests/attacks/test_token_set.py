import pytest

from tests.helpers import RECORDS, attack, capture

NOISE = {"name": "noise", "sigma": 1e-6}


@pytest.mark.parametrize(
    "defenses",
    [
        [],
        [{"name": "prune", "ratio": 0.9}],
        [NOISE],
        [{**NOISE, "distribution": "laplace"}],
        [NOISE, {"name": "prune", "ratio": 0.5}],
        [{"name": "prune", "ratio": 0.5}, NOISE],
        [{"name": "clip", "max_norm": 0.1}, NOISE],
        [{"name": "quantize", "bits": 1}],
        [{"name": "quantize", "bits": 8}],
    ],
    ids=str,
)
def test_the_tokens_come_back(tmp_path, defenses):
    row = attack(capture(tmp_path, RECORDS, defenses=defenses), "token_set")
    assert row["token_recovery"] == 100
    assert row["token_precision"] >= 90
    assert (row["adaptive"], row["rougeL"]) == (True, None)


def test_faint_noise_defeats_only_the_published_attack(tmp_path):
    row = attack(capture(tmp_path, RECORDS, defenses=[NOISE]), "token_set", adaptive=False)
    assert row["token_precision"] < 5
    assert (row["adaptive"], row["not_allowed_for"]) == (False, ["noise"])


def test_overwhelming_noise_yields_next_to_no_tokens(tmp_path):
    row = attack(capture(tmp_path, RECORDS, defenses=[{"name": "noise", "sigma": 10}]), "token_set")
    assert len(row["texts"][0].split()) <= 2
    assert "below the noise" in row["notes"][0]


def test_frozen_embeddings_are_not_a_score_of_zero(tmp_path):
    row = attack(capture(tmp_path, defenses=["freeze_embeddings"]), "token_set")
    assert (row["status"], row["token_recovery"]) == ("not_applicable", None)
    assert "not trained" in row["reason"]
