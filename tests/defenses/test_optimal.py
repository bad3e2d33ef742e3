import pytest
import torch

from benchmarks.optimal import traces_at_equal_cost
from defenses._optimal import calibration
from defenses.optimal_dp_sgd import OptimalDpSgd
from defenses.optimal_noise import OptimalNoise
from defenses.optimal_prune import OptimalPrune
from fedsim import InputError, check_defense
from fedsim.data.encoding import encode
from fedsim.training.batches import Batch
from tests.experiments.plain import flat, plain_gradient
from tests.experiments.running import observations
from tests.grid import run_job
from tests.helpers import RECORDS, attack, capture, model_plan, observe

WORDS = "bert.embeddings.word_embeddings.weight"


def test_at_equal_cost_they_leave_less_information_than_the_plain_ones():
    plan = model_plan()
    model = plan.build().eval()
    records = encode(RECORDS, plan.tokenizer(), task=plan.task, labels=plan.labels, max_length=32)
    left = traces_at_equal_cost(plan, model, [Batch.of([record], model) for record in records], probes=10)
    assert left["optimal noise, private batch"] <= 0.5
    assert left["optimal pruning, private batch"] < left["magnitude pruning"]


@pytest.mark.parametrize("defense", [OptimalNoise(), OptimalDpSgd(), OptimalPrune()], ids=repr)
def test_the_contract(defense):
    assert check_defense(defense) is None


def test_public_noise_is_what_the_attacker_is_told_and_the_same_for_any_batch(tmp_path):
    for name, records in (("one", RECORDS[:1]), ("other", RECORDS[1:])):
        folder = capture(tmp_path / name, records, defenses=[{"name": "optimal_noise", "sigma": 0.01}])
        observation = observe(folder)
        view, true = observation.view(), plain_gradient(folder.path, observation)
        for key in (key for key in true if true[key].numel() > 10_000):
            whitened = (view.update[key] - true[key]) / (view.noise[key] * view.noise_shape(key))
            assert float(whitened.std()) == pytest.approx(1, rel=0.05)
        assert min(float((view.noise[key] * view.noise_shape(key)).min()) for key in true) >= 0.00099


def test_attacks_allow_for_uneven_noise_and_say_where_they_cannot(tmp_path):
    folder = capture(tmp_path, defenses=[{"name": "optimal_noise", "sigma": 1e-4}])
    assert attack(folder, "token_set")["token_precision"] == 100
    row = attack(folder, "lamp", steps=100, init_draws=4, move_candidates=0, knowledge=["labels", "lengths"])
    assert row["adaptive"]
    assert row["rouge1"] > 50
    assert "noise that differs from entry to entry" in attack(folder, "untangle")["weaknesses"]


def test_only_the_private_form_has_a_mask_that_follows_the_batch_and_it_says_so(tmp_path):
    masks, name = {}, "bert.encoder.layer.0.output.dense.weight"
    for form in ("public", "private_batch"):
        found = run_job(
            tmp_path / form, defenses=[{"name": "optimal_prune", "calibration": form, "cost": 0.5}]
        )
        masks[form] = [each.reply()[name] == 0 for each in observations(tmp_path / form).values()]
        assert any("reveal that batch" in warning for warning in found["warnings"]) == (form != "public")
    assert 0 < masks["public"][0].float().mean() < 1
    assert torch.equal(*masks["public"])
    assert not torch.equal(*masks["private_batch"])


def test_the_clamp_holds_and_no_epsilon_is_claimed(tmp_path):
    defense = {"name": "optimal_dp_sgd", "threshold": 1e-3, "sigma": 1e-9}
    found = run_job(tmp_path / "run", defenses=["lora", defense])
    assert float(flat(observations(tmp_path / "run")["a"].reply()).abs().max()) == pytest.approx(
        1e-3, rel=1e-3
    )
    assert [client["privacy"] for client in found["clients"]] == [None, None]


def test_calibration_is_cached_on_disk_by_its_text(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIM_CACHE", str(tmp_path))
    text = tmp_path / "public.txt"
    text.write_text("the weather is mild today\nprices rose again in march\n")
    first = calibration.calibrate(model_plan(), str(text), 2).ratio(WORDS)
    calibration._cached.cache_clear()
    monkeypatch.setattr(calibration, "_measure", lambda *_: 1 / 0)
    assert torch.equal(calibration.calibrate(model_plan(), str(text), 2).ratio(WORDS), first)
    text.write_text("another text altogether\n")
    with pytest.raises(ZeroDivisionError):
        calibration.calibrate(model_plan(), str(text), 2)


def test_missing_public_text_is_named_before_the_run(tmp_path):
    with pytest.raises(InputError, match=r"absent\.txt"):
        run_job(tmp_path / "run", defenses=[{"name": "optimal_noise", "text": "absent.txt"}])
