"""Gradient canaries, under an honest dp_sgd and under broken ones."""

import json

import pytest
import torch

from defenses.dp_sgd import DpSgd
from fedsim import Client, InputError, RunError, Training
from fedsim.client.canaries import plant, train_round
from fedsim.config.loading import load_config
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from fedsim.store.canaries import CanaryEvidence
from fedsim.store.truth import Truth
from fedsim.workflow.reporting import report_on
from tests.experiments.plain import flat
from tests.grid import DEFAULTS, InProcessGrid, run_job
from tests.helpers import ROOT, final_weights

BROKEN = ROOT / "tests/defenses/broken_dp.py"
JOB = {"clients": {"a": "builtin:medical"}, "batch_size": 4, "rounds": 2, "split": [1, 0, 0]}


def test_coins_are_fair_and_canaries_are_drawn_and_clipped_as_records_are():
    evidence = plant(4000, seed=0)
    defense = DpSgd(noise_multiplier=0, max_grad_norm=3)
    train_round(evidence, defense.configure(Training(batch_size=6, steps=2), Client("a", 60)), 60, 1, seed=0)
    assert evidence.included.double().mean() == pytest.approx(0.5, abs=0.03)
    assert evidence.tally.hits == pytest.approx(2000 * 0.1 * 2, rel=0.15)
    assert evidence.tally.missed == pytest.approx(0.9**2)
    assert evidence.tally.signal / evidence.tally.hits == pytest.approx(3 / 6)
    assert evidence.tally.noise == 0


def test_a_claim_for_people_is_refuted_if_their_records_are_clipped_apart(tmp_path):
    (tmp_path / "a.csv").write_text(
        "mrn,text,label\n" + "".join(f"{n // 2},note {n},{n % 2}\n" for n in range(16))
    )
    job = {
        **JOB,
        "task": "classification",
        "clients": {"a": {"path": str(tmp_path / "a.csv"), "person": "mrn"}},
    }
    with pytest.raises(RunError, match="but its canaries"):
        run_job(tmp_path / "run", defenses=["biases_only", f"{BROKEN}:ByRecord"], **job)


def test_an_honest_run_passes_and_is_the_same_as_without_canaries(tmp_path, capsys):
    job = {**JOB, "defenses": ["lora", {"name": "dp_sgd", "target_epsilon": 8}], "capture": {"rounds": [2]}}
    (client,) = run_job(tmp_path / "with", **job)["clients"]
    privacy = client["privacy"]
    assert 0.5 < privacy["epsilon_lower_bound"] < privacy["canaries"]["ceiling"]
    assert privacy["canaries"]["noise_multiplier"] == pytest.approx(privacy["noise_multiplier"], rel=0.1)
    assert f"at least {privacy['epsilon_lower_bound']:.3g}" in " ".join(capsys.readouterr().out.split())
    assert f">{privacy['epsilon_lower_bound']:.3g}<" in (tmp_path / "with/report.html").read_text()

    (bare,) = run_job(tmp_path / "without", **job, gradient_canaries=False)["clients"]
    assert bare["privacy"] == {**privacy, "epsilon_lower_bound": None, "canaries": None}
    runs = [tmp_path / "with", tmp_path / "without"]
    assert torch.equal(*(flat(final_weights(run)) for run in runs))
    first, second = (Truth.load(run / "truth/a-r2.json").batches for run in runs)
    assert first == second


@pytest.mark.parametrize("fault", ["Unclipped", "Quiet"])
def test_a_bound_above_the_claim_fails_the_run(tmp_path, fault):
    with pytest.raises(RunError, match=r"claim of client 'a' is false: .* canaries show at least") as error:
        run_job(tmp_path, **JOB, defenses=["lora", f"{BROKEN}:{fault}"])
    assert "--resume" not in str(error.value)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["status"] == "failed"
    report_on(tmp_path, redact=True)
    assert "is false: it booked" in (tmp_path / "redacted/report.html").read_text()
    privacy = results["clients"][0]["privacy"]
    assert privacy["epsilon_lower_bound"] > privacy["epsilon"]


def test_a_claim_above_the_bounds_ceiling_is_refuted_by_the_noise(tmp_path):
    with pytest.raises(RunError, match="is false: it booked epsilon 8 for a noise multiplier"):
        run_job(
            tmp_path, **JOB, defenses=["lora", {"name": f"{BROKEN}:Quiet", "target_epsilon": 8, "share": 0.7}]
        )


def test_a_repeated_round_shows_the_canaries_once(tmp_path):
    class LosesTheReply(InProcessGrid):
        def deliver(self, message):
            reply = super().deliver(message)
            if message.metadata.message_type == "train":
                raise RunError("on purpose")
            return reply

    job = {**JOB, "rounds": 1, "defenses": ["lora", "dp_sgd"], "gradient_canaries": 200}
    with pytest.raises(RunError, match="on purpose"):
        run_job(tmp_path, LosesTheReply, **job)
    run_job(tmp_path, resume=True, **job)
    tally = CanaryEvidence.load(tmp_path / "state/canaries/a.safetensors").tally
    assert tally.hits + tally.blanks == 200


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"defenses": [f"{BROKEN}:NeedsTheModel"]}, "its gradient function raised AttributeError"),
        ({"defenses": ["noise"], "gradient_canaries": 500}, "it reports no epsilon"),
    ],
)
def test_a_client_that_can_have_none_is_warned_of(settings, cause):
    plan = plan_run(load_config({**DEFAULTS, **JOB, **settings}), Launch())
    assert plan.clients[0].canaries.number == 0
    assert any(f"no gradient canaries, because {cause}" in warning for warning in plan.warnings)


@pytest.mark.parametrize("count", [1, -5, 10**9, 100.5, "many"])
def test_a_senseless_count_is_refused(count):
    with pytest.raises(InputError, match="true, false, or a number from 100"):
        load_config({"gradient_canaries": count})
