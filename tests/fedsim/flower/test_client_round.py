"""`client_round` in a ClientApp of the user's own, under Flower's strategies and under stray requests."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedsim
from fedsim.flower.header import Header
from tests.grid import InProcessGrid
from tests.helpers import TINY, write_records

PRIVATE = {"name": "dp_sgd", "target_epsilon": 3}
CONFIG = {
    "model": TINY,
    "task": "classification",
    "labels": ["legal", "medical"],
    "upload": "weights",
    "training": {"epochs": 1},
    "batch_size": 16,
    "max_length": 8,
    "rounds": 2,
    "defenses": ["lora", PRIVATE],
}
RECORDS = [fedsim.Record("note " * (1 + n % 3) + str(n), CONFIG["labels"][n % 2]) for n in range(37)]
COUNTING = """
import torch
from fedsim import Defense

class Counting(Defense):
    _rounds: int = 0

    def load_state_dict(self, state):
        self._rounds = int(state["rounds"])

    def protect(self, update, generator):
        self._rounds += 1
        return {name: torch.full_like(tensor, self._rounds) for name, tensor in update.items()}

    def state_dict(self):
        return {"rounds": torch.tensor(self._rounds)}
"""


@pytest.fixture(scope="module")
def start():
    return {
        name: each.detach()
        for name, each in fedsim.trained_tensors(fedsim.agreed_model(CONFIG).build()).items()
    }


@pytest.fixture
def ask(tmp_path, start):
    InProcessGrid(0)

    def ask(number=1, weights=start, run=1, config=CONFIG, kind="train", sent=None, data=RECORDS, **node):
        content = {
            "arrays": ArrayRecord(weights),
            "config": ConfigRecord({"server-round": number, **(sent or {})}),
        }
        node = {"client": "a", "ledger": str(tmp_path / "ledger"), **node}
        message = Message(RecordDict(content), 2, kind)
        return fedsim.client_round(message, Context(run, 2, node, RecordDict(), {}), config, data=data)

    return ask


def account(tmp_path):
    return json.loads((tmp_path / "ledger/a.json").read_text()).get("privacy")


def update(reply):
    assert not reply.has_error(), reply.error.reason
    return torch.cat([each.flatten() for each in reply.content["arrays"].to_torch_state_dict().values()])


def moved(weights):
    return {name: tensor + 0.01 for name, tensor in weights.items()}


def test_flowers_own_fedavg_trains_privately_and_the_model_is_saved(tmp_path, start):
    app = ClientApp()

    @app.train()
    def train(message, context):
        name = f"shop-{context.node_config['partition-id']}"
        return fedsim.client_round(message, context, CONFIG, client=name, data=RECORDS, ledger=tmp_path)

    result = FedAvg(fraction_evaluate=0).start(InProcessGrid(2, app), ArrayRecord(start), num_rounds=2)
    for name in ("shop-0", "shop-1"):
        spent = json.loads((tmp_path / f"{name}.json").read_text())["privacy"]
        assert (spent["epsilon"], spent["steps"]) == (pytest.approx(3, abs=0.02), 6)
    final = result.arrays.to_torch_state_dict()
    fedsim.save_model(tmp_path / "model", fedsim.agreed_model(CONFIG), final)
    saved = fedsim.load_model(tmp_path / "model")[0].classifier.weight
    assert torch.equal(saved, final["classifier.weight"])
    assert not torch.equal(saved, start["classifier.weight"])
    with pytest.raises(fedsim.InputError, match="holds another model"):
        fedsim.save_model(tmp_path / "model", fedsim.agreed_model(CONFIG), final)
    assert not list(tmp_path.rglob("truth")) + list(tmp_path.rglob("canaries"))


def test_a_node_trains_on_every_window_of_its_pairs(ask):
    config = {**CONFIG, "defenses": [], "upload": "gradients", "training": {}, "dropout": False}
    model, tokenizer = fedsim.agreed_model(config).build().eval(), fedsim.agreed_model(config).tokenizer()
    batch = tokenizer(["why"] * 2, ["she took it.", "he left home."], return_tensors="pt")
    model(**batch, labels=torch.tensor([0, 0])).loss.backward()
    weights = fedsim.trained_tensors(model)
    sent = {name: each.detach() for name, each in weights.items()}
    data = [fedsim.Record("why\x1fshe took it. he left home.", "legal")]
    reply = ask(weights=sent, config={**config, "long_text": "windows"}, data=data)
    wanted = torch.cat([each.grad.flatten() for each in weights.values()])
    torch.testing.assert_close(update(reply), wanted, atol=1e-5, rtol=1e-3)


def test_a_defense_keeps_its_state_within_a_run(ask, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    config = {**CONFIG, "upload": "gradients", "training": {}}
    config["defenses"] = ["lora", "noise", f"{tmp_path}/counting.py:Counting"]
    asked = [(1, 1), (2, 1), (2, 1), (1, 2)]
    assert [update(ask(number, run=run, config=config)).mean() for number, run in asked] == [1, 2, 2, 1]


def test_nothing_but_the_update_depends_on_the_number_of_records(ask, tmp_path):
    replies = [ask(data=RECORDS[:count], ledger=str(tmp_path / str(count))) for count in (5, 37)]
    rest = [{key: dict(each) for key, each in reply.content.items() if key != "arrays"} for reply in replies]
    assert rest[0] == rest[1]
    assert rest[0]["metrics"] == {"num-examples": 1}
    assert Header.read(replies[0]).training.published == {}


def test_records_of_one_person_are_protected_together(ask, tmp_path):
    update(ask(data=[replace(record, person=f"p{n % 20}") for n, record in enumerate(RECORDS)]))
    assert (account(tmp_path)["unit"], account(tmp_path)["sample_rate"]) == ("person", 16 / 20)
    assert ask(2, data=[*RECORDS, replace(RECORDS[0], person="p0")]).has_error()


def test_without_an_account_a_reply_weighs_its_records(ask):
    assert ask(config={**CONFIG, "defenses": ["lora"]}).content["metrics"]["num-examples"] == 37


def test_each_round_is_paid_once_in_all_runs(ask, tmp_path, start):
    first, after_one = update(ask(1)), account(tmp_path)
    assert torch.equal(update(ask(1)), first)
    assert "again, in another way" in ask(1, moved(start)).error.reason
    assert "budget for round 1 is spent" in ask(1, run=2).error.reason
    assert account(tmp_path) == after_one
    update(ask(2, run=3))
    for number in (0, 3, -1, 1.0, "1", True):
        assert "server-round from 1 to 2" in ask(number, run=4).error.reason
    assert ask(1).has_error()
    assert "is spent" in ask(2, run=5).error.reason
    assert account(tmp_path)["epsilon"] == pytest.approx(3, abs=0.02)


def test_the_nodes_own_limit_holds_over_runs(ask, tmp_path):
    limit = {"max-epsilon": 4}
    answered = [not ask(number, run=run, **limit).has_error() for run in (1, 2, 3) for number in (1, 2)]
    assert answered == [True] * 3 + [False] * 3
    assert 3 < account(tmp_path)["epsilon"] <= 4


@pytest.mark.parametrize(
    "defense",
    [
        "noise",
        {**PRIVATE, "target_epsilon": 50},
        {**PRIVATE, "delta": 0.01},
        {"name": "dp_sgd", "noise_multiplier": 0},
    ],
)
def test_a_config_that_breaks_the_nodes_limit_gets_nothing(ask, tmp_path, defense):
    assert "max-epsilon" in ask(config={**CONFIG, "defenses": ["lora", defense]}, max_epsilon=3).error.reason
    assert not (tmp_path / "ledger/a.json").exists() or not account(tmp_path)
    update(ask(run=2, max_epsilon=3))


def test_a_later_app_cannot_change_the_config(ask):
    update(ask(1))
    for change in ({"defenses": ["lora"]}, {"rounds": 9}, {"batch_size": 2}):
        assert "differs from the one" in ask(2, run=2, config={**CONFIG, **change}).error.reason


def test_the_nodes_own_config_wins_and_a_new_one_brings_no_new_budget(tmp_path, start):
    own, node = tmp_path / "own.yaml", {"client": "a", "ledger": str(tmp_path / "ledger")}

    def answer(run, config):
        own.write_text(json.dumps(config))
        content = RecordDict({"arrays": ArrayRecord(start), "config": ConfigRecord({"server-round": run})})
        context = Context(run, 2, {**node, "config": str(own)}, RecordDict(), {})
        return fedsim.client_round(
            Message(content, 2, "train"), context, {**CONFIG, "defenses": ["lora"]}, data=RECORDS
        )

    InProcessGrid(0)
    update(answer(1, CONFIG))
    assert account(tmp_path)["steps"] == 3
    assert "is spent" in answer(2, {**CONFIG, "rounds": 5}).error.reason


def test_other_tensors_and_other_messages_are_refused_before_any_cost(ask, tmp_path, start):
    bias = start["classifier.bias"]
    for weights in (
        {**start, "classifier.bias": torch.zeros(9), "classifier.weight": torch.zeros(9, 128)},
        {**start, "classifier.bias": bias * torch.nan},
        {**start, "classifier.bias": torch.full((2,), 1e300, dtype=torch.float64)},
        {**start, "bert.pooler.dense.bias": torch.zeros(128)},
        {"classifier.bias": bias},
    ):
        assert "did not send the agreed model" in ask(1, weights).error.reason
    for kind in ("evaluate", "query"):
        assert "only trains" in ask(kind=kind).error.reason
    assert not (tmp_path / "ledger/a.json").exists()


def test_the_messages_other_values_change_nothing(ask, tmp_path):
    mod = "flwr.clientapp.mod:fixedclipping_mod"
    config = {**CONFIG, "defenses": ["lora", mod], "server": {"central_dp": {"clipping_norm": 1e-3}}}
    plain = update(ask(config=config))
    assert torch.equal(update(ask(config=config, sent={"proximal-mu": 9.0, "clipping_norm": 1e6})), plain)


def test_a_fixed_seed_is_dropped(ask, tmp_path):
    config = {**CONFIG, "private_seed": 0}
    assert not torch.equal(*(update(ask(config=config, ledger=str(tmp_path / name))) for name in "ab"))


def test_a_ledger_from_a_backup_does_not_use_noise_twice(ask, tmp_path):
    update(ask(1))
    shutil.copytree(tmp_path / "ledger", tmp_path / "backup")
    start = fedsim.trained_tensors(fedsim.agreed_model(CONFIG).build())
    nudged = {name: tensor.detach() + 1e-6 for name, tensor in start.items()}
    apart = update(ask(2)) - update(ask(2, nudged, ledger=str(tmp_path / "backup")))
    assert apart.std() > 1e-3


@pytest.mark.parametrize(
    ("defense", "records", "secret"),
    [
        ({**PRIVATE, "delta": 0.1}, RECORDS * 3, "delta 0.1 is not below"),
        ({"name": "dp_sgd", "max_epsilon": 0.5}, RECORDS, "would take epsilon to"),
        (PRIVATE, [*RECORDS, *[fedsim.Record("a note", "Zelda Quill")] * 20], "Zelda Quill"),
    ],
)
def test_a_failure_is_explained_on_the_node_alone(ask, tmp_path, defense, records, secret):
    file = write_records(tmp_path / "own.jsonl", records)
    reason = ask(config={**CONFIG, "defenses": ["lora", defense]}, data=file).error.reason
    assert (
        reason == "it could not answer. The reason stays on the node, in logs/clients.log under its ledger."
    )
    assert secret in (tmp_path / "ledger/logs/clients.log").read_text()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"ledger": "here"}, "absolute path"),
        ({"max-epsilon": "high"}, "max_epsilon cannot be 'high'"),
        ({"max-epsilon": 0}, "max_epsilon cannot be 0"),
        ({"data": None}, 'needs data="FILE"'),
        ({"config": {**CONFIG, "clients": {"b": {}}}}, "no client 'a'"),
    ],
)
def test_a_faulty_node_config_is_named(ask, keys, reason):
    assert reason in ask(**keys).error.reason


def test_a_node_scrubs_its_records_and_sends_nothing_if_none_is_marked(ask, tmp_path):
    config = {**CONFIG, "defenses": ["scrub"]}
    weights = fedsim.trained_tensors(fedsim.agreed_model(config).build())
    model = {"config": config, "weights": {name: each.detach() for name, each in weights.items()}}
    assert ask(**model).has_error()
    assert "nothing in its data is marked" in (tmp_path / "ledger/logs/clients.log").read_text()
    marked = [fedsim.Record("anna coughs", "medical", sensitive=(fedsim.Entity(0, 4, "name"),))]
    table, vocabulary = (
        "bert.embeddings.word_embeddings.weight",
        fedsim.agreed_model(config).tokenizer().vocab,
    )
    sent = ask(data=marked, **model).content["arrays"].to_torch_state_dict()[table]
    changed = (sent != weights[table]).any(1)
    assert [bool(changed[vocabulary[word]]) for word in ("anna", "name", "cough")] == [False, True, True]
