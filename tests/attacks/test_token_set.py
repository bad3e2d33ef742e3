import pytest
import torch

from attacks._engine.lengths import longest_record
from attacks._engine.tokens import leaked_tokens
from defenses.noise import Noise
from fedsim import View
from fedsim.models.families.bert import Bert
from tests.helpers import RECORDS, attack, capture

WORDS, POSITIONS = Bert().word_table, Bert().position_table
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
        [NOISE, {"name": "clip", "max_norm": 1e-3}],
        [{"name": "quantize", "bits": 1}],
        [{"name": "quantize", "bits": 8}],
    ],
    ids=str,
)
def test_the_tokens_come_back(tmp_path, defenses):
    row = attack(capture(tmp_path, RECORDS, defenses=defenses), "token_set")
    assert row["token_recovery"] == 100
    assert row["token_precision"] >= 90
    assert row["adaptive"] is True
    assert row["rougeL"] is None


@pytest.mark.parametrize("defense", [{"name": "clip", "max_norm": 0.001}, {"name": "quantize", "bits": 1}])
def test_adamws_decay_hides_nothing_once_it_is_rescaled(tmp_path, defense):
    folder = capture(tmp_path, RECORDS, defenses=[defense], upload="weights", optimizer="adamw")
    row = attack(folder, "token_set")
    assert (row["token_recovery"], row["token_precision"]) == (100, 100)


def test_a_clean_update_may_use_most_of_the_vocabulary():
    gradient = torch.randn(100, 16, generator=torch.Generator().manual_seed(0))
    gradient[:10] = 0
    assert sorted(leaked_tokens(View({WORDS: gradient}), True).indices.tolist()) == list(range(10, 100))


def test_heavy_tails_do_not_lengthen_a_record():
    gradient, noise = torch.zeros(512, 128), Noise(sigma=0.01, distribution="laplace")
    gradient[:12] = 1
    for seed in range(20):
        noisy = noise.protect({POSITIONS: gradient}, torch.Generator().manual_seed(seed))
        assert longest_record(noise.allow_for(View(noisy)), 0, True) == 12


def test_faint_noise_defeats_only_the_published_attack(tmp_path):
    row = attack(capture(tmp_path, RECORDS, defenses=[NOISE]), "token_set", adaptive=False)
    assert row["token_precision"] < 5
    assert row["adaptive"] is False
    assert row["not_allowed_for"] == ["noise"]


def test_overwhelming_noise_yields_next_to_no_tokens(tmp_path):
    row = attack(capture(tmp_path, RECORDS, defenses=[{"name": "noise", "sigma": 10}]), "token_set")
    assert len(row["texts"][0].split()) <= 2
    assert "below the noise" in row["notes"][0]


def test_frozen_embeddings_are_not_a_score_of_zero(tmp_path):
    row = attack(capture(tmp_path, defenses=["freeze_embeddings"]), "token_set")
    assert (row["status"], row["token_recovery"]) == ("not_applicable", None)
    assert "not trained" in row["reason"]
