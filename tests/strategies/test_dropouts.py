"""`server.min_clients`: a round goes on with those who answered, and says who they were."""

import psutil
import pytest
from flwr.app import Error, Message
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage

from fedsim import RunError
from fedsim.store.results import Results
from tests.experiments.plain import flat
from tests.experiments.running import (
    command_line,
    is_alive,
    observations,
    results,
    started,
    wait_until,
    write_config,
)
from tests.fedsim.runtime.test_survival import RESUME, TRAPS, hanging
from tests.grid import InProcessGrid, run_job
from tests.helpers import final_weights

CLIENTS = {"a": "builtin:medical", "b": "builtin:legal", "c": "builtin:resume"}
JOB = {"clients": CLIENTS, "batch_size": 1, "split": [1, 0, 0], "defenses": ["freeze_embeddings"]}
SECURE = {**JOB, "defenses": ["freeze_embeddings", "secure_aggregation"], "server": {"min_clients": 2}}
RAISES = """
def fails(message, context, call_next):
    call_next(message, context)
    raise ValueError("of Mira")
"""


def losing(stage=None, nodes=(3,)):
    """Client b answers at `stage`, but that reply and all later ones are lost."""

    class Lossy(InProcessGrid):
        lost = False

        def deliver(self, message):
            asked = message.content.config_records.get(RECORD_KEY_CONFIGS, {}).get(Key.STAGE)
            reply = super().deliver(message)
            if message.metadata.dst_node_id not in nodes or message.metadata.message_type == "query":
                return reply
            self.lost |= asked == stage
            return Message(Error(0, "it was lost."), reply_to=message) if self.lost else reply

    return Lossy


@pytest.fixture(scope="module")
def updates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dropouts") / "run"
    run_job(folder, **JOB)
    return {name: flat(each.reply()) for name, each in observations(folder).items()}


@pytest.mark.parametrize("stage", Stage.all())
def test_the_masks_of_a_client_that_leaves_are_recovered(tmp_path, updates, stage):
    found = run_job(tmp_path / "run", losing(stage), **SECURE)
    # By the last stage its update has come.
    contributors = "abc" if stage == Stage.UNMASK else "ac"
    (aggregate,) = observations(tmp_path / "run").values()
    mean = sum(updates[name] for name in contributors) / len(contributors)
    assert (flat(aggregate.reply()) - mean).norm() / mean.norm() < 1e-4
    assert list(aggregate.contributors) == list(found["rounds"][0]["replies"]) == list(contributors)
    assert set(found["rounds"][0]["dropped"]) == set("abc") - set(contributors)
    assert sorted(file.name[0] for file in (tmp_path / "run/truth").glob("*-r1.json")) == list(contributors)


def test_too_few_clients_fail_the_round(tmp_path):
    with pytest.raises(RunError, match=r"(?s)Only 1 of the 2 clients.*Clients 'b', 'c' sent nothing"):
        run_job(tmp_path / "run", losing(Stage.COLLECT_MASKED_VECTORS, (3, 4)), **SECURE)


def test_a_defense_that_raises_sends_nothing_and_its_budget_stays_spent(tmp_path):
    (tmp_path / "mod.py").write_text(RAISES)
    clients = {**CLIENTS, "b": {"path": "builtin:legal", "defenses": ["dp_sgd", f"{tmp_path}/mod.py:fails"]}}
    job = {
        "clients": clients,
        "server": {"min_clients": 2},
        "attacks": ["token_set"],
        "gradient_canaries": False,
    }
    found = run_job(tmp_path / "run", **job, split=[96, 2, 2])
    assert list(observations(tmp_path / "run")) == ["a", "c"]
    assert [each["verdict"] for each in found["verdicts"]] == ["leaks", "inconclusive", "leaks"]
    assert (found["clients"][1]["privacy"]["steps"], found["clients"][1]["bytes_sent"]) == (1, 0)
    report = (tmp_path / "run/report.html").read_text()
    assert "The smallest crowd of any round was 2, in round 1." in report
    assert "of Mira" not in report + (tmp_path / "run/state/progress.json").read_text()
    assert "of Mira" in (tmp_path / "run/logs/clients.log").read_text()
    redacted = Results.load(tmp_path / "run/results.json").without_private_text()
    assert "did not contribute" in redacted.attendance[1]
    assert "of Mira" not in str(redacted.as_data())


def test_central_noise_grows_when_the_crowd_shrinks(tmp_path):
    server = {"min_clients": 1, "central_dp": {"noise_multiplier": 100, "clipping_norm": 1}}
    job = {**JOB, "defenses": ["freeze_embeddings", "flwr.clientapp.mod:fixedclipping_mod"]}
    run_job(tmp_path / "run", losing(nodes=(3, 4)), **job, upload="weights", server=server)
    (seen,) = observations(tmp_path / "run").values()
    final = final_weights(tmp_path / "run")
    trained = {name: final[name] for name in seen.weights()}
    assert float(flat(trained).std()) == pytest.approx(100, rel=0.02)
    assert seen.client == "a"


def test_a_supernode_is_ended_in_mid_round(tmp_path):
    (tmp_path / "traps.py").write_text(TRAPS)
    (tmp_path / "trap").write_text("round 1")
    clients = {
        "a": {"path": "builtin:medical", "defenses": [f"{tmp_path}/traps.py:trap"]},
        "b": "builtin:legal",
    }
    job = {"rounds": 2, "split": [1, 0, 0], "attacks": [], "server": {"min_clients": 1}}
    write_config(tmp_path, **job, clients=clients, runtime="processes")
    with started(tmp_path, "fedsim", *RESUME) as run:
        wait_until(lambda: hanging(tmp_path) or run.poll() is not None, 300)
        processes = psutil.Process(run.pid).children(recursive=True)
        next(each for each in processes if "node-0-plan" in command_line(each)).kill()
        assert run.wait(300) == 0, (tmp_path / "job.log").read_text()
    assert not any(map(is_alive, processes))
    rounds = results(tmp_path / "run")["rounds"]
    assert [(list(each["replies"]), list(each["dropped"])) for each in rounds] == [(["b"], ["a"])] * 2
    assert list(observations(tmp_path / "run")) == ["b"]
    assert "Client 'a' did not contribute to rounds 1, 2." in (tmp_path / "job.log").read_text()
