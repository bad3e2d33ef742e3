import pytest
from scipy.stats import norm

from defenses.dp_sgd import DpSgd
from fedsim import Defense, Tuning
from fedsim.base.errors import RunError
from fedsim.base.plugins import installed_names, is_shipped
from fedsim.config.loading import load_config
from fedsim.defense.proof import account_fault, clipping_fault
from fedsim.defense.stacking import load_stack
from fedsim.scoring.ceiling import ceiling
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress
from fedsim.workflow.results import describe_progress
from tests.grid import DEFAULTS, run_job
from tests.helpers import entries

CLIPPING = "flwr.clientapp.mod:fixedclipping_mod"
ONE_CLIENT = {"clients": {"a": "builtin:medical"}, "gradient_canaries": False}


class Rewrites(Defense):
    def rewrite(self, record, generator):
        return record


class Vouched(Rewrites):
    keeps_guarantee = True


class ChangesLoss(Defense):
    def loss(self, loss, logits, labels):
        return loss


class HasTheLastWord(Defense):
    configures_last = True

    def configure(self, training, client):
        return training.replace(gradient=None)


class AddsLayers(Tuning):
    def prepare(self, model):
        pass


class Heir(DpSgd):
    pass


class BooksAndAddsNothing(Defense):
    reports_epsilon = True

    def configure(self, training, client):
        step = {"noise_multiplier": 10, "sample_rate": 1, "steps": 1, "history": [(10, 1, 1)]}
        client.book({"epsilon": 0.35, "delta": 1e-5, "accountant": "mine", **step})
        return training


def fixedclipping_mod(message, context, call_next):
    return call_next(message, context)


def own(name):
    return f"{__file__}:{name}"


def stack(*names):
    return load_stack(entries(names))


def central(noise, **server):
    server = {
        "strategy": "fedavg",
        "central_dp": {"noise_multiplier": noise, "clipping_norm": 1e-3},
        **server,
    }
    return {"upload": "weights", "server": server}


@pytest.mark.parametrize(
    "name", ["Rewrites", "ChangesLoss", "HasTheLastWord", "AddsLayers", "Heir", "fixedclipping_mod"]
)
def test_a_plug_in_that_reaches_the_records_voids_the_account(name):
    assert f"'{name}'" in account_fault(stack("dp_sgd", own(name)))


def test_what_cannot_reach_the_records_or_is_vouched_for_keeps_it():
    others = ["lora", "freeze_embeddings", "dropout", "local_steps", "guard", "prune", "quantize", CLIPPING]
    assert account_fault(stack(*others, own("Vouched"), "dp_sgd", "secure_aggregation")) is None


def test_every_shipped_defense_keeps_it():
    shipped = [name for name in installed_names("defense") if is_shipped("defense", name)]
    assert "biases_only" in shipped
    assert account_fault(stack(*shipped)) is None


def test_only_flowers_clipping_in_the_last_place_is_assured():
    assert clipping_fault(stack(own("Rewrites"), "noise", CLIPPING, "guard", "secure_aggregation")) is None
    assert clipping_fault(stack(CLIPPING, "quantize"))
    assert clipping_fault(stack(own("fixedclipping_mod")))
    assert clipping_fault(stack(own("fixedclipping_mod"), CLIPPING))


def test_a_clients_own_noise_holds_for_all_observers_over_the_ledger(tmp_path):
    settings = {**ONE_CLIENT, "defenses": ["dp_sgd"], "privacy_ledger": str(tmp_path / "ledger")}
    settings["batch_size"] = 16
    first, second = (run_job(tmp_path / name, **settings)["clients"][0] for name in "xy")
    account = second["privacy"]
    expected = {key: account[key] for key in ("epsilon", "delta", "unit")}
    expected["ceiling"] = ceiling([(1, account["sample_rate"], 2)])
    assert second["guarantees"] == dict.fromkeys(["server", "client", "released"], expected)
    assert first["guarantees"]["server"]["ceiling"] < expected["ceiling"]

    folder = RunFolder(tmp_path / "y")
    Progress.of(folder).model_copy(update={"finished": False}).save(folder.progress)
    (client,) = describe_progress(folder, load_config({**DEFAULTS, **settings}))["clients"]
    assert (client.guarantees, client.no_guarantee) == ({}, "the training did not finish")


def test_central_noise_counts_twice_the_norm_and_each_clients_rounds_and_leaves_the_server_out(tmp_path):
    results = run_job(tmp_path / "run", defenses=[CLIPPING], rounds=5, **central(4, clients_per_round=1))
    for client in results["clients"]:
        rounds = sum(client["name"] in each["replies"] for each in results["rounds"])
        assert 0 < rounds < 5
        assert list(client["guarantees"]) == ["client", "released"]
        exact = 100 * norm.cdf(2 * rounds**0.5 / 4 - norm.ppf(0.99))
        assert exact <= client["guarantees"]["released"]["ceiling"] <= exact + 0.011


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"defenses": [{"name": "dp_sgd", "noise_multiplier": 0}]}, "unbounded"),
        ({"defenses": [own("Heir")]}, "keeps_guarantee"),
        ({"defenses": [CLIPPING], **central(0)}, "no noise"),
        ({"defenses": [CLIPPING, "noise"], **central(4)}, "not the last"),
    ],
)
def test_a_run_says_why_it_has_no_guarantee(tmp_path, settings, reason):
    (client,) = run_job(tmp_path / "run", **ONE_CLIENT, **settings)["clients"]
    assert client["guarantees"] == {}
    assert reason in client["no_guarantee"]


def test_a_floor_refutes_an_account_that_nobody_vouched_for(tmp_path):
    job = {**ONE_CLIENT, "batch_size": 150, "attacks": ["confirm"], "observers": ["server"], "control": False}
    with pytest.raises(RunError, match=r"claim of client 'a' is false: it claims a ceiling of 1\.3"):
        run_job(tmp_path / "run", **job, defenses=["freeze_embeddings", own("BooksAndAddsNothing")])


def test_training_on_from_an_earlier_runs_model_proves_nothing(tmp_path):
    job = {**ONE_CLIENT, "split": [1, 0, 0], "capture": {"rounds": []}}
    run_job(tmp_path / "first", **job)
    again = {**job, "model": str(tmp_path / "first/model"), "defenses": ["biases_only", "dp_sgd"]}
    (client,) = run_job(tmp_path / "second", **again)["clients"]
    assert not client["guarantees"]
    assert "earlier run's model" in client["no_guarantee"]
