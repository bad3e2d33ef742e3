"""What an outsider sees of a run's final model."""

import pytest
import torch

from attacks.confirm import Confirm
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.attack.released import Released, noise_share, public_start
from fedsim.base.progress import untracked
from fedsim.store.sums import Sums
from fedsim.workflow.results import update_results
from tests.attacks.test_confirm import MEMBERS, OTHERS, REFERENCE
from tests.grid import serve
from tests.helpers import write_records

WORDS = "bert.embeddings.word_embeddings.weight"
ADAMW = {"upload": "weights", "training": {"optimizer": "adamw", "lr": 1e-3, "steps": 2}, "rounds": 2}


def released(folder):
    return CaptureFolder(folder.captures, observer=Released()).observations()


def test_each_client_gets_the_final_model_and_no_setting_or_random_first_value(tmp_path, monkeypatch):
    folder = serve(tmp_path, monkeypatch, **ADAMW, defenses=["lora"])
    first, second = released(folder)
    assert [(each.contributors, each.rounds) for each in (first, second)] == [
        (("a",), (1, 2)),
        (("b",), (1, 2)),
    ]
    assert (first.training.steps, first.training.lr, first.training.max_length) == (1, 1, 24)
    assert not first.defenses
    sums = Sums(folder.captures)
    torch.testing.assert_close(first.reply(), sums.last_weights(), atol=0, rtol=0)
    for name, tensor in first.weights().items():
        was_random = "lora_A" in name or name == "classifier.weight"
        assert torch.equal(tensor, (sums.last_weights() if was_random else sums.first_weights())[name])
        assert not torch.equal(sums.last_weights()[name], sums.first_weights()[name])


def test_a_new_head_starts_at_zero_where_nothing_else_was_trained_and_a_public_one_is_known():
    layer, head = "bert.encoder.layer.0.output.dense.weight", "classifier.weight"
    first = {layer: torch.randn(4, 4), head: torch.randn(2, 4), "classifier.bias": torch.zeros(2)}
    last = {name: tensor * (1 + 2e-7) if name == layer else tensor + 1 for name, tensor in first.items()}
    assert not public_start(first, last)[head].any()
    first["classifier.bias"] += 0.1
    assert torch.equal(public_start(first, last)[head], first[head])


def test_only_the_rows_of_used_tokens_change_under_weight_decay(tmp_path, monkeypatch):
    folder = serve(tmp_path, monkeypatch, **ADAMW, capture={"rounds": "all"})
    used = sum(each.view().update[WORDS].any(1) for each in CaptureFolder(folder.captures).observations())
    assert torch.equal(released(folder)[0].view().update[WORDS].any(1), used > 0)


@pytest.mark.parametrize("shape", [(64, 64), (8, 384), (256, 64)])
def test_the_singular_values_tell_the_share_of_noise(shape):
    torch.manual_seed(0)
    signal, noise = torch.randn(shape[0], 1) * torch.randn(shape[1]), torch.randn(shape)
    for share in (0, 0.1, 0.6, 1):
        update = share**0.5 * noise + (1 - share) ** 0.5 * signal / signal.std()
        assert 0.9 * share <= noise_share({"bert.layer.weight": update}) <= 1.3 * share + 0.1


@pytest.mark.parametrize("sigma", [0, 1])
def test_the_final_model_tells_its_records_unless_noise_hides_them(tmp_path, monkeypatch, sigma):
    clients = {"a": write_records(tmp_path / "a.jsonl", MEMBERS + OTHERS + REFERENCE)}
    job = {**ADAMW, "clients": clients, "task": "classification", "split": [1, 1, 0], "batch_size": 8}
    defenses = ["freeze_embeddings", {"name": "noise", "sigma": sigma}]
    folder = serve(tmp_path, monkeypatch, **job, defenses=defenses)
    captures = CaptureFolder(folder.captures, observer=Released())
    AttackRun("confirm", Confirm(), folder, captures, 0, torch.device("cpu")).run(untracked)
    (result,) = update_results(folder).attacks
    assert (result.update.observer, result.update.summed) == ("released", True)
    assert result.update.defenses == ["freeze_embeddings", "noise"]
    assert result.outcome.adaptive
    assert result.outcome.noise_share == pytest.approx(sigma, abs=0.03)
    assert result.leak == (None if sigma else "membership")
