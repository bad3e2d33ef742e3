"""What is refused before Ray starts."""

import subprocess
import sys

import pytest

import fedsim
from fedsim.config.loading import load_config
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from tests.helpers import ROOT, TINY

BASE = {"model": TINY, "attacks": [], "clients": {"a": "builtin:medical"}}
LOCAL_DP = {
    "name": "flwr.clientapp.mod:LocalDpMod",
    "clipping_norm": 1,
    "sensitivity": 1,
    "epsilon": 1,
    "delta": 1e-5,
}


def own(*defenses):
    return {"a": {"path": "builtin:medical", "defenses": list(defenses)}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attacks": ["lampp"]}, "Unknown attack 'lampp'. Did you mean 'lamp'"),
        ({"attacks": [{"name": "dlg", "step": 1}]}, "Did you mean 'steps'"),
        ({"attacks": [{"name": "dlg", "knowledge": ["text"]}]}, "'labels' or 'lengths'"),
        ({"attacks": ["defenses.prune:Prune"]}, "not a subclass of fedsim.Attack"),
        ({"defenses": ["pruning"]}, "Did you mean 'prune'"),
        ({"defenses": [{"name": "prune", "ratio": 1.5}]}, "ratio cannot be 1.5"),
        ({"defenses": ["absent.py:Mine"]}, "There is no file"),
        ({"defenses": ["math:sqrt"]}, "nor a Flower mod"),
        ({"defenses": ["dp_sgd", "dp_sgd"]}, "listed twice"),
        ({"defenses": ["lora", "freeze_embeddings"]}, "Drop freeze_embeddings"),
        ({"defenses": ["freeze_embeddings", "lora"]}, "lora decides whether embeddings train"),
        ({"defenses": [{"name": "lora", "target_modules": ["query", "vlaue"]}]}, "Did you mean 'value'"),
        ({"defenses": [{"name": "dp_sgd", "noise_multiplier": 1, "target_epsilon": 1}]}, "not both"),
        ({"defenses": [{"name": "dp_sgd", "target_epsilon": 0.1}]}, "Set `accountant: prv`"),
        ({"defenses": [{"name": "dp_sgd", "max_epsilon": 0.01}]}, "past max_epsilon"),
        ({"defenses": [LOCAL_DP]}, "would corrupt a gradient"),
        ({"defenses": [{**LOCAL_DP, "epsilom": 1}], "upload": "weights"}, "Did you mean 'epsilon'"),
        ({"defenses": ["flwr.clientapp.mod:fixedclipping_mod"], "upload": "weights"}, "server.central_dp"),
        ({"defenses": ["local_steps"], "upload": "weights", "training": {"epochs": 1}}, "Keep one"),
        ({"clients": own("lora")}, "all clients share"),
        ({"clients": {"a": "absent.jsonl"}}, "absent.jsonl"),
        ({"upload": "weights", "server": {"strategy": "fedsgd"}}, "needs `upload: gradients`"),
        ({"model": "./absent"}, "no model folder"),
        ({"model": "not a model"}, "Cannot load the model 'not a model'"),
        ({"defenses": ["secure_aggregation"]}, "two clients or more"),
        ({"defenses": ["secure_aggregation", "noise"]}, "List 'secure_aggregation' last"),
        ({"clients": own("secure_aggregation")}, "all clients share"),
        ({"server": {"clients_per_round": 2}}, "only 1 clients"),
        ({"ray": {"address": "ray://127.0.0.1:1"}}, "HOST:PORT"),
        ({"rounds": 10**5, "capture": {"rounds": list(range(1, 10**5))}}, "of disk.*lower capture.rounds"),
        ({"max_length": 600}, "at most 512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_refused_and_nothing_is_written(tmp_path, changes, message):
    with pytest.raises(fedsim.InputError, match=message):
        fedsim.run({**BASE, **changes}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_that_memory_cannot_hold_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.planning.needs.memory_limit", lambda: 4 << 30)
    clients = {"a": {"path": "builtin:medical", "partition": 200}}
    with pytest.raises(fedsim.InputError, match=r"of memory.*Lower.*clients_per_round"):
        fedsim.run({**BASE, "clients": clients}, tmp_path / "run")


def test_a_clients_list_replaces_all_but_the_tunings():
    clients = {**own("clip"), "b": "builtin:legal"}
    plan = plan_run(load_config({**BASE, "clients": clients, "defenses": ["prune", "lora"]}), Launch())
    assert [[each.name for each in client.stack] for client in plan.clients] == [
        ["lora", "clip"],
        ["prune", "lora"],
    ]


def test_a_local_file_is_not_passed_over_for_a_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "defenses").mkdir()
    (tmp_path / "defenses/noise.py").write_text((ROOT / "defenses/noise.py").read_text() + "# Edited.")
    with pytest.raises(fedsim.InputError, match="belongs to both"):
        fedsim.run({**BASE, "defenses": ["noise"]})


def test_runs_on_one_ledger_draw_apart_even_if_none_has_spent_yet(tmp_path):
    settings = {**BASE, "defenses": ["dp_sgd"], "privacy_ledger": str(tmp_path / "ledger")}
    plan, seeds = plan_run(load_config(settings), Launch()), set()
    for name in ("first", "second", "third"):
        folder = RunFolder.create(tmp_path / name)
        plan.save(folder)
        stored = ClientPlan.load(folder.client_plan(0))
        seeds.add(stored.private_seed)
    assert len(seeds) == 3
    # The trial step of planning is not booked.
    assert fedsim.Client("a", 9, memory_file=stored.memory_file).recall("privacy") is None


OWN_GRADIENT = """
from fedsim import Defense

class Own(Defense):
    notes: str = ""
    title: str = ""
    file_options = ("notes",)

    def configure(self, training, client):
        return training.replace(gradient=lambda model, batch, generator: model.no_such_layer)
"""


def test_a_gradient_function_that_cannot_run_is_refused_before_the_run(tmp_path):
    (tmp_path / "own.py").write_text(OWN_GRADIENT)
    with pytest.raises(fedsim.InputError, match=r"under Own: a trial step raised AttributeError"):
        fedsim.run({**BASE, "defenses": [f"{tmp_path}/own.py:Own"]}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_files_that_a_plug_in_declares_are_relative_to_the_config(tmp_path):
    (tmp_path / "own.py").write_text(OWN_GRADIENT)
    (tmp_path / "job.yaml").write_text(
        "defenses: [{name: 'own.py:Own', notes: a.txt, title: a.txt}, {name: optimal_noise, text: b.txt}]"
    )
    own, optimal = load_config(tmp_path / "job.yaml").defenses
    assert own.options == {"notes": str(tmp_path / "a.txt"), "title": "a.txt"}
    assert optimal.options == {"text": str(tmp_path / "b.txt")}


def test_truncation_and_unknown_tokens_are_warned_of():
    warnings = " ".join(
        plan_run(load_config({**BASE, "language": "zh", "max_length": 16}), Launch()).warnings
    )
    assert "truncated" in warnings
    assert "[UNK]" in warnings


def test_attacks_scoring_and_defenses_load_neither_flower_nor_ray():
    code = (
        "import sys, fedsim.scoring.results, fedsim.attack.contract, attacks.lamp, attacks.untangle, "
        "defenses.dp_sgd, defenses.prune, defenses.lora; print(sorted({'flwr', 'ray'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout
        == "[]\n"
    )


def test_every_public_name_exists():
    assert all(getattr(fedsim, name) for name in fedsim.__all__)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server": {"min_clients": 3}}, "a round asks only 2 clients"),
        ({"server": {"min_clients": 1}, "defenses": ["secure_aggregation"]}, "Raise server.min_clients"),
    ],
)
def test_min_clients_must_fit_the_round(settings, message):
    with pytest.raises(fedsim.InputError, match=message):
        plan_run(
            load_config({**BASE, "clients": dict.fromkeys("ab", "builtin:medical"), **settings}), Launch()
        )
